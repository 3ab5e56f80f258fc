"""Decides whether a model's Python may be skipped, and what must stay the same for as long as it is.

Only dlcore's own layers may be, since their `forward` depends on nothing but their attributes and their code.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from types import FunctionType, ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from dlcore.compiler.replay import Guards
from dlcore.ops.tensor import Tensor

if TYPE_CHECKING:
    from dlcore.nn.module import Module

RUNNER = "_dlcore_runner"
_NEVER_PATCHED = "check", "expect", "type"  # Error messages use these names. Each guard costs time.


def _is_ours(function: Any) -> bool:
    """Goes by the function's globals, since `functools.wraps` gives a patch the original's `__module__`."""
    while isinstance(function, FunctionType) and function.__globals__.get("__name__", "")[:7] == "dlcore.":
        if (function := getattr(function, "__wrapped__", None)) is None:
            return True
    return False


def has_built_in_forward(module: Module) -> bool:
    is_ours = _is_ours(type(module).forward) and "forward" not in vars(module)
    return is_ours and not module._dlcore_calls_users_code


def is_built_in(function: object) -> bool:
    """Whether this is a tree of dlcore's own modules, with no code of the user's in it."""
    return guards_for(function) is not None


def guards_for(*models: Any) -> Guards | None:
    """Returns the attributes that decide what these models record, or None if they must run on every call."""
    modules = []
    for model in models:
        if not hasattr(model, "named_modules"):
            return None
        for _, module in model.named_modules():
            if not (type(module).__module__.startswith("dlcore.") and has_built_in_forward(module)):
                return None
            modules.append(module)
    places = list(dict.fromkeys(p for kind in dict.fromkeys(map(type, modules)) for p in _code_of(kind)))
    functions = [getattr(*place) for place in places]
    if not all(map(_is_ours, functions)):
        return None
    # A model holds its guards, so they must not hold it. Those inside it are compared in one go.
    inner = [module for module in modules if module is not models[0]]
    places += [
        (weakref.proxy(models[0]), "__dict__"),
        (SimpleNamespace(dicts=list(map(vars, inner))), "dicts"),
    ]
    values = [*functions, _attributes_of(models[0]), list(map(_attributes_of, inner))]
    return Guards([owner for owner, _ in places], [name for _, name in places], values)


def _attributes_of(module: Module) -> dict[str, Any]:
    found = {
        name: value.copy() if type(value) is list else value for name, value in vars(module).copy().items()
    }
    return found | {RUNNER: weakref.proxy(found[RUNNER])} if RUNNER in found else found


def _code_of(kind: type) -> Iterator[tuple[Any, str]]:
    """Yields the owner and the name of each public function that a layer's class calls, as a patch would."""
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
