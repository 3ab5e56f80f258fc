"""Each stage: the commands that it runs, and what their output comes to."""

import os
import shutil
import statistics
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bench.gpu_check.commands import Command
from bench.gpu_check.scale import Scale
from dlcore.backends.cuda.tuning import WRONG

PASSED, FAILED, SKIPPED, UNFINISHED = "passed", "FAILED", "skipped", "UNFINISHED"
_MOST_POINTS_LOST = 0.3  # of accuracy, by bfloat16
_MOST_REASONS = 3
# cuBLAS's kernels are not ours to check for races, and would take minutes.
_OWN_KERNELS = "--kernel-name", "kns=dlcore_"
_SANITIZERS = {
    "memcheck": ("--report-api-errors", "no"),
    "racecheck": _OWN_KERNELS,
    "synccheck": _OWN_KERNELS,
}


@dataclass(frozen=True)
class Setup:
    scale: Scale
    folder: Path  # for output, and gone afterwards
    cores: int
    precisions: Sequence[str]  # those of the benchmark
    has_bfloat16: bool
    data: str | None

    def module(self, name: str, *arguments: str, under: Sequence[str] = ()) -> Command:
        return Command(name, [*under, sys.executable, "-m", *self.scale.launcher, *arguments], self.folder)


class Verdict(NamedTuple):
    result: str
    summary: str
    facts: dict[str, Any] = {}  # noqa: RUF012


@dataclass
class Stage:
    """`shared` commands run beside any others, and so do `preparing` ones, which only fill caches."""

    judge: Callable[[], Verdict]
    shared: list[Command] = field(default_factory=list)
    preparing: list[Command] = field(default_factory=list)
    alone: list[Command] = field(default_factory=list)

    @property
    def commands(self) -> list[Command]:
        return [*self.shared, *self.alone, *self.preparing]

    def verdict(self) -> Verdict | None:
        """What the stage has found so far, or None if it has not started."""
        commands = [*self.shared, *self.alone]
        if commands and not any(command.has_started for command in commands):
            return None
        verdict = self.judge()
        is_finished = all(command.status is not None for command in commands)
        return verdict if is_finished else verdict._replace(result=UNFINISHED)


def _by_status(commands: Sequence[Command], if_passed: str) -> Verdict:
    bad = [f"{command.name} {command.ending}" for command in commands if command.status != 0]
    return Verdict(FAILED, "; ".join(bad)) if bad else Verdict(PASSED, if_passed)


def judge_tests(command: Command) -> Verdict:
    """A test that did not finish has not passed."""
    lines = command.json_lines("tally")
    outcomes = {test: "unfinished" for line in lines for test in line.get("collected", ())}
    for line in lines:
        if "test" in line and outcomes.get(line["test"]) != "failed":
            outcomes[line["test"]] = line["outcome"]
    counts = Counter(outcomes.values())
    reasons = Counter(line["why"] for line in lines if "why" in line)
    summary = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.most_common())
    if reasons:
        summary += f" ({'; '.join(f'{count}: {why}' for why, count in reasons.most_common(_MOST_REASONS))})"
    facts = {
        "failed": counts["failed"] + counts["unfinished"] if outcomes else None,
        "passed": counts["passed"],
        "skipped": dict(reasons),
        "failures": [test for test, outcome in outcomes.items() if outcome == "failed"],
    }
    if command.status != 0 or facts["failed"] != 0:
        return Verdict(FAILED, f"{summary or 'no test ran'}; pytest {command.ending}", facts)
    return Verdict(PASSED if counts["passed"] else SKIPPED, summary, facts)


def pytest_stage(setup: Setup, name: str, selection: Sequence[str], workers: int) -> Stage:
    options = ["-q", "--tb=short", "--continue-on-collection-errors", "-p", "bench.gpu_check.tally"]
    options += ["-m", "cuda and not slow and not network", f"--tally={setup.folder / name}.tally"]
    if workers > 1 and find_spec("xdist"):
        options += ["-n", str(workers), "--max-worker-restart=100"]
    command = Command(name, [sys.executable, "-m", "pytest", *selection, *options], setup.folder)
    return Stage(lambda: judge_tests(command), [command])


