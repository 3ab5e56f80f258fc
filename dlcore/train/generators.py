"""The random generators of Python and NumPy that a user's code may draw from during a `fit`."""

import inspect
import random
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from dlcore.nn.module import Module

_MOST_DEPTH, _LONGEST_LIST = 4, 100


class HostGenerators:
    """The two global generators, and those that `owners` hold, for checkpoints to save.

    `owners` are a trainer's model, loss and callbacks, by name. The search follows attributes, short lists,
    closures and the globals that a function names, through a few of the user's objects and functions.
    """

    def __init__(self, owners: Mapping[str, Any]) -> None:
        self._generators: dict[str, Any] = {"random": random, "numpy.random": np.random}
        pending = deque(
            (path, part, 0)
            for role, owner in owners.items()
            for path, part in (owner.named_modules(role) if isinstance(owner, Module) else [(role, owner)])
        )
        seen = {id(part): part for _, part, _ in pending}
        while pending:
            path, owner, depth = pending.popleft()
            for name, value in _variables(owner):
                if id(value) not in seen:
                    seen[id(value)] = value
                    if _is_generator(value):
                        kind = type(getattr(value, "bit_generator", value)).__name__
                        self._generators[f"{path}.{name} ({kind})"] = value
                    elif depth < _MOST_DEPTH and _may_hold_generators(value):
                        pending.append((f"{path}.{name}", value, depth + 1))

    def state(self) -> dict[str, Any]:
        return {name: _state_of(generator) for name, generator in self._generators.items()}

    def load(self, states: Mapping[str, Any]) -> None:
        for name in self._generators.keys() & states.keys():
            generator = self._generators[name]
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = states[name]
            else:
                (getattr(generator, "setstate", None) or generator.set_state)(states[name])


def _is_generator(value: Any) -> bool:
    kinds = np.random.Generator, np.random.RandomState, random.Random
    return issubclass(type(value), kinds) and not isinstance(value, random.SystemRandom)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(legacy=False)


def _is_library(thing: Any) -> bool:
    """Whether a class or a function is from Python itself, NumPy or dlcore."""
    package = str(thing.__module__).partition(".")[0]
    return package in sys.stdlib_module_names or package in ("dlcore", "numpy")


def _may_hold_generators(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return len(value) <= _LONGEST_LIST
    return type(value) in (partial, MethodType, FunctionType) or not _is_library(type(value))


def _variables(owner: Any) -> Iterator[tuple[Any, Any]]:
    """The named values that a container, a function or an object can reach directly."""
    if type(owner) in (list, tuple, dict):
        yield from list(owner.items() if type(owner) is dict else enumerate(owner))
    elif isinstance(owner, partial):
        yield from (*enumerate(owner.args), *owner.keywords.items(), ("func", owner.func))
    elif type(owner) is MethodType:
        yield from _variables(owner.__self__)
    elif type(owner) is FunctionType:
        function = inspect.unwrap(owner)
        if type(function) is FunctionType and not _is_library(function):
            yield from _function_variables(function)
    else:
        yield from list(getattr(owner, "__dict__", {}).items())
        for kind in type(owner).__mro__:
            yield from () if _is_library(kind) else vars(kind).items()


def _function_variables(function: Any) -> Iterator[tuple[Any, Any]]:
    yield from (*enumerate(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).items())
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            yield name, cell.cell_contents
    codes = [function.__code__]
    for code in codes:  # with its lambdas and comprehensions
        codes += filter(inspect.iscode, code.co_consts)
        yield from (
            (name, function.__globals__[name]) for name in code.co_names if name in function.__globals__
        )
