"""How much each stage does: on a GPU, and in a rehearsal on the host, which is far slower."""

from dataclasses import dataclass
from pathlib import Path

from bench.case import Case
from bench.processes import ROOT
from bench.workloads import STANDARD


@dataclass(frozen=True)
class Scale:
    is_rehearsal: bool
    minutes: float  # until whatever still runs is ended
    launcher: tuple[str, ...]  # a module that runs the next one, with "cuda" as a working device
    tests: tuple[str, ...]  # pytest's arguments
    parity: dict[str, int]  # each model's batch size
    training: tuple[str, ...]  # the arguments of `dlcore train`
    seeds: int
    least_accuracy: float
    workloads: tuple[str, ...]  # the most valuable first
    tuned: dict[str, int]  # each workload's batch size, in the `tune` stage
    peers: tuple[str, ...]  # PyTorch's modes in bfloat16, which gives the headline
    other_peers: tuple[str, ...]  # and in the other precisions
    steps: dict[str, int]  # in an epoch
    rounds: int
    turn_seconds: float
    repeats: int  # of a launch or a layer, in the graph that times it

    def case(self, workload: str, precision: str) -> Case:
        if self.is_rehearsal:
            return Case(workload, "epoch", 8, "cpu", precision)
        return Case(workload, "epoch", STANDARD[workload].gpu_batch, "cuda", precision)


def _test_paths() -> tuple[str, ...]:
    """The tests of the device and its kernels come first. Those of several ranks are another stage."""
    first = "tests/cuda", "tests/backends"
    found = {Path(*path.relative_to(ROOT).parts[:2]).as_posix() for path in ROOT.glob("tests/**/test_*.py")}
    return *first, *sorted(found - {*first, "tests/ranks"})


FULL = Scale(
    is_rehearsal=False,
    minutes=7.5,
    launcher=(),
    tests=_test_paths(),
    parity={"mlp": 128, "lenet": 128, "cnn": 128, "resnet9": 8, "resnet18": 8},
    training=("cnn",),
    seeds=10,  # One run's accuracy varies by more than the gap that is looked for.
    least_accuracy=0.88,
    workloads=("resnet18", "resnet9", "cnn", "mlp", "lenet"),
    tuned={name: STANDARD[name].gpu_batch for name in ("resnet18", "resnet9", "cnn", "lenet")},
    # Those that are likeliest to fail come last.
    peers=(
        *("torch-eager", "torch-channels-last", "torch-compiled-channels-last", "torch-reduce-overhead"),
        *("torch-graph", "torch-graph-channels-last", "torch-compiled-graph"),
    ),
    # To save time, the modes that run a graph mode's kernels with more overhead are left out.
    other_peers=("torch-eager", "torch-graph", "torch-graph-channels-last", "torch-compiled-graph"),
    # As many as Fashion-MNIST has. The residual networks are bound by arithmetic, so a few tell as much.
    steps={"mlp": 468, "lenet": 468, "cnn": 468, "resnet9": 10, "resnet18": 5},
    rounds=3,
    turn_seconds=0.25,
    repeats=20,
)

REHEARSAL = Scale(
    is_rehearsal=True,
    minutes=30,
    launcher=("tests.cuda.on_host",),
    tests=("tests/cuda/test_graphs.py", "-k", "steady_step"),
    parity={"mlp": 4},
    training=("mlp", "--epochs", "1", "--batch-size", "8"),
    seeds=2,
    least_accuracy=0.0,
    workloads=("mlp",),
    tuned={"lenet": 1},
    peers=("torch-eager", "torch-channels-last"),
    other_peers=("torch-eager",),
    steps=dict.fromkeys(STANDARD, 2),
    rounds=2,
    turn_seconds=0.0,
    repeats=1,
)
