"""The results of the check as tables."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from bench.gpu_check.record import Record, speedup
from bench.report import Figure, Row, Table, verdict

_SMALL_WORKLOADS = ("mlp", "lenet", "cnn")
_OVER_FASTEST, _OVER_EAGER, _OVER_FASTEST_IF_LARGE = 2, 5, 1.2
_WORST_LAYERS = 3
_NO_LAYER = "(loss and update)"
_LAUNCH_NOTE = (
    "A fused launch goes under one of its layers, so read neighbours together. PyTorch's layers run alone "
    "and unfused, forward and backward, and its additions of shortcuts are not timed."
)

Case = Mapping[str, Any]


def _microseconds(seconds: float) -> Figure:
    return Figure(1e6 * seconds, "{:,.1f}")


def _epoch_row(case: Case) -> Row:
    row: Row = {"Workload": case["workload"], "Precision": case["precision"]}
    if "ours" in case:
        row["Epoch, ms"] = Figure(1e3 * case["ours"]["seconds"], "{:.1f}")
    if (ratio := speedup(case)) is None:
        return row
    row["Fastest peer"] = min(case["peers"], key=lambda name: case["peers"][name]["seconds"])
    row["Over it"] = Figure(ratio, "{:.2f}x")
    if over_eager := speedup(case, "torch-eager"):
        row["Over eager"] = Figure(over_eager, "{:.2f}x")
    if case["precision"] != "bfloat16":
        return row
    if case["workload"] not in _SMALL_WORKLOADS:
        return row | verdict(f"{_OVER_FASTEST_IF_LARGE}x", ratio >= _OVER_FASTEST_IF_LARGE)
    is_met = ratio >= _OVER_FASTEST and (over_eager or 0) >= _OVER_EAGER
    return row | verdict(f"{_OVER_FASTEST}x, {_OVER_EAGER}x eager", is_met)


def _launches_by_layer(case: Case) -> dict[str, list[tuple[str, float]]]:
    """In PyTorch's order, with the layers that have no launch of their own."""
    layers = defaultdict(list, {layer: [] for layer in case.get("layer_times", ())})
    for layer, kernel, seconds in case["launch_times"]:
        layers[layer].append((kernel, seconds))
    return layers


def _layer_row(layer: str, ours: float, theirs: float | None) -> Row:
    row: Row = {"Layer": layer or _NO_LAYER, "dlcore, µs": _microseconds(ours)}
    return row | {"PyTorch, µs": "" if theirs is None else _microseconds(theirs)}


def _launch_table(name: str, case: Case) -> Table:
    table, theirs = Table(f"Launches of {name}", notes=[_LAUNCH_NOTE]), case.get("layer_times", {})
    for layer, launches in _launches_by_layer(case).items():
        rows: list[Row] = [{"Launch": kernel, "µs": _microseconds(seconds)} for kernel, seconds in launches]
        total = _layer_row(layer, sum(seconds for _, seconds in launches), theirs.get(layer))
        table.rows += [total | (rows[0] if rows else {}), *rows[1:]]
    ours = sum(seconds for *_, seconds in case["launch_times"])
    table.rows.append(_layer_row("**All**", ours, sum(theirs.values()) or None))
    return table


def _worst_layers(name: str, case: Case) -> Iterator[Row]:
    layers, theirs = _launches_by_layer(case), case.get("layer_times", {})
    ours = {layer: sum(seconds for _, seconds in launches) for layer, launches in layers.items() if launches}
    for layer in sorted(ours, key=lambda layer: theirs.get(layer, 0) - ours[layer])[:_WORST_LAYERS]:
        slowest, _ = max(layers[layer], key=lambda launch: launch[1])
        yield {"Case": name} | _layer_row(layer, ours[layer], theirs.get(layer)) | {"Slowest launch": slowest}


def _profiled(record: Record) -> dict[str, Case]:
    return {name: case for name, case in record.cases.items() if "launch_times" in case}


def launches(record: Record) -> list[Table]:
    """Returns a table for each profiled case: every launch, beside PyTorch's time for the same layer."""
    return [_launch_table(name, case) for name, case in _profiled(record).items()]


def timings(record: Record) -> list[Table]:
    """Returns the layers that lose the most to PyTorch's, and the speed-up in each case."""
    worst = [row for name, case in _profiled(record).items() for row in _worst_layers(name, case)]
    epochs = [_epoch_row(case) for case in record.cases.values()]
    return [
        table
        for table in (Table("Where the most time is lost", worst), Table("Epochs", epochs))
        if table.rows
    ]


def stages(title: str, record: Record) -> Table:
    rows: list[Row] = [
        {"Stage": name, "Result": stage["result"], "Found": stage["summary"]}
        for name, stage in record.stages.items()
    ]
    return Table(title, rows)
