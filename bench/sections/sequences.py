"""LSTM, Embedding and Conv1d beside PyTorch."""

from collections.abc import Iterator

from bench.contenders import ours
from bench.options import Options
from bench.report import Figure, Row, Table, verdict
from bench.sections.races import Target
from bench.sequence_networks import NETWORKS, SequenceCase

_TARGET = Target(1.5, "torch")


def sequences(options: Options) -> Iterator[Table]:
    """The training step and prediction of networks that read sequences."""
    # torch.compile leaves an LSTM to the eager kernel, so it runs only when asked for.
    contenders = [ours(options.host_device), *options.rivals(["torch-eager"], ["torch-compiled"])]
    for task, title in (("step", "Training step on sequences"), ("predict", "Prediction on sequences")):
        table = Table(title)
        for network, (_, batch, _) in NETWORKS.items():
            results = options.race(SequenceCase(network, task, batch), contenders)
            row: Row = {"Workload": network, "Batch": str(batch)}
            row |= {f"{r.contender.name}, ms": Figure(1e3 * r.seconds, "{:.3g}") for r in results}
            if speedup := _TARGET.speedup(results[0], results):
                row["Speed-up"] = Figure(speedup, "{:.2f}x")
                if (task, network) == ("step", "rows"):
                    row |= verdict(str(_TARGET), speedup >= _TARGET.factor)
            table.rows.append(row)
        yield table
