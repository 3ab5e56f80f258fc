"""Runs the tasks, and prints them worst first."""

import argparse
import json
import math
import re
import signal
import sys
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.processes import ROOT, Failure
from bench.race import Process
from bench.report import Figure, Row, Table
from bench.wide import TASKS
from bench.wide.task import Task

_TINY_SECONDS, _TINY_FACTOR = 25e-6, 3
# Ten times the size may take this much longer, since the smaller size often fits in a cache.
_MOST_GROWTH = 20
_TOLERANCE = 1e-3


class Times(NamedTuple):
    small: float
    tenth: float
    large: float

    @property
    def growth(self) -> float:
        return self.large / self.tenth


def _race(name: str, size: int, processes: list[Process], rounds: int, seconds: float) -> list[float]:
    got, *expected = (process.ask("start", name, size) for process in processes)
    if got is not None and not np.linalg.norm(got - expected[0]) <= _TOLERANCE * np.linalg.norm(expected[0]):
        raise Failure(f"at size {size}, dlcore gave\n{got}\nand its peer\n{expected[0]}")
    return [[process.ask("turn", seconds) for process in processes] for _ in range(rounds)][-1]


def _shortfalls(task: Task, own: Times, peer: Times | None) -> list[str]:
    found = ["grows too fast"] * (own.growth > max(_MOST_GROWTH, peer.growth if peer else 0))
    if peer is not None:
        is_slow = task.is_eager_op and own.small > max(_TINY_SECONDS, _TINY_FACTOR * peer.small)
        found += ["slow when small"] * is_slow + ["slower when large"] * (own.large > peer.large)
    return found


def _row(name: str, own: Times, peer: Times | None = None) -> Row:
    row: Row = {"Task": name, "Peer": TASKS[name].peer or ""}
    for size, unit, factor in (("large", "ms", 1e3), ("small", "µs", 1e6)):
        row[f"{size.title()}, {unit}"] = Figure(factor * getattr(own, size), "{:,.1f}")
        speedup = peer and Figure(getattr(peer, size) / getattr(own, size), "{:.2f}x")
        row[f"{size.title()}, speed-up"] = speedup or ""
    growth = Figure(own.growth, "{:.1f}x")
    return row | {"Ten times the size": growth, "Short": ", ".join(_shortfalls(TASKS[name], own, peer))}


def _badness(row: Row) -> tuple[bool, float]:
    return not row["Short"], getattr(row["Large, speed-up"], "value", math.inf)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.wide")
    parser.add_argument("pattern", nargs="?", default="", help='a regular expression, such as "layer: Conv"')
    parser.add_argument("--rounds", type=int, default=3, help="turns for each library (default: 3)")
    parser.add_argument("--seconds", type=float, default=0.02, help="the least length of a turn")
    parser.add_argument(
        "--results", type=Path, default=ROOT / "bench" / "results", help="the folder for JSON"
    )
    options = parser.parse_args(argv)
    table = Table("Everything that users call, worst first")
    with ExitStack() as stack:
        both = [
            stack.enter_context(closing(Process(package, None, ("bench.wide.worker", package))))
            for package in ("dlcore", "torch")
        ]
        for name in filter(re.compile(options.pattern).search, TASKS):
            print(name, file=sys.stderr)
            task = TASKS[name]
            sizes, processes = (task.small, task.large // 10, task.large), both[: 1 + bool(task.peer)]
            try:
                races = [_race(name, size, processes, options.rounds, options.seconds) for size in sizes]
            except Failure as failure:
                table.notes.append(f"**{name}** failed: {failure}")
            else:
                table.rows.append(_row(name, *map(Times, *races)))
        for process in both:
            process.ask("finish")
    table.rows.sort(key=_badness)
    print(table.markdown())
    options.results.mkdir(parents=True, exist_ok=True)
    (options.results / "wide.json").write_text(json.dumps(asdict(table), indent=1))
    return bool(table.notes)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwinding ends the suspended processes.
    sys.exit(main())
