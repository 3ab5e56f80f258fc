"""Times epochs of training beside PyTorch's modes, and prints a line of JSON as each case ends."""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import dlcore as dl
from bench.case import Case, Contender, Job
from bench.contenders import GPU_PEERS, ours
from bench.gpu_check.epoch_worker import prepare
from bench.gpu_check.scale import FULL, REHEARSAL, Scale
from bench.processes import Failure
from bench.race import Process, Result, is_hopeless
from bench.reference import Reference, agrees

_OURS, _EAGER = ours("cuda"), GPU_PEERS["torch-eager"]
_IMPORTS = {
    "ours": ["bench.contenders.ours", "cupy"],
    "pytorch": ["bench.contenders.pytorch", "torch._inductor.compile_fx"],
}


@contextmanager
def _job(case: Case) -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as folder:
        yield Job(case, Path(folder), dl.get_num_threads(), Reference(case, Path(folder)).has_dropout)


def _compile(case: Case, library: str, peers: Sequence[Contender]) -> None:
    """Fills one library's disk caches. Compiling takes long, but needs no quiet machine."""
    compiled = [peer for peer in peers if "compile_mode" in peer.options]
    with _job(case) as job:
        for contender in [_OURS] if library == _OURS.library else compiled:
            prepare(contender, job, 1)(1)


def _last_line(failure: Failure) -> str:
    print(failure, file=sys.stderr)
    return str(failure).strip().splitlines()[-1]


def _race(
    case: Case, peers: Sequence[Contender], processes: dict[str, Process], scale: Scale
) -> dict[str, Any]:
    """A mode of PyTorch that fails is named, and the others go on."""
    problems: dict[str, str] = {}
    results: list[Result] = []

    def ask(method: str, contender: Contender, *arguments: Any) -> Any:
        return processes[contender.library].ask(method, contender, *arguments)

    @contextmanager
    def noting_failure(contender: Contender) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            if contender.is_ours:
                raise
            problems[contender.name] = _last_line(failure)

    with _job(case) as job:
        got, expected = (np.array(ask("two_losses", side, job)) for side in (_OURS, _EAGER))
        if not agrees(case.task, got, expected, case.precision):
            raise Failure(f"dlcore's losses are {got}, and PyTorch's {expected}")
        for contender in (_OURS, *peers):
            print(f"{case.network} in {case.precision}: {contender.name}", file=sys.stderr)
            with noting_failure(contender):
                result = Result(contender, *ask("start", contender, job, scale.steps[case.network]))
                # Its first turn comes at once, in case a later mode spoils the process.
                result.samples += ask("samples", contender, scale.turn_seconds)
                results.append(result)
    for _ in range(scale.rounds - 1):
        for result in [result for result in results if not is_hopeless(result, results)]:
            with noting_failure(result.contender):
                result.samples += ask("samples", result.contender, scale.turn_seconds)
    figures = {
        r.contender.name: {"seconds": r.seconds, "first_epoch": r.first_call, "megabytes": r.peak_megabytes}
        for r in results
    }
    return {"ours": figures.pop(_OURS.name), "peers": figures, "problems": problems}


def _profile(case: Case, processes: dict[str, Process], scale: Scale, line: dict[str, Any]) -> None:
    """Adds the time of each of our launches, and of each of PyTorch's layers, to a case's line."""
    with _job(case) as job:
        for library, method in (("ours", "launch_times"), ("pytorch", "layer_times")):
            try:
                line[method] = processes[library].ask(method, job, scale.repeats)
            except Failure as failure:
                line["problems"][method] = _last_line(failure)


def _race_all(cases: Sequence[Case], peers: Sequence[Contender], scale: Scale, profile: bool) -> None:
    with ExitStack() as stack:
        # Each case has its own two processes. All start now, so that their imports run side by side.
        worker = *scale.launcher, "bench.gpu_check.epoch_worker"
        pairs = [
            {
                library: stack.enter_context(closing(Process(library, None, [*worker, *modules])))
                for library, modules in _IMPORTS.items()
            }
            for _ in cases
        ]
        for pair in pairs:
            for process in pair.values():
                process.ask("wait")
        for case, pair in zip(cases, pairs, strict=True):
            line = {"workload": case.network, "precision": case.precision, "batch": case.batch}
            line["steps"] = scale.steps[case.network]
            try:
                line |= _race(case, peers, pair, scale)
            except Failure as failure:
                line["problems"] = {_OURS.name: _last_line(failure)}
            print(json.dumps(line), flush=True)
            if profile and "ours" in line:
                _profile(case, pair, scale, line)
                print(json.dumps(line), flush=True)
            for process in pair.values():
                process.process.kill()  # The next case needs its memory.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", metavar="WORKLOAD:PRECISION")
    parser.add_argument("--peers", nargs="*", choices=GPU_PEERS, default=[])
    parser.add_argument("--compile", choices=_IMPORTS, help="only fill this library's caches")
    parser.add_argument("--profile", action="store_true", help="also time each launch and each layer")
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    scale, peers = REHEARSAL if arguments.rehearse else FULL, [GPU_PEERS[name] for name in arguments.peers]
    cases = [scale.case(*text.split(":")) for text in arguments.cases]
    if arguments.compile:
        for case in cases:
            _compile(case, arguments.compile, peers)
    else:
        _race_all(cases, peers, scale, arguments.profile)


if __name__ == "__main__":
    main()
