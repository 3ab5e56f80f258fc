"""Captures and replays CUDA graphs, which freeze every address and scalar that their launches were given.

Scalars and the batch are copied to static buffers before each replay, and outputs are copied out after it.
Other inputs, such as weights, are captured in place, so a replay first checks their addresses.
"""

import weakref
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from dlcore.backends.cuda.lowering.plan import Slot
from dlcore.backends.cuda.runtime.device import Array, Device
from dlcore.backends.cuda.runtime.staging import Part
from dlcore.errors import DeviceError
from dlcore.ir.dtypes import UINT8

_RUNS_BEFORE_CAPTURE = 2
_LONGEST_WAIT = 1024
# A graph that is replayed less often than this has cost more than it saved.
_REPLAYS_TO_PAY = 16
# The last run's output is usually still held when the next one is asked for.
_SPARE_OUTPUTS = 3


class CapturePolicy:
    """Decides when to capture: once the same inputs, usually none, change address in several runs."""

    def __init__(self) -> None:
        self._addresses: list[int] | None = None
        self._moving: list[int] = []
        self._streak = 0
        self._wait: float = _RUNS_BEFORE_CAPTURE
        self._replays = 0

    def note_replay(self) -> None:
        self._addresses = None
        self._replays += 1
        if self._replays == _REPLAYS_TO_PAY:
            self._wait = _RUNS_BEFORE_CAPTURE

    def note_eager_run(self, addresses: list[int]) -> list[int] | None:
        """Notes a run with no graph. If it is time to capture, returns the indices of the moving inputs."""
        before, self._addresses = self._addresses, addresses
        if before is None:
            self._streak = 0
            return None
        moving = [index for index, address in enumerate(addresses) if address != before[index]]
        self._streak = self._streak + 1 if moving == self._moving else 1
        self._moving = moving
        if self._streak < self._wait:
            return None
        self._streak, self._replays, self._wait = 0, 0, min(2 * self._wait, _LONGEST_WAIT)
        return moving

    def give_up(self) -> None:
        self._wait = float("inf")


class Segment(NamedTuple):
    """A call that queues part of a program, and whether a graph can capture it."""

    queue: Callable[[], None]
    can_capture: bool


class MovingInput(NamedTuple):
    """An input that has a new buffer in each run, and the static buffer that it is copied to."""

    position: int
    array: Array
    is_written: bool


class GraphOutput:
    """Hands a graph's output to the caller, in a buffer that the caller has dropped since an earlier run.

    Kernels write to `source`. That is in the arena, and is copied out, unless the output `is_direct`: then
    it is handed out itself, and the graph can run only when the caller has dropped it.
    """

    def __init__(self, slot: Slot, source: Array, is_direct: bool) -> None:
        self.slot, self.source, self.is_direct = slot, source, is_direct
        self._lent: deque[tuple[Array, weakref.ref[Array]]] = deque(maxlen=_SPARE_OUTPUTS)

    def is_in_use(self) -> bool:
        return self.is_direct and any(borrower() is not None for _, borrower in self._lent)

    def reserve(self, device: Device) -> Array:
        for index, (_, borrower) in enumerate(self._lent):
            if borrower() is None:
                memory = self._lent[index][0]
                del self._lent[index]
                break
        else:
            memory = self.source if self.is_direct else device.allocate(self.slot.nbytes, UINT8)
        array = device.carve(memory, 0, self.slot.size, self.slot.dtype)
        self._lent.append((memory, weakref.ref(array)))
        return array


class Graph:
    """A captured program. It keeps no input alive: `fits` checks that their addresses are unchanged."""

    def __init__(
        self,
        device: Device,
        addresses: list[int],
        send: Callable[[bytes, list[Part]], None],
        moving_inputs: list[MovingInput],
        outputs: list[GraphOutput],
    ) -> None:
        self._device, self._addresses, self._send, self._moving_inputs = (
            device,
            addresses,
            send,
            moving_inputs,
        )
        self._outputs = outputs
        self._segments: list[Segment] = []

    def fits(self, addresses: list[int]) -> bool:
        for moving in self._moving_inputs:
            self._addresses[moving.position] = addresses[moving.position]
        return addresses == self._addresses and not any(map(GraphOutput.is_in_use, self._outputs))

    def run(self, scalars: bytes, batch: list[Part], resident: Sequence[Array]) -> list[Array]:
        results = [output.reserve(self._device) for output in self._outputs]
        self._queue(self._segments, scalars, batch, resident)
        for result, output in zip(results, self._outputs, strict=True):
            if not output.is_direct:
                self._device.copy(result, output.source)
        return results

    def _queue(
        self, segments: list[Segment], scalars: bytes, batch: list[Part], resident: Sequence[Array]
    ) -> None:
        self._send(scalars, batch)
        for index, array, _ in self._moving_inputs:
            self._device.copy(array, resident[index])
        for queue, _ in segments:
            queue()
        for index, array, is_written in self._moving_inputs:
            if is_written:
                self._device.copy(resident[index], array)

    def capture(
        self, plain: list[Segment], given: tuple[Any, ...], state: list[Array], scratch: Array
    ) -> None:
        """Captures the eager segments `plain`, and verifies the graph against them, with no side effects.

        Raises a `DeviceError` unless the `state` and the outputs agree bit for bit.
        """
        device = self._device
        before = [device.read(array) for array in state]

        def outcome(segments: list[Segment]) -> list[int]:
            try:
                # A launch that the graph lacks must not find its result there.
                for array in (scratch, *(output.source for output in self._outputs if output.is_direct)):
                    device.scramble(array)
                self._queue([segment for segment in segments if segment.can_capture], *given)
                results = [*state, *(output.source for output in self._outputs)]
                return [zlib.crc32(device.read(array).data) for array in results]
            finally:
                for array, contents in zip(state, before, strict=True):
                    device.write(array, contents)

        expected = outcome(plain)
        for can_capture, segments in groupby(plain, lambda segment: segment.can_capture):
            if can_capture:
                graph = device.capture([segment.queue for segment in segments])
                self._segments.append(Segment(partial(device.replay, graph), True))
            else:
                self._segments += segments
        if outcome(self._segments) != expected:
            raise DeviceError("its first replay did not give what plain launches give")
