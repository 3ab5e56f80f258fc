"""Defines op graphs, which run eagerly or are inlined into a trace, and their run-time checks."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple
from zlib import crc32

from dlcore.backends.base import Backend, Buffer
from dlcore.compiler.bind import Compiled
from dlcore.compiler.cache_size import rule_budget, table_bytes
from dlcore.compiler.storage import Storage
from dlcore.errors import Error
from dlcore.ir.graph import Program, Value


class Check(NamedTuple):
    """Asserts something about values, such as a label's range, on the device at run time."""

    failed: Value  # bool scalar
    detail: Value  # int64 scalar, which fills the {} in the message
    error: type[Error]
    message: str
    layer: tuple[str, str] = ("", "")  # path and description
    watched: tuple[Value, ...] = ()  # what it requires to be finite, for explaining a failure

    def to_error(self, detail: int) -> Error:
        error = self.error(self.message.format(detail))
        error.layer_path, error.layer = self.layer
        return error


def verdicts(checks: Sequence[Check]) -> list[Value]:
    """Returns the outputs to append to a program, for `raise_failed` to read."""
    return [value for check in checks for value in (check.failed, check.detail)]


def raise_failed(checks: Sequence[Check], outputs: Sequence[Buffer], backend: Backend) -> None:
    found = outputs[len(outputs) - 2 * len(checks) :]
    for check, failed, detail in zip(checks, found[::2], found[1::2], strict=True):
        if backend.download(failed, check.failed.spec)[0]:
            raise check.to_error(backend.download(detail, check.detail.spec)[0])


class OpGraph:
    """Represents a pure function of buffers and scalars, for inputs of fixed shapes."""

    def __init__(
        self, inputs: list[Value], scalars: list[Value], outputs: list[Value], checks: Sequence[Check] = ()
    ) -> None:
        self.program = Program(inputs, scalars, [*outputs, *verdicts(checks)])
        self.outputs, self.checks = outputs, checks
        self.specs = [value.spec for value in outputs]
        # An output that is only another name for an input, or for an earlier output, shares its memory.
        self._computed = list(dict.fromkeys(v.root for v in outputs if v.root not in inputs))
        self._owners = [[*inputs, *self._computed].index(value.root) for value in outputs]
        self._shares_memory = len(self._computed) < len(outputs)
        self._compiled: dict[Backend, Compiled] = {}
        self._compiled_whole: dict[tuple[Backend, str], Compiled] = {}
        rule_budget.charge(table_bytes(self.program))

    @cached_property
    def fingerprint(self) -> int:
        """Returns a checksum of the computation, which is the same in every process."""
        return crc32(
            repr((self.program.inputs, self.specs, [op.primitive for op in self.program.ops])).encode()
        )

    @cached_property
    def result_bytes(self) -> list[int]:
        return [spec.nbytes for spec in self.specs]

    def run(self, backend: Backend, inputs: list[Storage], scalars: Sequence[float]) -> list[Storage]:
        for storage in inputs:
            if storage.buffer is None:
                storage.ready()
        buffers = []
        if self._computed or self.checks:
            buffers = (self._compiled.get(backend) or self._compile(backend))(inputs, scalars)
            if self.checks:
                raise_failed(self.checks, buffers, backend)
        if not self._shares_memory:
            return [Storage(backend, spec, buffer) for spec, buffer in zip(self.specs, buffers, strict=False)]
        owners = inputs + [Storage(backend, v.spec, b) for v, b in zip(self._computed, buffers, strict=False)]
        return [owners[owner].alias(spec) for owner, spec in zip(self._owners, self.specs, strict=True)]

    def compiled_whole(self, backend: Backend, precision: str) -> Compiled:
        """Returns a compiled form in which no output aliases an input or another output, as in a trace."""
        compiled = self._compiled_whole.get((backend, precision))
        if compiled is None:
            compiled = self._compiled_whole[backend, precision] = self._bind(self.outputs, backend, precision)
        return compiled

    def _compile(self, backend: Backend) -> Compiled:
        self._compiled[backend] = self._bind(self._computed, backend, "float32")
        return self._compiled[backend]

    def _bind(self, outputs: list[Value], backend: Backend, precision: str) -> Compiled:
        inputs, scalars = self.program.inputs, self.program.scalars
        compiled = Compiled(
            Program(inputs, scalars, [*outputs, *verdicts(self.checks)], {}, precision), backend
        )
        rule_budget.charge(compiled.nbytes)
        return compiled
