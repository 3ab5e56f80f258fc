"""Turns gradient tracking on and off, for a block or for a decorated function."""

import inspect
import types
from collections.abc import AsyncGenerator, Callable, Generator
from functools import wraps
from typing import Any

from dlcore.context import context


def _call_in_mode(enabled: bool, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    outer, context.grad_enabled = context.grad_enabled, enabled
    try:
        return function(*args, **kwargs)
    finally:
        context.grad_enabled = outer


@types.coroutine
def _resume_in_mode(enabled: bool, suspended: Any) -> Generator[Any, Any, Any]:
    """Delegates to a generator or a coroutine. The mode holds while that runs, and not while it waits."""
    resume, message = suspended.send, None
    while True:
        try:
            yielded = _call_in_mode(enabled, resume, message)
        except StopIteration as stop:
            return stop.value
        try:
            resume, message = suspended.send, (yield yielded)
        except BaseException as error:  # Closing throws `GeneratorExit`.
            resume, message = suspended.throw, error


def _decorated(enabled: bool, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function, a generator or a coroutine so that its body runs in the given grad mode."""

    def plain(*args: Any, **kwargs: Any) -> Any:
        return _call_in_mode(enabled, function, *args, **kwargs)

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        return (yield from _resume_in_mode(enabled, function(*args, **kwargs)))

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await _resume_in_mode(enabled, function(*args, **kwargs))

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner = function(*args, **kwargs)
        step = inner.asend(None)
        while True:
            try:
                yielded = await _resume_in_mode(enabled, step)
            except StopAsyncIteration:
                return
            try:
                step = inner.asend((yield yielded))
            except BaseException as error:
                step = inner.athrow(error)

    if inspect.isgeneratorfunction(function):
        return wraps(function)(generator)
    if inspect.isasyncgenfunction(function):
        return wraps(function)(async_generator)
    return wraps(function)(coroutine if inspect.iscoroutinefunction(function) else plain)


class _GradMode:
    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self._outer: list[bool] = []

    def __enter__(self) -> None:
        self._outer.append(context.grad_enabled)
        context.grad_enabled = self.enabled

    def __exit__(self, *exception: object) -> None:
        context.grad_enabled = self._outer.pop()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return _decorated(self.enabled, function)


class set_grad_enabled:
    """Turns gradient tracking on or off in this thread: from now on, or for a `with` block or a function."""

    def __init__(self, enabled: bool) -> None:
        self.enabled, self.before = bool(enabled), context.grad_enabled
        context.grad_enabled = self.enabled

    def __enter__(self) -> None:
        context.grad_enabled = self.enabled

    def __exit__(self, *exception: object) -> None:
        context.grad_enabled = self.before

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        context.grad_enabled = self.before
        return _decorated(self.enabled, function)


def no_grad(function: Callable[..., Any] | None = None) -> Any:
    """Turns gradient tracking off in a `with` block, or in a decorated function, generator or coroutine."""
    return _GradMode(False) if function is None else _decorated(False, function)


def enable_grad(function: Callable[..., Any] | None = None) -> Any:
    """Turns gradient tracking back on inside `no_grad`. It is used in the same ways."""
    return _GradMode(True) if function is None else _decorated(True, function)


def inference_mode(mode: bool | Callable[..., Any] = True) -> Any:
    """Acts as `no_grad`, or as `enable_grad` if `mode` is false."""
    return no_grad(mode) if callable(mode) else _GradMode(not mode)
