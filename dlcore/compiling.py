"""Defines `dlcore.compile`, which runs a function's tensor operations as one fused program."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, overload

from dlcore.compiler.jit import Jit
from dlcore.nn.hooks import hooks_of
from dlcore.nn.module import Module
from dlcore.ops.rules import expect


@overload
def compile[F: Callable[..., Any]](fn: F) -> F: ...
@overload
def compile[F: Callable[..., Any]]() -> Callable[[F], F]: ...


def compile(fn: Any = None) -> Any:
    """Returns a function or a module that gives the same results from fused programs. Also a decorator.

    The Python of `fn` runs on every call, so it may take and return anything, branch, keep state, and call
    `backward`, `autograd.grad` and optimizers. Its tensor operations are only recorded, and run as one
    program when it returns, or earlier if it reads a value. On a GPU that program replays as a CUDA graph.

    A compiled module shares all its attributes with the original, and has the same `state_dict` keys.
    """
    if fn is None:
        return compile
    expect(callable(fn) and not isinstance(fn, type), "a function or a module to compile", repr(fn))
    if isinstance(fn, Module):
        twin = object.__new__(type(fn))
        twin.__dict__ = vars(fn)
        hooks_of(twin).jits[id(twin)] = Jit(twin)
        return twin
    jit = Jit()

    @wraps(fn)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return jit.call(partial(fn, *args, **kwargs))

    return compiled
