"""Fetches a chain's next samples while the present ones are being multiplied.

A chain alternates between steps that wait for memory and products that need none, so without this each
leaves half of the machine idle. `upcoming` is a stack: its height, then (start, stop) pairs of addresses.
"""

from typing import Any

from numba import types

from dlcore.backends.cpu.kernels.building import inlined, reader
from dlcore.backends.cpu.kernels.vectors import address_of, pointer_cast, prefetch, stack_array
from dlcore.backends.cpu.tables import MAX_STREAMS, StageRow, Word

LINE_BYTES = 64
_WORK_PER_LINE = 4  # A line comes from memory in about the time of this many steps of a one-vector tile.
_MOST_LINES = 32  # More at once would stall the tile.

_WORD = len(Word._fields)
new_upcoming = stack_array(types.int64, 1 + 2 * MAX_STREAMS)
read_word, as_bytes = reader(Word), pointer_cast(types.uint8)


@inlined
def plan_lookahead(frame: Any, stage: StageRow, first: int, upcoming: Any) -> None:
    """Lists the round that begins with item `first`, with what it needs soonest on top."""
    last = min(first + stage.round, stage.items)
    upcoming[0] = stage.stream_count
    for position in range(stage.stream_count):
        stream, height = read_word(stage.streams + position * _WORD), stage.stream_count - position
        start = frame[stream.base] + stream.offset
        upcoming[2 * height - 1], upcoming[2 * height] = (
            start + first * stream.stride,
            start + last * stream.stride,
        )


@inlined
def look_at(upcoming: Any, data: Any, floats: int) -> None:
    """Makes one range of floats all that is upcoming."""
    upcoming[0], upcoming[1], upcoming[2] = 1, address_of(data), address_of(data + floats)


@inlined
def take_lines(upcoming: Any, count: int) -> tuple[int, int]:
    """Returns the next addresses, which the caller will fetch. There must be some."""
    height = upcoming[0]
    start, end = upcoming[2 * height - 1], upcoming[2 * height]
    stop = min(start + count * LINE_BYTES, end)
    upcoming[2 * height - 1], upcoming[0] = stop, height - (stop == end)
    return start, stop


@inlined
def fetch_ahead(upcoming: Any, work: int) -> None:
    if upcoming[0]:
        address, stop = take_lines(upcoming, min(work // _WORK_PER_LINE + 1, _MOST_LINES))
        while address < stop:
            prefetch(as_bytes(address))
            address += LINE_BYTES
