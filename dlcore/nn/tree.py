"""Finds the tensors in a tree of modules. These are functions, since a user's attribute can hide a method."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from dlcore.backends.base import Backend
from dlcore.ir.dtypes import FLOAT32, FLOATS
from dlcore.nn.parameter import Parameter
from dlcore.ops.core import choose_backend
from dlcore.ops.tensor import Tensor

type Module = Any  # `nn.Module`, whose file imports this one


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
    return _first_placement(model, set()) or (choose_backend(model._dlcore_device), FLOAT32)


def _first_placement(module: Module, seen: set[int]) -> tuple[Backend, str] | None:
    """Returns the placement of the first floating tensor in `tensors_of`.

    It runs each step, so it stops early.
    """
    seen.add(id(module))
    values = [*module.__dict__.values()]
    for x in values:
        if isinstance(x, Parameter) and (storage := x._held).spec.dtype in FLOATS:
            return storage.backend, storage.spec.dtype
    for x in own_buffers(module).values() if module._buffers else ():
        if (storage := x._held).spec.dtype in FLOATS:
            return storage.backend, storage.spec.dtype
    base = module._dlcore_base
    for x in values:
        if isinstance(x, base) and id(x) not in seen and (found := _first_placement(x, seen)):
            return found
    return None
