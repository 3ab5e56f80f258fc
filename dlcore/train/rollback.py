"""Undoes a step whose optimizer has its own `step` method, which the failure flag cannot stop."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from dlcore.compiler.finite_check import StateName, StateOverflowError, Write, first_overflow
from dlcore.compiler.storage import Storage
from dlcore.context import context
from dlcore.ir import build
from dlcore.ir.dtypes import FLOATS, is_float
from dlcore.nn.module import Module
from dlcore.ops import random
from dlcore.ops.core import apply
from dlcore.ops.grad_mode import no_grad
from dlcore.ops.rules import Result
from dlcore.ops.tensor import Tensor
from dlcore.optim.optimizer import Optimizer
from dlcore.train.recent_steps import overflow_in_own_step
from dlcore.train.update_check import require_finite_model

# The base class's record of what it has compiled, which follows the state by itself.
_CACHES = ("_readings", "_jit", "_version", "_recorded_state")


class Rollback:
    """Keeps what a step overwrites. Tensors are shared, and copied only if they are written in place."""

    def __init__(self, model: Module) -> None:
        self._model = model
        self._storages: dict[Any, Storage] = {}

    def keep_recorded_writes(self) -> None:
        """Keeps the buffers and totals that the current tracer is about to write."""
        tracer = context.tracer
        assert tracer is not None
        require_finite_model(self._model, tracer)
        self._storages |= {holder: old.alias(old.spec) for holder, old in tracer.writes.items()}

    @contextmanager
    def on_failure(self, optimizer: Optimizer, step: int) -> Iterator[None]:
        """Restores everything if the block raises, or makes a weight or the optimizer's state overflow."""
        found = [value for value, _ in _contents(optimizer)]
        before = {id(value): _copy(value) for value in found}
        draws = random.global_state()
        try:
            yield
            _raise_overflow(optimizer, before)
        except BaseException as error:
            for value in found:
                _restore(value, before[id(value)])
            for holder, storage in self._storages.items():
                holder._store(storage)
            random.set_global_state(*draws)
            if isinstance(error, StateOverflowError):
                raise overflow_in_own_step(step, error, self._model) from None
            raise


def _contents(optimizer: Optimizer) -> Iterator[tuple[Any, StateName]]:
    """Yields each tensor, array, dict and list that the optimizer reaches, through any that it wraps."""
    pending: list[tuple[Any, StateName]] = [(optimizer, StateName(None))]
    seen = set()
    while pending:
        value, name = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Optimizer):
            pending.append((vars(value), name))
            pending += [(param, StateName(param)) for param in value.parameters()]
        elif isinstance(value, dict):
            for key, item in value.items():
                if isinstance(key, Tensor):
                    pending.append((item, name._replace(tensor=key)))
                elif key not in _CACHES:
                    pending.append((item, name._replace(entry=str(key))))
        elif isinstance(value, list | tuple):
            pending += [(item, name) for item in value]
        if isinstance(value, Tensor | np.ndarray | dict | list):
            yield value, name


def _copy(value: Any) -> Any:
    return Tensor(value._storage.alias(value._storage.spec)) if isinstance(value, Tensor) else value.copy()


def _restore(value: Any, old: Any) -> None:
    if isinstance(value, Tensor):
        value._store(old._storage)
    elif isinstance(value, dict):
        value.clear()
        value.update(old)
    elif isinstance(value, list):
        value[:] = old
    elif value.flags.writeable:
        value[...] = old


def _raise_overflow(optimizer: Optimizer, before: dict[int, Any]) -> None:
    """As on the device, an infinity that an element already held is no overflow."""
    by_device: dict[str, list[tuple[StateName, Tensor, Tensor | None]]] = {}
    for value, name in _contents(optimizer):
        old = before.get(id(value))
        if isinstance(value, np.ndarray) and is_float(value):
            if (~np.isfinite(value) & (value != (0 if old is None else old))).any():
                raise StateOverflowError([name])
        elif isinstance(value, Tensor) and value._storage.spec.dtype in FLOATS:
            if old is None or (old._storage.spec, old.device) != (value._storage.spec, value.device):
                old = None
            if old is None or old._storage.buffer is not value._storage.buffer:
                by_device.setdefault(value.device, []).append((name, value, old))
    for rows in by_device.values():
        with no_grad(), context.using(on_program=None):
            position = apply(_first_overflow, [tensor for row in rows for tensor in row[1:]]).item()
        if position:
            raise StateOverflowError([rows[position - 1][0]])


def _first_overflow(*values: Any) -> Result:
    """Takes each tensor's new contents, and then its old ones or None."""
    writes = [
        Write(StateName(None), old or build.full(new.shape, 0, new.dtype), new)
        for new, old in zip(values[::2], values[1::2], strict=True)
    ]
    return Result(first_overflow([[write] for write in writes]))
