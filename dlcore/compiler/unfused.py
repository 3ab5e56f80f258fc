"""Runs recorded calls one by one. Each op graph is compiled once, whatever recording it is part of."""

from collections.abc import Sequence
from typing import Any

from dlcore.backends.base import Backend
from dlcore.compiler.inline import Recording
from dlcore.compiler.op_graph import raise_failed
from dlcore.compiler.storage import values_of
from dlcore.errors import Error


def last_uses(recording: Recording, stop: int) -> list[list[int]]:
    """Returns, for each of the first `stop` calls, the slots of the results that die there."""
    calls = recording.calls
    last = [place for place, call in enumerate(calls) for _ in call[0].specs]
    for place, call in enumerate(calls):
        for slot in call[1:]:
            if slot >= 0:
                last[slot] = place
    uses: list[list[int]] = [[] for _ in calls]
    for slot, place in enumerate(last):
        uses[place].append(slot)
    return uses[:stop]


def peak_bytes(recording: Recording, uses: Sequence[Sequence[int]]) -> int:
    """Returns the peak memory of the results, if each is freed after its last use."""
    sizes = [nbytes for call in recording.calls for nbytes in call[0].result_bytes]
    live = peak = 0
    for call, freed in zip(recording.calls, uses, strict=False):
        live += sum(call[0].result_bytes)
        peak = max(peak, live)
        live -= sum(map(sizes.__getitem__, freed))
    return peak


def run_calls(
    recording: Recording, by_slot: list[Any], uses: Sequence[Sequence[int]], backend: Backend, precision: str
) -> None:
    """Runs as many calls as `uses` has entries. Fills in the storage in `by_slot`, and drops it once used."""
    made = 0
    for (op_graph, *slots), (scalars, owner), freed in zip(
        recording.calls, recording.details, uses, strict=False
    ):
        buffers = op_graph.compiled_whole(backend, precision)([by_slot[s] for s in slots], values_of(scalars))
        if op_graph.checks:
            try:
                raise_failed(op_graph.checks, buffers, backend)
            except Error as error:
                error.layer_path, error.layer = recording.describe([owner])[0]
                raise
        for buffer in buffers[: len(op_graph.specs)]:
            by_slot[made].buffer = buffer
            made += 1
        for slot in freed:
            by_slot[slot] = None
