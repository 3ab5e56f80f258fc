"""Defines the tables through which the native driver runs a program. Every entry is an int64."""

from typing import NamedTuple

from dlcore.backends.cpu.lowering.jobs import Ints

LINE = 8  # int64s in a cache line: each shared counter has its own.
MAX_STREAMS = 16
MAX_WORDS = 256  # in one call's arguments


class FrameHeader(NamedTuple):
    """The start of a program's frame. The rest holds the base addresses that `Word`s refer to."""

    stages: Ints
    stage_count: int
    threads: int
    counters: Ints  # for each stage: the pieces done, then the next piece of each thread's share
    scratch: int
    scratch_stride: int
    # Bases
    zero: int
    arena: int
    frame: int


SCRATCH_BASE, ZERO_BASE, ARENA_BASE, FRAME_BASE = map(
    FrameHeader._fields.index, ("scratch", "zero", "arena", "frame")
)


class StageRow(NamedTuple):
    """One `Stage`, as the driver reads it."""

    calls: Ints
    call_count: int
    items: int
    round: int
    pieces: int
    call_rounds: int  # how many rounds one call may take
    # A `Word` for each shared buffer that a chain goes through; its stride is the bytes of an item.
    streams: Ints
    stream_count: int


class CallRow(NamedTuple):
    """One job of a stage: its kernel's address, and its arguments."""

    function: int
    words: Ints
    word_count: int
    units_per_item: int


class Word(NamedTuple):
    """One argument: `frame[base] + offset - first item * stride`.

    The stride lets a buffer that holds only the current round be indexed as if it held every sample.
    """

    base: int
    offset: int
    stride: int


# Offsets in the pool's control block.
OPEN, FRAME, INSIDE, ASLEEP, YIELD, SERIAL = (LINE * place for place in range(6))
CONTROL_WORDS = 6 * LINE
