"""A job: one kernel, its arguments, and how its work divides."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, singledispatch
from typing import Annotated, Any, NamedTuple

from dlcore.ir.dtypes import FLOAT32
from dlcore.ir.graph import Primitive, Spec, Value

# The fields of a kernel's arguments are `int`, these pointers, or named tuples of the same. A plan
# fills a pointer with a `Ref`, a `Scratch`, or a NumPy table of that type.
Floats = Annotated[Any, "float32"]
Ints = Annotated[Any, "int64"]
Int32s = Annotated[Any, "int32"]
Bytes = Annotated[Any, "uint8"]
Count = Annotated[Any, int]  # an `int`, or `PiecesOf`
Callback = Annotated[Any, int]  # a `KernelRef`
Addresses = Annotated[Any, list]  # a list of pointers, as the last field

# About as many cycles as make it worth sending work to another core.
PIECE_CYCLES = 12_000
MAX_PIECES = 64
LINE_FLOATS = 16  # Pieces keep their partial results whole cache lines apart.
CACHED_BYTES = 2**19  # What may stay in a core's own cache beside the data that streams through it.


class Span(NamedTuple):
    """Describes one call to a kernel: the units of work from `first` up to `last`.

    A piece is a run of calls on one thread, which may keep totals from the call that `opens` it to the
    call that `closes` it. Pieces depend on shapes alone, so the number of threads changes no result.
    """

    first: int
    last: int
    piece: int
    opens: int
    closes: int
    upcoming: Ints  # memory that this thread will need next: see `kernels.lookahead`


@dataclass(frozen=True)
class Ref:
    """Refers to a buffer.

    `by_sample` promises that the units of each sample touch only that sample's share.
    """

    value: Value
    writes: bool = False
    by_sample: bool = False
    offset: int = 0  # in elements


def reads(value: Value, by_sample: bool = False, offset: int = 0) -> Ref:
    return Ref(value.root, False, by_sample, offset)


def writes(value: Value, by_sample: bool = False, offset: int = 0) -> Ref:
    return Ref(value.root, True, by_sample, offset)


def temporary(floats: int) -> Value:
    """Returns a buffer between two jobs of one operation."""
    return Value(Spec((floats,), FLOAT32))


@dataclass(frozen=True, eq=False)
class Scratch:
    """Requests thread-local memory. It lasts through a piece only if it is `kept`."""

    floats: int
    kept: bool = False


@dataclass(frozen=True)
class PiecesOf:
    """Stands for the number of pieces that wrote partial results, which only the schedule knows."""

    value: Value


@dataclass(frozen=True)
class KernelRef:
    """Names a function in `kernels`, as "module.name". With `settings`, that is a factory to call with
    them.
    """

    name: str
    arguments: type
    settings: tuple[Any, ...] = ()
    is_callback: bool = False  # Another kernel takes it as an argument, and calls it with no `Span`.


@dataclass(eq=False)
class Job:
    name: str
    arguments: tuple[Any, ...]
    units: int
    cycles: float  # a rough total, on one core
    settings: tuple[Any, ...] = ()
    samples: int = 0  # If the units go sample by sample: how many there are.
    grain: int = 1  # the fewest units that make an efficient call
    max_pieces: int = MAX_PIECES

    @property
    def kernel(self) -> KernelRef:
        return KernelRef(self.name, type(self.arguments), self.settings)

    @cached_property
    def words(self) -> list[Any]:
        """The arguments, flattened."""
        return list(_flatten(self.arguments))

    @cached_property
    def refs(self) -> list[Ref]:
        return [word for word in self.words if isinstance(word, Ref)]


def _flatten(item: Any) -> Iterator[Any]:
    if isinstance(item, tuple | list):
        for member in item:
            yield from _flatten(member)
    else:
        yield item


def pieces_within(cycles: float, overhead: float) -> int:
    """Returns the most pieces, a power of two, whose `overhead` cycles each stay a small part of the work.

    Never fewer than eight, so that a laptop's cores all have some.
    """
    return min(MAX_PIECES, 1 << max(int(cycles / (40 * overhead + 1)).bit_length() - 1, 3))


@singledispatch
def jobs_for(primitive: Primitive, *values: Value) -> list[Job]:
    """Returns the jobs of an operation, given its inputs and then its outputs. Not all outputs are empty."""
    raise NotImplementedError(type(primitive).__name__)
