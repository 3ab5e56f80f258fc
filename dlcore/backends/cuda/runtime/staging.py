"""Stages a run's scalars and batch in the arena: one upload, then a gather from datasets on the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dlcore.backends.cuda.kernel import load_kernel
from dlcore.backends.cuda.lowering.plan import Plan, Slot
from dlcore.backends.cuda.runtime.arena import ArenaLayout
from dlcore.backends.cuda.runtime.device import Array, Device
from dlcore.backends.memory import NUMBER_BYTES
from dlcore.backends.rows import Rows, Table
from dlcore.ir.dtypes import INT32, INT64, ITEMSIZE, UINT8
from dlcore.ir.graph import Program

Part = np.ndarray | Rows


def word_of(table: Table) -> str:
    """Returns the widest dtype that divides a row's bytes. Rows are stored and gathered in that dtype."""
    return next(dtype for dtype in (INT64, INT32, UINT8) if table.row_bytes % ITEMSIZE[dtype] == 0)


def split_batch(inputs: Sequence[Any]) -> tuple[list[Part], Sequence[Array]]:
    """Splits inputs into the batch, which comes first, and device arrays. Evicted rows become host arrays."""
    batch: list[Part] = []
    for part in inputs:
        if type(part) is Rows:
            batch.append(np.asarray(part) if part.table.buffer is None else part)
        elif type(part) is np.ndarray:
            batch.append(part)
        else:
            break
    return batch, inputs[len(batch) :]


class InputStaging:
    """Adds the uploaded block to a layout: the scalars, then each array or the indices of its rows.

    `steps` gather the rows, from the slots in `tables`.
    """

    def __init__(
        self, layout: ArenaLayout, scalars: list[Slot], inputs: list[Slot], batch: list[Part]
    ) -> None:
        start = layout.append(Slot(len(scalars) * NUMBER_BYTES, UINT8)) if scalars else layout.nbytes
        layout.offsets |= {slot: start + index * NUMBER_BYTES for index, slot in enumerate(scalars)}
        parts = list(zip(inputs, batch, strict=False))
        sent = [Slot(len(part), INT64) if isinstance(part, Rows) else slot for slot, part in parts]
        self._offsets = [0, *(layout.append(slot) - start for slot in sent)]
        self._block = layout.span(start) if layout.nbytes > start else None
        plan = Plan(Program([], [], []))
        self.steps = plan.steps
        self.tables: list[Slot] = []
        for (slot, part), index in zip(parts, sent, strict=True):
            if isinstance(part, Rows):
                word, rows = word_of(part.table), len(part.table.array)
                width = part.table.row_bytes // ITEMSIZE[word]
                table, picked = Slot(rows * width, word), Slot(len(part) * width, word)
                layout.offsets[picked] = layout.append(slot)
                kernel = load_kernel("gather.cu", "gather_rows", word)
                plan.launch(
                    kernel, picked.size, table=table, index=index, rows=rows, width=width, picked=picked
                )
                self.tables.append(table)

    def send(self, device: Device, arrays: dict[Slot, Array], scalars: bytes, batch: list[Part]) -> None:
        if self._block is not None:
            pieces = [np.frombuffer(scalars, UINT8)]
            pieces += [part.indices if isinstance(part, Rows) else part for part in batch]
            device.send(arrays[self._block], self._offsets, pieces)
