"""The random generators of Python and NumPy that a user's code may draw from during a `fit`."""

import inspect
import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from dlcore.nn.module import Module


class HostGenerators:
    """The two global generators, and those that `owners` hold, for checkpoints to save.

    `owners` are a trainer's model, loss and callbacks, by name. Each is searched in its attributes, and its
    code in its closure, defaults and module globals.
    """

    def __init__(self, owners: Mapping[str, Any]) -> None:
        self._generators: dict[str, Any] = {"random": random, "numpy.random": np.random}
        for role, owner in owners.items():
            for path, part in owner.named_modules(role) if isinstance(owner, Module) else [(role, owner)]:
                for name, value in _variables(part):
                    if _is_generator(value) and all(
                        value is not known for known in self._generators.values()
                    ):
                        kind = type(getattr(value, "bit_generator", value)).__name__
                        self._generators[f"{path}.{name} ({kind})"] = value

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


def _variables(owner: Any) -> Iterator[tuple[Any, Any]]:
    """The named values that a function, a bound method or an object can reach directly."""
    if isinstance(owner, partial):
        yield from (*enumerate(owner.args), *owner.keywords.items(), *_variables(owner.func))
    elif inspect.ismethod(owner):
        yield from _variables(owner.__self__)
    elif inspect.isfunction(owner):
        if not (owner.__module__ or "").startswith("dlcore."):
            yield from _function_variables(inspect.unwrap(owner))
    else:
        yield from list(getattr(owner, "__dict__", {}).items())
        for kind in type(owner).__mro__[:-1]:
            if not kind.__module__.startswith("dlcore."):
                yield from vars(kind).items()
                for method in filter(inspect.isfunction, vars(kind).values()):
                    yield from _variables(method)


def _function_variables(function: Any) -> Iterable[tuple[Any, Any]]:
    found = [*enumerate(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).items()]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            found.append((name, cell.cell_contents))
    return [*found, *function.__globals__.items()]
