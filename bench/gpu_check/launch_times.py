"""Times each launch of one of dlcore's training steps on a GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from bench.case import Job
from bench.contenders.ours import build_model, build_trainer
from dlcore.backends import get_backend
from dlcore.backends.cuda.backend import CudaBackend
from dlcore.backends.cuda.lowering.plan import CudnnCall, GemmCall, Launch
from dlcore.backends.cuda.lowering.planner import plan_program
from dlcore.backends.cuda.runtime.device import Device
from dlcore.backends.cuda.runtime.executable import BoundProgram, caller
from dlcore.backends.cuda.tuning import seconds_of
from dlcore.ir.graph import Program


@dataclass
class _TimedStep:
    step: Launch | GemmCall | CudnnCall
    repeats: int
    seconds: float | None = None

    @property
    def arguments(self) -> list[Any]:
        return self.step.arguments


@caller.register
def _run_and_time(timed: _TimedStep, device: Device) -> Callable[[list[Any]], None]:
    """A graph of repeats hides Python's overhead. It runs in the step's place, while its inputs are valid."""

    def run(values: list[Any]) -> None:
        timed.seconds = seconds_of(device, [partial(caller(timed.step, device), values)], timed.repeats)

    return run


class _TimingBackend(CudaBackend):
    def __init__(self, device: Device, repeats: int) -> None:
        super().__init__(device)
        self._repeats = repeats
        self.plans: list[list[_TimedStep]] = []

    def bind(self, program: Program) -> BoundProgram:
        plan = plan_program(program)
        plan.steps = [_TimedStep(step, self._repeats) for step in plan.steps]
        self.plans.append(plan.steps)
        return BoundProgram(program, plan, self._queue)


def _describe(step: Launch | GemmCall | CudnnCall) -> tuple[str, str]:
    """Returns the layer and the kernel. A merged launch goes under the part that moves the most bytes."""
    if isinstance(step, GemmCall):
        gemm = step.gemm
        return step.origin, f"cuBLAS {gemm.stack} x {gemm.rows}x{gemm.columns}x{gemm.k}"
    if isinstance(step, CudnnCall):
        return step.origin, step.engine.name
    parts = step.parts or [step]
    largest = max(parts, key=lambda part: sum(slot.nbytes for slot in part.reads | part.writes))
    more = f" and {len(parts) - 1} more" * (len(parts) > 1)
    return largest.origin, largest.kernel.name.removeprefix("dlcore_") + more


def launch_times(job: Job, repeats: int) -> list[tuple[str, str, float]]:
    """Returns the layer, the kernel and the seconds of each launch in a step, in the order that they run."""
    backend = _TimingBackend(get_backend("cuda").device, repeats)
    model = build_model(job, "cuda", subclass=False).to(backend)
    build_trainer(job, model).step(*job.case.batches()[0])
    return [(*_describe(timed.step), timed.seconds) for timed in max(backend.plans, key=len)]
