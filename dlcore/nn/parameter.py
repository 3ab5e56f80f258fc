"""A tensor that a module trains."""

from collections.abc import Iterable
from typing import Any

from dlcore.ops.functions import tensor, zeros_like
from dlcore.ops.tensor import Tensor


class Parameter(Tensor):
    """A tensor that `Module.parameters` lists. It stays the same object through `to` and loading."""

    is_parameter = True

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        super().__init__((data.detach() if isinstance(data, Tensor) else tensor(data))._storage)
        self.requires_grad = requires_grad

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


def zero_grads(parameters: Iterable[Tensor], set_to_none: bool) -> None:
    for parameter in parameters:
        parameter._grad = None if set_to_none or parameter._grad is None else zeros_like(parameter)
