"""The launches that run a program, written down before any memory has an address."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dlcore.backends.cuda.device import Gemm, Grid
from dlcore.backends.cuda.kernel import Kernel, Parameter
from dlcore.ir.dtypes import INT32, ITEMSIZE
from dlcore.ir.graph import Program, Value


@dataclass(frozen=True, eq=False)
class Slot:
    """An array that launches will be given."""

    size: int
    dtype: str

    @property
    def nbytes(self) -> int:
        return self.size * ITEMSIZE[self.dtype]


class Launch(NamedTuple):
    kernel: Kernel
    extent: int | Grid
    arguments: list[Slot | np.generic]


class Product(NamedTuple):
    gemm: Gemm
    arguments: list[Slot]


class Plan:
    """The rules append to `steps`. A slot is scratch memory unless it is the program's own, or a table."""

    def __init__(self, program: Program) -> None:
        self.steps: list[Launch | Product] = []
        self.tables: dict[Slot, np.ndarray] = {}
        self._slots: dict[Value, Slot] = {}
        for target, written in program.writes.items():
            self._slots[written] = self.slot(target)

    def slot(self, value: Value | Slot) -> Slot:
        if isinstance(value, Slot):
            return value
        root = value.root
        if root not in self._slots:
            self._slots[root] = Slot(root.size, root.dtype)
        return self._slots[root]

    def table(self, *fields: Iterable[int]) -> Slot:
        """A constant array of structs of ints, given one field at a time."""
        records = np.array(list(zip(*fields, strict=True)), INT32).reshape(-1)
        slot = Slot(records.size, INT32)
        self.tables[slot] = records
        return slot

    def launch(self, kernel: Kernel, extent: int | Grid, /, **named: Any) -> None:
        """Takes the arguments by name. A struct is any object that has its fields as attributes."""
        assert named.keys() == {parameter.argument for parameter in kernel.parameters}, kernel.name
        if extent.blocks if isinstance(extent, Grid) else extent:
            arguments = [
                self._argument(parameter, named[parameter.argument]) for parameter in kernel.parameters
            ]
            self.steps.append(Launch(kernel, extent, arguments))

    def _argument(self, parameter: Parameter, given: Any) -> Slot | np.generic:
        if parameter.role == "scalar":
            return np.dtype(parameter.dtype).type(
                getattr(given, parameter.field) if parameter.field else given
            )
        # A RawKernel would take any pointer.
        assert given.dtype == parameter.dtype, f"{parameter} cannot take {given}"
        return self.slot(given)

    def gemm(self, gemm: Gemm, a: Value | Slot, b: Value | Slot, c: Value | Slot) -> None:
        self.steps.append(Product(gemm, [self.slot(a), self.slot(b), self.slot(c)]))
