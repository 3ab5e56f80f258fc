"""Stops a failed step from writing state, with no synchronisation between host and device."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import or_
from typing import Any

import numpy as np

from dlcore import ranks
from dlcore.backends.base import Backend
from dlcore.compiler.finite_check import StateOverflowError, Write, by_producer, first_overflow
from dlcore.compiler.op_graph import Check
from dlcore.compiler.step_log import StepLog
from dlcore.compiler.storage import RuntimeScalar, Storage
from dlcore.errors import Error, FailedElsewhereError
from dlcore.ir import build
from dlcore.ir.dtypes import FLOAT32, INT64
from dlcore.ir.formula import Expr, where
from dlcore.ir.graph import Value
from dlcore.ir.primitives import AllReduce


class FailureFlag:
    """Records on the device the first check that failed. While it is set, steps write no state."""

    def __init__(self, backend: Backend, step: RuntimeScalar) -> None:
        self.backend, self.step = backend, step
        self.step_log: StepLog = []
        # For each check, a function from its detail to its exception.
        self._errors: dict[tuple[Any, ...], Callable[[int], Error]] = {}
        # The check's number (from 1; 0 for none), its detail, and the step.
        self.record = [Storage.from_array(np.zeros((), np.int64), backend) for _ in range(3)]

    def gate(
        self,
        writes: dict[Value, Value],
        checks: list[Check],
        must_be_finite: Sequence[Write],
        record: list[Value],
        step: Value,
    ) -> dict[Value, Value]:
        """Returns a step's writes, made conditional on its checks, together with the writes to the record."""
        found = tuple(record)
        for check in checks:
            found = self._noted(check, found, step)
        if must_be_finite:
            found = self._overflow_noted(must_be_finite, found, step)
        can_fail = bool(checks or must_be_finite)
        if can_fail and ranks.count() > 1:
            found = self._noted(_on_any_rank(found[0]), found, step)
        gated = dict(zip(record, found, strict=True)) if can_fail else {}
        return gated | _gated(writes, found[0])

    def _noted(self, check: Check, record: tuple[Value, ...], step: Value) -> tuple[Value, ...]:
        number = self._number((check.error, check.message, check.layer), check.to_error)
        return build.elementwise_multi(_keep_first, check.failed, number, check.detail, step, *record)

    def _overflow_noted(
        self, writes: Sequence[Write], record: tuple[Value, ...], step: Value
    ) -> tuple[Value, ...]:
        groups = by_producer(writes)
        # Values from outside the program may come in any order, so an overflow in one names them all.
        given = tuple(write.name for write in writes if not write.new.root.producer)
        names = tuple(
            tuple(w.name for w in group) if group[0].new.root.producer else given for group in groups
        )
        number = self._number(names, lambda position: StateOverflowError(names[position - 1]))
        position = first_overflow(groups)
        return build.elementwise_multi(
            _keep_first, build.elementwise(lambda n: n > 0, position), number, position, step, *record
        )

    def _number(self, key: tuple[Any, ...], make_error: Callable[[int], Error]) -> Value:
        self._errors.setdefault(key, make_error)
        return build.scalar({known: n for n, known in enumerate(self._errors, 1)}[key], INT64)

    def take_failure(self) -> tuple[int, Error] | None:
        """Waits for the device. If a step has failed, clears the record and gives that step and its error."""
        number = self.record[0]
        if not self.backend.download(number.buffer, number.spec)[0]:
            return None
        which, detail, step = (int(storage.to_array()) for storage in self.record)
        number.overwrite(np.zeros(1))
        return step, list(self._errors.values())[which - 1](detail)


def unless_failed(writes: dict[Value, Value], checks: Sequence[Check]) -> dict[Value, Value]:
    """Makes writes conditional on a program's own checks, where the host reads those after each run."""
    return _gated(writes, reduce(partial(build.elementwise, or_), (check.failed for check in checks)))


def _gated(writes: dict[Value, Value], failure: Value) -> dict[Value, Value]:
    # Values that are made together are gated together, so that they still fuse into one pass.
    together, gated = defaultdict(list), dict[Value, Value]()
    for target, new in writes.items():
        together[new.producer or new, new.shape].append(target)
    for targets in together.values():
        chosen = build.elementwise_multi(_new_unless_failed, failure, *targets, *(writes[t] for t in targets))
        gated.update(zip(targets, chosen, strict=True))
    return gated


def _on_any_rank(failure: Value) -> Check:
    failures = AllReduce()(build.elementwise(lambda number: (number != 0).to(FLOAT32), failure))
    failed = build.elementwise(lambda failures: failures > 0, failures)
    return Check(failed, build.scalar(0, INT64), FailedElsewhereError, "this step failed on another rank")


def _keep_first(failed: Expr, *entries: Expr) -> list[Expr]:
    new, old = entries[:3], entries[3:]
    return [where(failed & (old[0] == 0), a, b) for a, b in zip(new, old, strict=True)]


def _new_unless_failed(failure: Expr, *values: Expr) -> list[Expr]:
    half = len(values) // 2
    return [where(failure == 0, new, old) for old, new in zip(values[:half], values[half:], strict=True)]
