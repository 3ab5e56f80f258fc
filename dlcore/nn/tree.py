"""Finds the tensors in a tree of modules. These are no methods, which a user's attributes could hide."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from dlcore.backends.base import Backend
from dlcore.ir.dtypes import FLOAT32, FLOATS
from dlcore.nn.parameter import Parameter
from dlcore.ops.core import choose_backend
from dlcore.ops.tensor import Tensor

if TYPE_CHECKING:
    from dlcore.nn.module import Module


def join_path(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def own_parameters(module: Module) -> dict[str, Tensor]:
    # A copy, since a `forward` in another thread may be setting attributes.
    return {name: value for name, value in vars(module).copy().items() if isinstance(value, Parameter)}


def own_buffers(module: Module) -> dict[str, Tensor]:
    return {name: value for name in module._buffers if (value := vars(module).get(name)) is not None}


def named_tensors(
    model: Module, own: Callable[[Module], dict[str, Any]], prefix: str, recurse: bool
) -> Iterator[Any]:
    """Yields what `own` finds in each module, with its path. A shared tensor comes once."""
    seen = set()
    for path, module in model.named_modules(prefix) if recurse else [(prefix, model)]:
        for name, value in own(module).items():
            if value not in seen:
                seen.add(value)
                yield join_path(path, name), value


def tensors_of(model: Module) -> Iterator[Tensor]:
    """Yields the parameters and the buffers, module by module."""
    for module in model.modules():
        yield from own_parameters(module).values()
        yield from own_buffers(module).values()


def saved_tensors(model: Module) -> Iterator[tuple[str, Module, Tensor]]:
    """Yields each key of the `state_dict`, with its module and its tensor."""
    for path, module in model.named_modules(remove_duplicate=False):
        for name, value in (own_parameters(module) | own_buffers(module)).items():
            if module._buffers.get(name, True):
                yield join_path(path, name), module, value


def placement_of(model: Module) -> tuple[Backend, str]:
    """Returns the backend that a model computes on, and its floating type."""
    for value in tensors_of(model):
        if value._storage.spec.dtype in FLOATS:
            return value._storage.backend, value._storage.spec.dtype
    return choose_backend(model._dlcore_device), FLOAT32
