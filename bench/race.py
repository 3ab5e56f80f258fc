"""Times contenders on one case: each in its own process, in turn, while the others are suspended."""

import pickle
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import dlcore as dl
from bench.case import Case, Contender, Job
from bench.processes import ROOT, Failure, child_environment
from bench.reference import Reference, agrees

# A peer that is this much slower than the best one after a round cannot win, and runs no more rounds.
_HOPELESS = 2


@dataclass
class Result:
    contender: Contender
    first_call: float
    peak_megabytes: float
    samples: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)


class Process:
    """A module that calls `bench.worker.serve`. It runs only while it answers: idle thread pools spin."""

    def __init__(
        self, name: str, environment: Mapping[str, str] | None, command: Sequence[str] = ("bench.worker",)
    ) -> None:
        self.name = name
        self.process = psutil.Popen(
            [sys.executable, "-m", *command],
            cwd=ROOT,
            env=child_environment(environment),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def ask(self, method: str, *arguments: Any) -> Any:
        try:
            self.process.resume()
            pickle.dump((method, arguments), self.process.stdin)
            self.process.stdin.flush()
            answer = pickle.load(self.process.stdout)
        except (EOFError, BrokenPipeError, psutil.NoSuchProcess):
            raise Failure(f"{self.name} stopped with status {self.process.wait()}") from None
        self.process.suspend()
        if isinstance(answer, Failure):
            raise answer
        return answer

    def close(self) -> None:
        if self.process.is_running():
            self.process.kill()
        self.process.communicate()


def race(
    case: Case,
    contenders: Sequence[Contender],
    rounds: int,
    seconds: float,
    environment: Mapping[str, str] | None = None,
) -> list[Result]:
    """Checks each contender against PyTorch's result, then gives it `rounds` turns of about `seconds`."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        reference = Reference(case, folder)
        expected = reference.expected()
        running = []
        for contender in contenders:
            print(f"{case.network}, {case.task} of {case.batch}: {contender.name}", file=sys.stderr)
            reference.translate_for(contender.library)
            process = stack.enter_context(closing(Process(contender.name, environment)))
            job = Job(case, folder, contender.threads or dl.get_num_threads(), reference.has_dropout)
            running.append((process, Result(contender, *process.ask("start", contender, job))))
            if contender.library != "pytorch":
                got = np.array(process.ask("result"))
                if not agrees(case.task, got, expected):
                    raise Failure(f"{contender.name} on {case.network} gave\n{got}\nand PyTorch\n{expected}")
        results = [result for _, result in running]
        for _ in range(rounds):
            for process, result in running:
                result.samples += process.ask("samples", seconds)
            running = [(process, result) for process, result in running if not is_hopeless(result, results)]
        return results


def is_hopeless(result: Result, results: Sequence[Result]) -> bool:
    peers = [other for other in results if not other.contender.is_ours]
    if result.contender.library == "pytorch":  # Some targets name it, so its best mode always stays.
        peers = [peer for peer in peers if peer.contender.library == "pytorch"]
    return result in peers and result.seconds > _HOPELESS * min(peer.seconds for peer in peers)
