"""Defines the execution context, which holds the per-thread state that operations depend on."""

import threading
from collections.abc import Callable
from typing import Any


class Context(threading.local):
    """Holds the calling thread's settings. Fields are typed loosely, since this file can import no other."""

    grad_enabled = True
    device: str | None = None  # the default device, ahead of `DLCORE_DEVICE`
    tracer: Any = None  # the active `Tracer`, or None to run operations eagerly
    random_stream: Any = None  # a training step's `Stream`, in place of the global generator
    shard: Any = None  # this rank's `Shard` of the batch
    # In `predict` and `evaluate`: the modules that `forward` has put into training mode, by id.
    training_overrides: dict[int, Any] | None = None
    autocast: tuple[Any, ...] | None = None  # under `autocast`: its `Policy` on the host and on GPUs
    origin = ""  # the module path that new IR operations get as their `origin`
    is_alone = False  # whether to act as if there were no other ranks
    is_quiet = False  # whether to hide progress
    is_in_backend = False
    loss_calls: tuple[list[Any], bool] | None = None  # the losses called so far, and whether in training
    on_program: Callable[..., None] | None = None  # called with each program, its inputs and its scalars

    def using(self, **settings: Any) -> "_Override":
        """Sets some fields for the length of a `with` block."""
        return _Override(settings)


class _Override:
    """Implements `Context.using`. A `contextmanager` generator would add microseconds to each step."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings

    def __enter__(self) -> None:
        self._outer = {name: getattr(context, name) for name in self._settings}
        context.__dict__.update(self._settings)

    def __exit__(self, *exception: object) -> None:
        context.__dict__.update(self._outer)


context = Context()
