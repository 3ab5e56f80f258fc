"""Decides whether a model can be replayed without running its Python, and builds the guards for that.

Only built-in layers can, since their `forward` depends on nothing but their attributes and their code.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator, Sequence
from operator import attrgetter
from types import FunctionType, ModuleType
from typing import Any

from dlcore.nn.tree import Module
from dlcore.ops.tensor import Tensor

JIT, VERSION = "_dlcore_jit", "_dlcore_version"
_held, _view, _requires_grad, _hooks = map(attrgetter, ("_held", "_view", "_requires_grad", "_hooks"))
_NEVER_PATCHED = "check", "expect", "type"  # Error messages use these names. Each guard costs time.


def _is_ours(function: Any) -> bool:
    """Returns whether dlcore defines `function`. It reads the globals, since `wraps` copies `__module__`."""
    while isinstance(function, FunctionType) and function.__globals__.get("__name__", "")[:7] == "dlcore.":
        if (function := getattr(function, "__wrapped__", None)) is None:
            return True
    return False


def has_built_in_forward(module: Module) -> bool:
    is_ours = _is_ours(type(module).forward) and "forward" not in vars(module)
    return is_ours and not module._dlcore_calls_users_code


def is_built_in(function: object) -> bool:
    """Returns whether this is a tree of dlcore's own modules, with no user code in it."""
    return guards_for(function) is not None


class ModelGuards:
    """Tells, when called, whether some models' attributes, tensors and code are as they were."""

    def __init__(
        self, modules: Sequence[Module], tensors: list[Tensor], code: list[Any], tracks: bool
    ) -> None:
        # A model holds its guards, so they must not hold it.
        self._model, self._dicts = weakref.ref(modules[0]), list(map(vars, modules[1:]))
        self._inner, self._types = modules[1:], list(map(type, modules))
        self._first, *self._attributes = map(_attributes_of, modules)
        self._owners, self._names = [owner for owner, _ in code], [name for _, name in code]
        self._functions = list(map(getattr, self._owners, self._names))
        self._hooks = [m._dlcore_hooks for m in modules if m._dlcore_hooks is not None]  # A copy shares them.
        self._tensors, self._storages = tensors, list(map(_held, tensors))
        self._flags = list(map(_requires_grad, tensors)) if tracks else None

    def __call__(self) -> bool:
        tensors, flags = self._tensors, self._flags
        try:
            return (
                self._first == (model := self._model()).__dict__
                and [type(model), *map(type, self._inner)] == self._types
                and self._attributes == self._dicts
                and not (self._hooks and any(self._hooks))
                and list(map(_held, tensors)) == self._storages
                and not any(map(_view, tensors))
                and list(map(getattr, self._owners, self._names)) == self._functions
                and (
                    flags is None
                    or (list(map(_requires_grad, tensors)) == flags and not any(map(_hooks, tensors)))
                )
            )
        except Exception:  # An attribute has gone, or has become something that compares by element.
            return False


def guards_for(*models: Any, tracks_gradients: bool = False) -> ModelGuards | None:
    """Returns guards on all that these models' trace depends on, or None if they cannot be replayed."""
    modules = []
    for model in models:
        if not hasattr(model, "named_modules"):
            return None
        for _, module in model.named_modules():
            is_ours = type(module).__module__.startswith("dlcore.") and has_built_in_forward(module)
            if not is_ours or module._dlcore_hooks:
                return None
            modules.append(module)
    code = list(dict.fromkeys(p for kind in dict.fromkeys(map(type, modules)) for p in _code_of(kind)))
    if not all(_is_ours(getattr(*place)) for place in code):
        return None
    tensors = [x for module in modules for x in vars(module).copy().values() if isinstance(x, Tensor)]
    for tensor in tensors:
        tensor._holder()  # The last alias of some memory stops being a view.
    return ModelGuards(
        [models[0], *(m for m in modules if m is not models[0])], tensors, code, tracks_gradients
    )


def _attributes_of(module: Module) -> dict[str, Any]:
    """Copies a module's attributes, the version first, so that `==` stops before comparing tensors."""
    own = vars(module).copy()
    found = {VERSION: own[VERSION]} if VERSION in own else {}
    found |= {name: value.copy() if type(value) is list else value for name, value in own.items()}
    return found | {JIT: weakref.proxy(found[JIT])} if JIT in found else found


def _code_of(kind: type) -> Iterator[tuple[Any, str]]:
    """Yields (owner, name) for each public function that a layer's class calls and a user could patch."""
    yield kind, "__call__"
    methods = ["forward"]
    for method in methods:
        if not method.startswith("_"):
            yield kind, method
        function = getattr(kind, method)
        if not _is_ours(function) or function.__qualname__.startswith("Module."):
            continue
        names, scope = function.__code__.co_names, function.__globals__
        methods += [name for name in names if callable(getattr(kind, name, None)) and name not in methods]
        modules = [
            sys.modules[scope["__name__"]],
            *(x for x in map(scope.get, names) if type(x) is ModuleType),
        ]
        for owner in (*(x for x in modules if x.__name__.startswith("dlcore.nn.")), Tensor):
            for name in names:
                if name[0] != "_" and name not in _NEVER_PATCHED and _is_function(getattr(owner, name, None)):
                    yield owner, name


def _is_function(value: object) -> bool:
    return callable(value) and not isinstance(value, type)
