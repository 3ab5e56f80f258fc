"""Plans a training step for a GPU without running it, and counts what the plan launches and moves."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

import dlcore as dl
from bench.workloads import Workload
from dlcore import nn
from dlcore.backends.cuda.backend import CudaBackend
from dlcore.backends.cuda.lowering.plan import GemmCall, Launch, Plan, Slot
from dlcore.backends.cuda.lowering.planner import plan_program
from dlcore.backends.cuda.lowering.rewrites import after_fusion
from dlcore.backends.cuda.runtime.first_use import Verdicts
from dlcore.ir.graph import Primitive, Program


class _PaperDevice:
    """It has room for everything, does nothing, and reads as zeros."""

    index = 0
    current = nullcontext

    def allocate(self, size: int, dtype: str) -> Slot:
        return Slot(size, dtype)

    def capability(self) -> tuple[int, int]:
        return 9, 0

    def bytes_free(self) -> int:
        return 2**60

    def addresses(self, arrays: list[Slot]) -> list[int]:
        return list(map(id, arrays))

    def bytes_to_send(self, nbytes: int) -> int:
        return 0

    def read(self, source: Slot) -> np.ndarray:
        return np.zeros(source.size, source.dtype)

    def __getattr__(self, method: str) -> Any:
        return lambda *arguments: None


class _Trusting(Verdicts):
    """Makes no first-use check, which would record a verdict on kernels that never ran."""

    def vetted[T: Primitive](self, how: T) -> T:
        return how


class _PaperBackend(CudaBackend):
    def __init__(self) -> None:
        super().__init__(_PaperDevice())
        self.programs: list[Program] = []
        # The counts are of dlcore's own kernels, whatever is installed or tuned here.
        self._verdicts, self._tuned, self.library = _Trusting(self), {}, None

    def bind(self, program: Program) -> Any:
        self.programs.append(after_fusion(program, self._verdicts.vetted))
        return super().bind(program)


class Traffic(NamedTuple):
    """One launch, and the bytes that it reads and writes."""

    name: str
    nbytes: int


def step_program(workload: Workload, precision: str) -> Program:
    """A training step with AdamW, at the workload's GPU batch size, as the CUDA backend gets it."""
    backend = _PaperBackend()
    model = workload.build(nn).to(backend)
    optimizer = dl.optim.AdamW(model.parameters())
    trainer = dl.Trainer(model, nn.CrossEntropyLoss(), optimizer, precision=precision)
    batch = workload.gpu_batch
    trainer.step(np.zeros((batch, *workload.input_shape), np.float32), np.zeros(batch, np.int64))
    return max(backend.programs, key=lambda program: len(program.ops))


def step_traffic(workload: Workload, precision: str) -> list[Traffic]:
    program = step_program(workload, precision)
    return list(_traffic(program, plan_program(program)))


def _traffic(program: Program, plan: Plan) -> Iterator[Traffic]:
    """A kernel reads each input and writes each output once, so an array updated in place counts twice.

    One that takes a batch in chunks does so in all.
    """
    values = {plan.slot(value) for op in program.ops for value in (*op.inputs, *op.outputs)}
    seen = set()
    for step in plan.steps:
        if isinstance(step, GemmCall):
            yield _product_traffic(step)
        elif isinstance(step, Launch):
            parts = step.parts or [step]
            uses = frozenset(
                (slot, k)
                for k, slots in enumerate(slots for part in parts for slots in (part.reads, part.writes))
                for slot in slots
            )
            is_later_chunk = (step.kernel, uses) in seen
            seen.add((step.kernel, uses))
            nbytes = sum(slot.nbytes for slot, _ in uses if not (is_later_chunk and slot in values))
            yield Traffic(step.kernel.name.removeprefix("dlcore_"), nbytes)


def _product_traffic(step: GemmCall) -> Traffic:
    gemm = step.gemm
    sizes = (
        gemm.rows * gemm.k,
        gemm.k * gemm.columns,
        gemm.rows * gemm.columns * (1 + gemm.accumulate),
    )
    nbytes = sum(size * slot.nbytes // slot.size for size, slot in zip(sizes, step.arguments, strict=True))
    return Traffic("cuBLAS", gemm.stack * nbytes)
