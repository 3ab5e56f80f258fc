"""Replaying a program as a CUDA graph, which freezes every address and scalar that its launches were given.

Numbers and the batch are sent to fixed places before each replay, and outputs are copied out after it. Other
inputs, such as weights, are frozen where they lie, so a replay first looks whether they still lie there.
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
    """Decides when to capture: once the same inputs, usually none, have moved in several runs in a row."""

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

    def note_plain_run(self, addresses: list[int]) -> list[int] | None:
        """The places of the inputs that keep moving, if it is time to capture."""
        before, self._addresses = self._addresses, addresses
        if before is None:
            self._streak = 0
            return None
        moving = [place for place, address in enumerate(addresses) if address != before[place]]
        self._streak = self._streak + 1 if moving == self._moving else 1
        self._moving = moving
        if self._streak < self._wait:
            return None
        self._streak, self._replays, self._wait = 0, 0, min(2 * self._wait, _LONGEST_WAIT)
        return moving

    def give_up(self) -> None:
        self._wait = float("inf")


class Piece(NamedTuple):
    queue: Callable[[], None]
    can_capture: bool


class Transit(NamedTuple):
    """An input that has a new buffer in each run, and the fixed place that it is copied to."""

    place: int
    array: Array
    is_written: bool


class _Output:
    """Copies a result out of the arena, into memory that it takes back once the user has let go of it."""

    def __init__(self, slot: Slot, source: Array) -> None:
        self.slot, self.source = slot, source
        self._lent: deque[tuple[Array, weakref.ref[Array]]] = deque(maxlen=_SPARE_OUTPUTS)

    def reserve(self, device: Device) -> Array:
        for place, (_, borrower) in enumerate(self._lent):
            if borrower() is None:
                memory = self._lent[place][0]
                del self._lent[place]
                break
        else:
            memory = device.allocate(self.slot.nbytes, UINT8)
        array = device.carve(memory, 0, self.slot.size, self.slot.dtype)
        self._lent.append((memory, weakref.ref(array)))
        return array


class Graph:
    """It keeps no input alive: `fits` compares addresses, which are all that the launches know."""

    def __init__(
        self,
        device: Device,
        addresses: list[int],
        send: Callable[[bytes, list[Part]], None],
        transits: list[Transit],
        outputs: dict[Slot, Array],
    ) -> None:
        self._device, self._addresses, self._send, self._transits = device, addresses, send, transits
        self._outputs = [_Output(slot, array) for slot, array in outputs.items()]
        self._pieces: list[Piece] = []

    def fits(self, addresses: list[int]) -> bool:
        for transit in self._transits:
            self._addresses[transit.place] = addresses[transit.place]
        return addresses == self._addresses

    def run(self, scalars: bytes, batch: list[Part], held: Sequence[Array]) -> list[Array]:
        results = [output.reserve(self._device) for output in self._outputs]
        self._queue(self._pieces, scalars, batch, held)
        for result, output in zip(results, self._outputs, strict=True):
            self._device.copy(result, output.source)
        return results

    def _queue(self, pieces: list[Piece], scalars: bytes, batch: list[Part], held: Sequence[Array]) -> None:
        self._send(scalars, batch)
        for place, array, _ in self._transits:
            self._device.copy(array, held[place])
        for queue, _ in pieces:
            queue()
        for place, array, is_written in self._transits:
            if is_written:
                self._device.copy(held[place], array)

    def capture(self, plain: list[Piece], given: tuple[Any, ...], state: list[Array], scratch: Array) -> None:
        """Captures `plain`, and tries both on what `run` will be `given`. Neither trial leaves a trace.

        Raises a `DeviceError` unless the `state` and the outputs agree bit for bit.
        """
        device = self._device
        before = [device.read(array) for array in state]

        def outcome(pieces: list[Piece]) -> list[int]:
            try:
                device.scramble(scratch)  # A launch that the graph lacks must not find its result there.
                self._queue([piece for piece in pieces if piece.can_capture], *given)
                results = [*state, *(output.source for output in self._outputs)]
                return [zlib.crc32(device.read(array).data) for array in results]
            finally:
                for array, contents in zip(state, before, strict=True):
                    device.write(array, contents)

        expected = outcome(plain)
        for can_capture, pieces in groupby(plain, lambda piece: piece.can_capture):
            if can_capture:
                graph = device.capture([piece.queue for piece in pieces])
                self._pieces.append(Piece(partial(device.replay, graph), True))
            else:
                self._pieces += pieces
        if outcome(self._pieces) != expected:
            raise DeviceError("its first replay did not give what plain launches give")
