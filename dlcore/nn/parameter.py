"""A tensor that a module trains."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from dlcore.context import context
from dlcore.ops.functions import tensor, zeros_like
from dlcore.ops.tensor import Tensor


class Parameter(Tensor):
    """A tensor that `Module.parameters` lists. It stays the same object through `to` and loading.

    It is an alias of a tensor given as `data`, or a copy of an array.
    """

    is_parameter = True

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        source = data if isinstance(data, Tensor) else tensor(data)
        super().__init__(source._storage)
        self._alias(source)
        self.requires_grad = requires_grad

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


def zero_grads(parameters: Iterable[Tensor], set_to_none: bool) -> None:
    if (tracer := context.tracer) is not None and tracer.deferred and tracer.is_transparent:
        if set_to_none:
            listed = tuple(parameters)
            deferred = tracer.defer(partial(zero_grads, listed, True), ("zero_grad", *map(id, listed)))
            deferred.grad_owners += listed
            return
        tracer.run_deferred()
    for parameter in parameters:
        if set_to_none or parameter._grad is None:
            parameter._grad = None
        else:
            parameter._grad._store(zeros_like(parameter)._storage)
