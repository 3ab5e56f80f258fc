"""What each rank of the `ranks` section runs: `python -m bench.ranked FOLDER`.

The contenders take turns. While rank 0 runs one on its own, the other ranks sleep.
"""

import importlib
import pickle
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch.distributed
from mpi4py import MPI

from bench.case import Contender, Job
from dlcore import ranks

_STEPS_IN_A_TURN = 3


class Entry(NamedTuple):
    contender: Contender
    job: Job
    is_alone: bool


def _meet() -> None:
    """MPI's own barrier spins, which would slow a rank that is being timed."""
    everyone = MPI.COMM_WORLD.Ibarrier()
    while not everyone.Test():
        time.sleep(0.002)


def _stepper(entry: Entry) -> Callable[[], float]:
    contender, job, is_alone = entry
    if is_alone and not ranks.is_first():
        return lambda: 0.0
    options = contender.options if contender.is_ours else contender.options | {"distributed": not is_alone}
    step, batches = importlib.import_module(f"bench.contenders.{contender.library}").prepare(job, **options)

    def one_step() -> float:
        with ranks.alone() if is_alone else nullcontext():
            return float(step(*batches[0]))

    return one_step


def _turn(step: Callable[[], float]) -> list[float]:
    _meet()
    step()  # It brings the ranks level, and the caches back.
    samples = []
    for _ in range(_STEPS_IN_A_TURN):
        began = time.perf_counter()
        step()
        samples.append(time.perf_counter() - began)
    return samples


def _sums(step: Callable[[], float]) -> list[int]:
    """The bytes of each of a step's sums over dlcore's ranks."""
    with mock.patch.object(ranks, "all_reduce", wraps=ranks.all_reduce) as all_reduce:
        step()
    return [call.args[0].nbytes for call in all_reduce.call_args_list]


def main(folder: Path) -> None:
    entries, rounds = pickle.loads((folder / "entries.pickle").read_bytes())
    torch.distributed.init_process_group(
        "gloo", (folder / "store").as_uri(), world_size=ranks.count(), rank=ranks.rank()
    )
    steps = [_stepper(Entry(*entry)) for entry in entries]
    found = [{"losses": [step(), step()], "sums": _sums(step)} for step in steps]
    turns = [[_turn(step) for step in steps] for _ in range(rounds)]
    _meet()
    for result, own in zip(found, zip(*turns, strict=True), strict=True):
        result["seconds"] = statistics.median(sample for turn in own for sample in turn)
    if ranks.is_first():
        (folder / "results.pickle").write_bytes(pickle.dumps(found))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
