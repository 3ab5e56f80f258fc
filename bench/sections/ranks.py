"""Two ranks against one, beside PyTorch's DistributedDataParallel."""

import pickle
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import dlcore as dl
from bench.case import Case, Contender, Job
from bench.contenders import ours
from bench.launcher import LOOPBACK, MPIEXEC, python_on_ranks
from bench.options import Options
from bench.processes import ROOT, Failure, child_environment
from bench.random_networks import workload_named
from bench.reference import Reference, agrees
from bench.report import Figure, Row, Table, verdict

_TARGET = 0.85


def _launch(folder: Path, entries: list[tuple[Contender, Job, bool]], rounds: int) -> list[dict[str, Any]]:
    (folder / "entries.pickle").write_bytes(pickle.dumps((entries, rounds)))
    command = python_on_ranks(2, "-m", "bench.ranked", folder)
    done = subprocess.run(command, cwd=ROOT, env=child_environment(LOOPBACK), capture_output=True, text=True)
    if done.returncode:
        raise Failure(f"the ranks failed:\n{done.stdout}{done.stderr}")
    return pickle.loads((folder / "results.pickle").read_bytes())


def _rows(case: Case, contenders: list[Contender], rounds: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        job = Job(case, Path(folder), threads=1, dropout=Reference(case, Path(folder)).has_dropout)
        doubled = replace(job, case=replace(case, batch=2 * case.batch))
        ways = (job, True), (job, False), (doubled, False)
        results = _launch(job.folder, [(each, *way) for each in contenders for way in ways], rounds)
    for contender, one, two, twice in zip(contenders, *[iter(results)] * len(ways), strict=True):
        if contender.is_ours and not agrees("step", np.array(two["losses"]), np.array(one["losses"])):
            raise Failure(f"on {case.network}, two ranks gave {two['losses']} and one {one['losses']}")
        efficiency = one["seconds"] / two["seconds"] / 2
        row: Row = {
            "Workload": case.network,
            "Contender": contender.name,
            "One rank, ms": Figure(1e3 * one["seconds"], "{:.4g}"),
            "Two ranks, ms": Figure(1e3 * two["seconds"], "{:.4g}"),
            "Efficiency": Figure(efficiency, "{:.0%}"),
            "With twice the batch": Figure(one["seconds"] / twice["seconds"], "{:.0%}"),
        }
        if contender.is_ours:
            row |= {"Sums": str(len(two["sums"])), "MB": Figure(sum(two["sums"]) / 1e6, "{:.3g}")}
            row |= verdict(f"{_TARGET:.0%}", efficiency >= _TARGET)
        yield row


def ranks(options: Options) -> Iterator[Table]:
    """Two single-threaded ranks against one, beside DistributedDataParallel on gloo."""
    table = Table("Two ranks against one")
    if dl.get_num_threads() < 2 or not MPIEXEC.exists():
        yield replace(table, notes=["Left out: it needs two cores, and the mpiexec of the mpich wheel."])
        return
    peers = options.rivals(["torch-channels-last"], ["torch-eager", "torch-compiled-channels-last"])
    for network in options.networks(("cnn", "resnet9")):
        case = Case(network, "step", workload_named(network).batch)
        table.rows += _rows(case, [ours(options.host_device), *peers], options.rounds)
    table.notes.append(
        "Efficiency is samples a second over twice one rank's. PyTorch's batch norm takes each rank's own "
        "statistics, since on a CPU it has no other way; dlcore's takes those of the whole batch."
    )
    yield table