def tests(setup: Setup) -> Stage:
    """every test that runs CUDA kernels"""
    return pytest_stage(setup, "tests", setup.scale.tests, setup.cores // 2)


def ranks(setup: Setup) -> Stage:
    """training on several ranks, on as many GPUs as there are"""
    return pytest_stage(setup, "ranks", ["tests/ranks"], 1)


def sanitizer(setup: Setup) -> Stage:
    """compute-sanitizer's memcheck, racecheck and synccheck, on a few small steps"""
    step = "bench.gpu_check.small_step"
    if setup.scale.is_rehearsal:
        plain = [setup.module("sanitizer", step)]
        return Stage(lambda: _by_status(plain, "the steps ran, unwatched"), plain)
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if program is None:
        return Stage(lambda: Verdict(FAILED, f"compute-sanitizer is neither on the PATH nor in {toolkit}"))
    commands = [
        setup.module(tool, step, under=[program, "--tool", tool, "--error-exitcode", "1", *options])
        for tool, options in _SANITIZERS.items()
    ]
    return Stage(lambda: _by_status(commands, f"no errors in {', '.join(_SANITIZERS)}"), commands)


def parity(setup: Setup) -> Stage:
    """`dlcore parity` on each built-in model, against float64"""
    commands = [
        setup.module(f"parity-{model}", "dlcore", "parity", model, "--require=cuda", f"--batch-size={size}")
        for model, size in setup.scale.parity.items()
    ]
    return Stage(lambda: _by_status(commands, f"{', '.join(setup.scale.parity)} agree"), commands)


def judge_training(commands: dict[str, Command], scale: Scale) -> Verdict:
    accuracies = {name: [run["accuracy"] for run in c.json_lines()] for name, c in commands.items()}
    means = {name: statistics.mean(values) for name, values in accuracies.items() if values}
    facts: dict[str, Any] = {"accuracy": means, "runs": accuracies}
    parts = [f"{name} {mean:.4f} ({len(accuracies[name])} seeds)" for name, mean in means.items()]
    is_good = all(mean >= scale.least_accuracy for mean in means.values())
    pairs = zip(accuracies["float32"], accuracies.get("bfloat16", ()), strict=False)
    gaps = [100 * (narrow - wide) for wide, narrow in pairs]
    if len(gaps) > 1:
        gap, error = statistics.mean(gaps), statistics.stdev(gaps) / len(gaps) ** 0.5
        facts |= {"bfloat16_points": gap, "standard_error": error}
        parts.append(f"bfloat16 {gap:+.2f} points, standard error {error:.2f}")
        is_good = is_good and (scale.is_rehearsal or gap >= -_MOST_POINTS_LOST)
    ran = _by_status(list(commands.values()), "")
    summary = "; ".join(filter(None, [*parts, ran.summary]))
    return Verdict(ran.result if is_good else FAILED, summary, facts)


def train(setup: Setup) -> Stage:
    """`dlcore train` with several seeds, and bfloat16's accuracy against float32's"""
    scale, data = setup.scale, setup.data
    if data is None and scale.is_rehearsal:
        data, pixels = (
            str(setup.folder / "noise.npz"),
            np.random.default_rng(0).integers(256, size=(40, 28, 28)),
        )
        np.savez(data, x=pixels.astype(np.uint8), y=np.arange(40) % 2)
    arguments = (
        "bench.gpu_check.training",
        str(scale.seeds),
        *scale.training,
        *(["--data", data] if data else []),
    )
    commands = {
        precision: setup.module(f"train-{precision}", *arguments, "--precision", precision)
        for precision in ["float32", *["bfloat16"] * setup.has_bfloat16]
    }
    return Stage(lambda: judge_training(commands, scale), list(commands.values()))


def judge_benchmark(commands: Sequence[Command], wanted: Sequence[str]) -> Verdict:
    """It passes if all was measured, whatever the figures are. A case's last line is its fullest."""
    lines = [line for command in commands for line in command.json_lines()]
    cases = {f"{line['workload']}:{line['precision']}": line for line in lines}
    problems = [
        f"{name}, {who}: {why}" for name, case in cases.items() for who, why in case["problems"].items()
    ]
    problems += [f"{command.name} {command.ending}" for command in commands if command.status]
    if absent := [name for name in wanted if name not in cases]:
        problems.append(f"not timed: {', '.join(absent)}")
    summary = "; ".join([f"timed {len(cases)} of {len(wanted)} cases", *problems])
    return Verdict(FAILED if problems else PASSED, summary, {"cases": cases})


def benchmark(setup: Setup) -> Stage:
    """an epoch of each workload beside PyTorch's modes, and each launch beside PyTorch's layer"""
    scale, preparing, timing, wanted = setup.scale, [], [], []
    module = ["bench.gpu_check.epochs", *["--rehearse"] * scale.is_rehearsal]
    for precision in setup.precisions:
        peers = "--peers", *(scale.peers if precision == "bfloat16" else scale.other_peers)
        cases = [f"{workload}:{precision}" for workload in scale.workloads]
        preparing += [
            setup.module(f"compile-{side}-{case.replace(':', '-')}", *module, case, "--compile", side, *peers)
            for case in cases
            for side in (["ours"] if scale.is_rehearsal else ["pytorch", "ours"])
        ]
        profile = ["--profile"] * (precision == setup.precisions[0])
        timing.append(setup.module(f"benchmark-{precision}", *module, *cases, *profile, *peers))
        wanted += cases
    return Stage(lambda: judge_benchmark(timing, wanted), preparing=preparing, alone=timing)


def judge_tuning(command: Command) -> Verdict:
    """A candidate with wrong results fails the stage, though the table only leaves it out."""
    lines = command.json_lines()
    wrong = [
        f"{label} for {x['pass']}" for x in lines for label, why in x["rejected"].items() if why == WRONG
    ]
    table: dict[str, Any] = {}
    for line in lines:
        entry = table.setdefault(line["architecture"], {"machine": line["machine"], "timings": {}})
        if line["microseconds"]:
            entry["timings"][line["pass"]] = line["microseconds"]
    ran = _by_status([command], "")
    parts = [
        f"timed {len(lines)} passes",
        *(f"{WRONG}: {name}" for name in wrong[:_MOST_REASONS]),
        ran.summary,
    ]
    return Verdict(FAILED if wrong else ran.result, "; ".join(filter(None, parts)), {"table": table})


def tune(setup: Setup) -> Stage:
    """each algorithm of each convolution, for the table that chooses among them"""
    scale = setup.scale
    precisions = ["float32" if name == "default" else name for name in setup.precisions]
    # A rehearsal takes the last, float32, which has the fewest kernels to build.
    cases = [
        f"{workload}:{precision}:{batch}"
        for precision in dict.fromkeys(precisions[-1:] if scale.is_rehearsal else precisions)
        for workload, batch in scale.tuned.items()
        if scale.is_rehearsal or workload in scale.workloads
    ]
    command = setup.module("tune", "bench.gpu_check.tuning", *cases)
    return Stage(lambda: judge_tuning(command), alone=[command])


STAGES = {stage.__name__: stage for stage in (tests, sanitizer, parity, train, ranks, benchmark, tune)}
CORRECTNESS = [name for name in STAGES if name not in ("benchmark", "tune")]
