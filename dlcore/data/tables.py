"""Reads a table as a dataset, for training or for prediction."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from dlcore.data import roles
from dlcore.data.encoding import TableDataset
from dlcore.data.notes import some
from dlcore.data.preparation import TASKS, VERSION, Preparation, resolve_like
from dlcore.data.table_reader import Name, NoTargets, name_key, open_table
from dlcore.errors import FileError
from dlcore.ops.rules import expect


def read_table(
    path: str | PathLike[str],
    target: Name | None = None,
    *,
    task: str | None = None,
    columns: Sequence[Name] | None = None,
    ignore: Sequence[Name] | None = None,
    categories: Sequence[Name] | None = None,
    group: Name | None = None,
    encoding: str | None = None,
    like: Any = None,
    version: int = VERSION,
) -> TableDataset:
    """Reads a CSV, spreadsheet or Parquet file as a dataset. A column is a name, or a position such as -1.

    Args:
        target: The column to predict.
        task: "classify" or "regress". It is guessed if left out.
        columns: The inputs. By default, all columns but IDs, copies of the target and those to `ignore`.
        categories: Inputs that are categories, even if they look like numbers or IDs.
        group: A column, such as a patient's ID, whose rows stay on one side of a split.
        encoding: That of a text file. It is detected if left out.
        like: A model or a dataset, which settles the target, the task and the columns.
        version: 1 gives the inputs and splits of dlcore 0.1, to resume a fit that it began.
    """
    given = resolve_like(like)
    expect(task in (*TASKS, None), f"one of {TASKS} as task", repr(task))
    for names in (columns, ignore, categories):
        expect(isinstance(names, list | tuple | None), "a list of columns", repr(names))
        expect(
            like is None or names is None, "no columns, ignore or categories, since like brings them", "some"
        )
    expect(columns is None or ignore is None, "columns or ignore", "both")
    if like is not None:
        given = table_preparation(given)
        expect(not given.task or task in (None, given.task), f"the task {given.task} of like", task)
        target, task = given.target if target is None else target, given.task or task
    named = [target, group, *(columns or ignore or ()), *(categories or ())]
    with open_table(Path(path).expanduser(), named, encoding, given, version) as reader:
        if target is None:
            raise FileError(
                f"give the target: the column of {path} to predict, among {some(reader.names, 30)}"
            )
        index = reader.index_of(target, NoTargets)
        if given is not None and given.target is not None:
            expect(
                reader.index_of(given.target) == index, f"the target {given.target!r} of like", repr(target)
            )
        if given is None and version > 1 and name_key(str(target)) != name_key(reader.names[index]):
            reader.check_header(index)
        y = reader.read_target(index, task, given)
        if given is None:
            inputs, arrays = reader.choose_inputs(index, y, columns, ignore or (), categories or (), group)
        else:
            inputs, arrays = reader.with_group(given, group), reader.read_inputs(given)
            is_input = index in (reader.index_of(column.name) for column in given.columns)
            expect(not is_input, "a target that is none of the inputs", repr(target))
        preparation, targets = reader.with_targets(inputs, index, y)
        preparation = preparation if given else preparation.as_origin()
        return reader.table(arrays, targets, preparation, given is None, preparation.groups)


def table_preparation(given: Preparation | None) -> Preparation:
    kind = given.kind if given else "array"
    expect(kind == "table", f"{kind}s, like those that were learned from", "a table")
    assert given is not None
    return given


def read_table_inputs(path: Path, preparation: Preparation, encoding: str | None) -> TableDataset:
    """Reads every row, with or without a target, and the columns that identify it."""
    with open_table(path, [preparation.target], encoding, preparation, VERSION) as reader:
        if (blank := reader.grid.blank_rows()).size:
            reader.notes.warn(
                f"Line {some(reader.grid.lines[blank].tolist())} of {path} has no values at all."
            )
        arrays = reader.read_inputs(preparation)
        used = {name_key(column.name) for column in preparation.columns} | {
            name_key(preparation.target or "")
        }
        ids = [name for name in reader.names if roles.has_id_name(name) and name_key(name) not in used]
        return reader.table(arrays, None, preparation, False, [*preparation.ids, *ids])
