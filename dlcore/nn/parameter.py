"""A tensor that a module trains."""

from typing import Any

from dlcore.ops.functions import tensor
from dlcore.ops.tensor import Tensor


class Parameter(Tensor):
    """A tensor that `Module.parameters` lists. It stays the same object through `to` and loading."""

    is_parameter = True

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        super().__init__((data.detach() if isinstance(data, Tensor) else tensor(data))._storage)
        self.requires_grad = requires_grad

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"
