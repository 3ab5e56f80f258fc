"""Times the algorithms of a model's convolutions on a GPU. Nothing here runs unasked."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import NamedTuple

from dlcore.backends.base import AllocationError, Buffer
from dlcore.backends.cuda.backend import CudaBackend
from dlcore.backends.cuda.lowering.algorithms import alternatives
from dlcore.backends.cuda.lowering.gemm import Algorithm
from dlcore.backends.cuda.lowering.implicit_gemm import moments_beside
from dlcore.backends.cuda.lowering.plan import Slot
from dlcore.backends.cuda.lowering.planner import plan_program
from dlcore.backends.cuda.lowering.timings import ConvPass, label_of
from dlcore.backends.cuda.runtime.arena import ArenaLayout
from dlcore.backends.cuda.runtime.device import Device
from dlcore.backends.cuda.runtime.executable import caller
from dlcore.backends.cuda.runtime.first_use import agrees_with_general_path, operands_of, random_signs
from dlcore.backends.cuda.runtime.queue import Queue
from dlcore.errors import DeviceError
from dlcore.ir import casts
from dlcore.ir import primitives as p
from dlcore.ir.dtypes import UINT8
from dlcore.ir.graph import Op, Program

# A graph of this many runs hides the cost of launching, and the best of several hides other work.
_REPEATS, _ROUNDS = 8, 5
WRONG = "wrong results"


@contextmanager
def noting_passes(backend: CudaBackend) -> Iterator[dict[str, ConvPass]]:
    """Collects each pass of convolution in the programs that are compiled meanwhile, by its key."""
    passes: dict[str, ConvPass] = {}

    def note(layer: ConvPass) -> None:
        if not isinstance(layer.op, p.MatMul):
            passes.setdefault(layer.key, layer)

    backend.on_pass = note
    try:
        yield passes
    finally:
        backend.on_pass = None


class Measurement(NamedTuple):
    """How the algorithms of one pass did, by their labels."""

    untuned: str  # the one that runs without `dlcore tune`
    microseconds: dict[str, float]  # the fastest first
    rejected: dict[str, str]  # with the reason


def _program(how: Algorithm, wants_moments: bool) -> Program:
    """An algorithm that leaves batch norm's statistics to another kernel pays for that too."""
    inputs = operands_of(how)
    y = how.applied(*inputs)
    moments = moments_beside(y) or (Op(p.Moments(), [casts.widened(y)]).outputs if wants_moments else ())
    return Program(inputs, [], [y, *moments])


def seconds_of(device: Device, calls: Sequence[Callable[[], None]], repeats: int) -> float:
    """Returns the time that the work which `calls` queue takes, as part of a CUDA graph."""
    for call in calls:
        call()
    graph, times = device.capture(list(calls) * repeats), []
    for _ in range(_ROUNDS):
        device.synchronize()
        began = perf_counter()
        device.replay(graph)
        device.synchronize()
        times.append(perf_counter() - began)
    return min(times) / repeats


def _seconds(backend: CudaBackend, program: Program, operands: Sequence[Buffer]) -> float:
    program = backend.lower(program, inference=False)
    plan, device = plan_program(program), backend.device
    given = dict(zip(map(plan.slot, program.inputs), operands, strict=True))
    given |= {slot: backend.upload(table) for slot, table in plan.tables.items()}

    def timed() -> float:
        slots = {x for step in plan.steps for x in step.arguments if isinstance(x, Slot)}
        arrays = given | {slot: device.allocate(slot.size, slot.dtype) for slot in slots - given.keys()}
        calls = [
            partial(caller(step, device), [arrays[x] if isinstance(x, Slot) else x for x in step.arguments])
            for step in plan.steps
        ]
        return seconds_of(device, calls, _REPEATS)

    return backend._queue.run(timed)


def _scramble(queue: Queue) -> None:
    """Fills the arena with NaN, or a kernel that stores nothing would pass on its predecessor's result."""
    if nbytes := queue.arena.nbytes:
        whole = Slot(nbytes, UINT8)
        queue.device.scramble(queue.arena.arrays(ArenaLayout({whole: 0}, nbytes))[whole])


def measure(backend: CudaBackend, layer: ConvPass) -> Measurement | None:
    """Checks each algorithm against the general path at the layer's full size, and times those that agree.

    It returns None if the pass has only one algorithm.
    """
    options = alternatives(layer, backend.capability, backend.library)
    if len(options) < 2:
        return None
    operands = [backend.upload(array) for array in random_signs(options[0])]
    times, rejected = {}, {}
    for how in options:
        backend._queue.run(_scramble, backend._queue)
        try:
            if agrees_with_general_path(how, backend, operands):
                seconds = _seconds(backend, _program(how, layer.wants_moments), operands)
                times[label_of(how)] = round(seconds * 1e6, 2)
            else:
                rejected[label_of(how)] = WRONG
        except AllocationError:
            rejected[label_of(how)] = "out of memory"
        except DeviceError as error:
            backend.synchronize()  # After a fault the GPU is lost to this process, and this raises too.
            rejected[label_of(how)] = str(error)
    untuned = label_of(backend.choose(layer, timings={}))
    return Measurement(untuned, dict(sorted(times.items(), key=lambda item: item[1])), rejected)
