"""What a step asks of a GPU, counted from its plan. It needs no GPU."""

from collections import Counter
from collections.abc import Iterator

from bench.options import Options
from bench.paper import Traffic, step_traffic
from bench.random_networks import workload_named
from bench.report import Figure, Row, Table, verdict
from bench.roofline import CARDS, least_bytes, least_seconds
from bench.workloads import STANDARD
from dlcore.backends.cuda.lowering.rewrites import PRECISIONS

_MOST_MEGABYTES = {"cnn": 250, "resnet9": 5_000, "resnet18": 15_000}  # in bfloat16


def _megabytes(nbytes: int) -> Figure:
    return Figure(nbytes / 1e6, "{:,.1f}")


def _row(network: str, precision: str, traffic: list[Traffic]) -> Row:
    workload, most = workload_named(network), _MOST_MEGABYTES.get(network)
    moved, floor = sum(launch.nbytes for launch in traffic), least_bytes(workload, precision)
    estimates = {
        f"{name} roofline, ms (estimate)": Figure(1e3 * least_seconds(workload, precision, card), "{:.3f}")
        for name, card in CARDS.items()
    }
    row: Row = {
        "Workload": network,
        "Batch": str(workload.gpu_batch),
        "Precision": precision,
        "Launches": Figure(len(traffic), "{}"),
        "MB moved": _megabytes(moved),
        "Floor, MB": _megabytes(floor),
        "Over the floor": Figure(moved / floor, "{:.2f}x"),
    }
    has_target = most and precision == "bfloat16"
    return row | estimates | (verdict(f"{most:,} MB", moved <= most * 1e6) if has_target else {})


def _by_kernel(title: str, traffic: list[Traffic]) -> Table:
    counts, moved = Counter(launch.name for launch in traffic), Counter()
    for name, nbytes in traffic:
        moved[name] += nbytes
    rows: list[Row] = [
        {"Kernel": name, "Launches": Figure(counts[name], "{}"), "MB moved": _megabytes(nbytes)}
        for name, nbytes in moved.most_common()
    ]
    return Table(title, rows)


def launches(options: Options) -> Iterator[Table]:
    """Kernel launches and bytes moved in a GPU step, from its plan; by kernel, with --workloads"""
    notes = ["A cuBLAS call counts as one launch. `bench/roofline.py` has the model behind the floor."]
    table = Table("Launches and bytes in a GPU step", notes=notes)
    for network in options.networks(STANDARD):
        for precision in PRECISIONS:
            traffic = step_traffic(workload_named(network), precision)
            table.rows.append(_row(network, precision, traffic))
            if options.workloads:
                yield _by_kernel(f"{network} in {precision}, by kernel", traffic)
    yield table
