"""The launches that run a program, written down before any memory has an address."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dlcore.backends.cuda.kernel import Kernel, KernelParameter
from dlcore.backends.cuda.lowering.lines import Lines
from dlcore.backends.cuda.target import CudnnEngine, Gemm, Grid
from dlcore.ir.dtypes import INT32, ITEMSIZE
from dlcore.ir.graph import Program, Value


@dataclass(frozen=True, eq=False)
class Slot:
    """Stands for a device array that has no address yet."""

    size: int
    dtype: str

    @property
    def nbytes(self) -> int:
        return self.size * ITEMSIZE[self.dtype]


class Task(NamedTuple):
    """Says how a launch runs as part of a merged one: `lines` shares its work between blocks.

    Of the `local` slots, a block uses only its own strip of columns.
    """

    lines: Lines
    local: frozenset[Slot]

    def can_follow(self, earlier: "Task", slot: Slot) -> bool:
        """Whether each block uses only what the same block of an earlier task used of `slot`."""
        if self.lines.grid.blocks == earlier.lines.grid.blocks == 1:
            return True
        strips = self.lines.strips
        return strips is not None and strips == earlier.lines.strips and slot in self.local & earlier.local


class Launch(NamedTuple):
    """Describes a kernel launch.

    A merged one lists those it replaces as `parts`. `origin` is a layer's path.
    """

    kernel: Kernel
    extent: int | Grid
    arguments: list[Slot | np.generic]
    task: Task | None = None
    parts: tuple["Launch", ...] = ()
    origin: str = ""

    def _slots(self, role: str) -> set[Slot]:
        own = zip(self.arguments, self.kernel.parameters, strict=False)
        found = {slot for slot, parameter in own if isinstance(slot, Slot) and parameter.role == role}
        return found.union(*(part._slots(role) for part in self.parts))

    @property
    def reads(self) -> set[Slot]:
        return self._slots("input")

    @property
    def writes(self) -> set[Slot]:
        """The slots that it writes, and may read too."""
        return self._slots("output")


class GemmCall(NamedTuple):
    gemm: Gemm
    arguments: list[Slot]
    origin: str = ""

    @property
    def reads(self) -> set[Slot]:
        return set(self.arguments[:2])

    @property
    def writes(self) -> set[Slot]:
        return {self.arguments[2]}


class CudnnCall(NamedTuple):
    """Runs a pass of convolution in cuDNN. Its arguments are x, w, y and the workspace."""

    engine: CudnnEngine
    arguments: list[Slot]
    origin: str = ""

    @property
    def reads(self) -> set[Slot]:
        result = self.engine.conv_pass.result
        return {slot for name, slot in zip("xwy", self.arguments, strict=False) if name != result}

    @property
    def writes(self) -> set[Slot]:
        return {self.arguments["xwy".index(self.engine.conv_pass.result)], self.arguments[3]}


class AllReduceCall(NamedTuple):
    """Sums its one argument over all ranks, in place."""

    arguments: list[Slot]

    @property
    def reads(self) -> set[Slot]:
        return set(self.arguments)

    @property
    def writes(self) -> set[Slot]:
        return self.reads


Instruction = Launch | GemmCall | CudnnCall | AllReduceCall


class Plan:
    """Collects a program's launches in `steps`.

    A slot is scratch memory unless it is the program's, or a table.
    """

    def __init__(self, program: Program) -> None:
        self.steps: list[Instruction] = []
        self.origin = ""  # that of the operation being planned
        self.tables: dict[Slot, np.ndarray] = {}
        self.task_kernels: set[Kernel] = set()
        # Values that are computed inside the kernels that read them, and never stored.
        self.inlined: set[Value] = set()
        # Workspaces that a later operation may read again, by what they hold.
        self.workspaces: dict[Hashable, Slot] = {}
        self.kept_bytes = 0
        self._slots: dict[Value, Slot] = {}
        for target, written in program.writes.items():
            self._slots[written] = self.slot(target)
        self.state = set(self._slots.values())

    def slot(self, value: Value | Slot) -> Slot:
        if isinstance(value, Slot):
            return value
        root = value.root
        if root not in self._slots:
            self._slots[root] = Slot(root.size, root.dtype)
        return self._slots[root]

    def table(self, *fields: Iterable[int]) -> Slot:
        """Returns a constant array of structs of ints, given one field at a time."""
        records = np.array(list(zip(*fields, strict=True)), INT32).reshape(-1)
        slot = Slot(records.size, INT32)
        self.tables[slot] = records
        return slot

    def launch(self, kernel: Kernel, extent: int | Grid, page: Iterable[Slot] = (), /, **named: Any) -> None:
        """Takes the arguments by name. A struct is any object that has its fields as attributes."""
        if extent.blocks if isinstance(extent, Grid) else extent:
            arguments = [*self._arguments(kernel, named), *page]
            self.steps.append(Launch(kernel, extent, arguments, origin=self.origin))

    def task(
        self, kernel: Kernel, work: int | Lines, local: Iterable[Value | Slot] = (), /, **named: Any
    ) -> None:
        """Adds a launch that may be merged with others.

        Its kernel needs few registers, and only int scalars.
        """
        lines = work if isinstance(work, Lines) else Lines.flat(work)
        extent = lines.grid if kernel.cooperative else lines.packs
        self.task_kernels.add(kernel)
        if extent:
            task = Task(lines, frozenset(map(self.slot, local)))
            self.steps.append(
                Launch(kernel, extent, self._arguments(kernel, named), task, origin=self.origin)
            )

    def _arguments(self, kernel: Kernel, named: dict[str, Any]) -> list[Slot | np.generic]:
        assert named.keys() == {parameter.argument for parameter in kernel.parameters}, kernel.name
        return [self._argument(parameter, named[parameter.argument]) for parameter in kernel.parameters]

    def _argument(self, parameter: KernelParameter, given: Any) -> Slot | np.generic:
        if parameter.role == "scalar":
            return np.dtype(parameter.dtype).type(
                getattr(given, parameter.field) if parameter.field else given
            )
        # A RawKernel would take any pointer.
        assert given.dtype == parameter.dtype, f"{parameter} cannot take {given}"
        return self.slot(given)

    def gemm(self, gemm: Gemm, a: Value | Slot, b: Value | Slot, c: Value | Slot) -> None:
        self.steps.append(GemmCall(gemm, [self.slot(a), self.slot(b), self.slot(c)], self.origin))
