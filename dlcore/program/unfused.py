"""Runs recorded calls one by one. Each routine is compiled once, whatever recording it is part of."""

from collections.abc import Sequence
from typing import Any

from dlcore.backends.base import Backend
from dlcore.errors import Error
from dlcore.program.routine import raise_failed
from dlcore.program.splice import Recording
from dlcore.program.storage import values_of


def last_uses(recording: Recording, stop: int) -> list[list[int]]:
    """For each of the first `stop` calls, the slots of the results that no later call reads."""
    last: dict[int, int] = {}
    made = 0
    for place, (routine, *slots) in enumerate(recording.calls):
        for slot in (*slots, *range(made, made := made + len(routine.specs))):
            last[slot] = place
    uses: list[list[int]] = [[] for _ in range(stop)]
    for slot, place in last.items():
        if slot >= 0 and place < stop:
            uses[place].append(slot)
    return uses


def peak_bytes(recording: Recording, uses: Sequence[Sequence[int]]) -> int:
    """The most that results take at once, if each is freed after its last use."""
    sizes = [spec.nbytes for routine, *_ in recording.calls for spec in routine.specs]
    live = peak = 0
    for (routine, *_), freed in zip(recording.calls, uses, strict=False):
        live += routine.result_bytes
        peak = max(peak, live)
        live -= sum(sizes[slot] for slot in freed)
    return peak


def run_calls(
    recording: Recording, by_slot: list[Any], uses: Sequence[Sequence[int]], backend: Backend, precision: str
) -> None:
    """Runs as many calls as `uses` has entries. Fills in the storage in `by_slot`, and drops it once used."""
    made = 0
    for (routine, *slots), (numbers, owner), freed in zip(
        recording.calls, recording.details, uses, strict=False
    ):
        buffers = routine.compiled_whole(backend, precision)([by_slot[s] for s in slots], values_of(numbers))
        if routine.checks:
            try:
                raise_failed(routine.checks, buffers, backend)
            except Error as error:
                error.layer_path, error.layer = recording.describe([owner])[0]
                raise
        for buffer in buffers[: len(routine.specs)]:
            by_slot[made].buffer = buffer
            made += 1
        for slot in freed:
            by_slot[slot] = None
