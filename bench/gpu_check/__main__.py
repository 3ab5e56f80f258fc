"""Runs on a real GPU what the host can only imitate, and times it beside PyTorch. It installs nothing.

It takes three commands, each under 8 minutes. They write their results as they come.

  python3 -m bench.gpu_check             # correctness: every stage but the two below
  python3 -m bench.gpu_check benchmark   # speed
  python3 -m bench.gpu_check tune        # the table that chooses each convolution's algorithm
"""

import argparse
import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

from bench.contenders import GPU_PEERS
from bench.gpu_check import tables
from bench.gpu_check.commands import run_all
from bench.gpu_check.record import TRACKED, Record, checked_out_commit
from bench.gpu_check.scale import FULL, REHEARSAL
from bench.gpu_check.stages import CORRECTNESS, FAILED, STAGES, UNFINISHED, Setup, Stage, Verdict
from bench.processes import ROOT
from bench.workloads import STANDARD
from dlcore.atomic import write_atomically
from dlcore.backends import get_backend
from dlcore.backends.cuda.lowering.timings import COMMITTED
from dlcore.backends.threads import get_num_threads
from dlcore.errors import DeviceError
from dlcore.nn.runner import PRECISIONS

_SHARE_BEFORE_TIMING = 0.3
# The headline first. "default" is each library's own default.
_PRECISIONS = ("bfloat16", "default", "float32")
_MOST_LOGS_SHOWN = 3
_ENVIRONMENT = {
    "CI": "",  # There, a test fails for want of a tool.
    "DLCORE_OFFLINE": "1",
    "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    "PYTHONUNBUFFERED": "1",
}
_SIDE_BY_SIDE = {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "4"}


def _stage(name: str) -> str:
    if name not in STAGES:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(STAGES)}")
    return name


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m bench.gpu_check",
        description=__doc__,
        epilog="stages:\n" + "\n".join(f"  {name:11}{stage.__doc__}" for name, stage in STAGES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("stages", nargs="*", type=_stage, help="default: all but benchmark and tune, and in a rehearsal all")
    add("--minutes", type=float, help=f"when to end whatever still runs (on a GPU: {FULL.minutes})")
    add(
        "--results", type=Path, default=TRACKED.parent, help="the folder for gpu.json, the tables and the log"
    )
    add("--commit", help="what to record, in a tree that came without its history")
    add("--workloads", nargs="+", choices=STANDARD, help="those of the benchmark (default: all)")
    add("--precisions", nargs="+", choices=[*PRECISIONS, "default"], default=_PRECISIONS, help="likewise")
    add("--peers", nargs="+", choices=GPU_PEERS, metavar="MODE", help=f"some of {', '.join(GPU_PEERS)}")
    add("--data", metavar="PATH", help="what to train on (default: the built-in fashion-mini)")
    add(
        "--rehearse", action="store_true", help="go through it in small on the host, and leave gpu.json alone"
    )
    return parser


def _run(
    stages: Sequence[Stage], cores: int, began: float, seconds: float, save: Callable[[], object]
) -> None:
    """Nothing is timed until all the rest has ended."""
    shared = [command for stage in stages for command in stage.shared]
    alone = [command for stage in stages for command in stage.alone]
    # The correctness stages need longer than compiling does, when one run has both.
    share = 1 if not alone else 2 * _SHARE_BEFORE_TIMING if shared else _SHARE_BEFORE_TIMING
    shared += [command for stage in stages for command in stage.preparing]
    run_all(shared, max(1, 3 * cores // 4), began + share * seconds, _ENVIRONMENT | _SIDE_BY_SIDE, save)
    run_all(alone, 1, began + seconds, _ENVIRONMENT, save)


def _timings_path(record: Record) -> Path:
    return record.path.with_name(f"{record.path.stem}-timings.json")


def _save(stages: Mapping[str, Stage], record: Record, log: Path) -> dict[str, Verdict]:
    """Writes all that is known so far, since the run may be killed at any time."""
    verdicts = {name: verdict for name, stage in stages.items() if (verdict := stage.verdict())}
    has_changed = record.update(verdicts)
    if has_changed and "tune" in verdicts and (timings := record.timings_to_commit()):
        write_atomically(_timings_path(record), json.dumps(timings, indent=1).encode() + b"\n")
    if has_changed and (launches := tables.launches(record)):
        text = "\n".join(table.markdown() for table in launches)
        write_atomically(record.path.with_name(f"{record.path.stem}-launches.md"), text.encode())
    commands = [command for stage in stages.values() for command in stage.commands if command.has_started]
    log.write_text("".join(command.log() for command in commands), "utf-8")
    return verdicts


def _next_steps(record: Record, results: Path) -> list[str]:
    """Says what to run or copy, so that the tracked file ends up with both commands' results."""
    is_elsewhere = results.resolve() != TRACKED.parent.resolve()
    files = "gpu.json and gpu-launches.md" if tables.launches(record) else "gpu.json"
    steps = [f"Copy {files} to bench/results/ in your clone."] * is_elsewhere
    if record.timings_to_commit():
        steps.append(
            f"To choose by these timings, copy {_timings_path(record)} to {COMMITTED.relative_to(ROOT)}."
        )
    if not record.cases:
        command = "python3 -m bench.gpu_check benchmark" + f" --results {results}" * is_elsewhere
        steps.append(f"Speed is a second command, which adds to that gpu.json:\n  {command}")
    return steps


def main(argv: list[str] | None = None) -> int:
    began, arguments = time.monotonic(), _parser().parse_args(argv)
    scale, machine, supported = REHEARSAL, {"gpu": "no GPU: this was a rehearsal"}, PRECISIONS
    if not arguments.rehearse:
        try:
            backend = get_backend("cuda")
            scale, machine, supported = (
                FULL,
                backend.describe() | {"torch": version("torch")},
                backend.precisions,
            )
        except (DeviceError, ImportError) as error:
            print(f"gpu-check needs a GPU, CuPy and PyTorch, but {error}", file=sys.stderr)
            print("To go through it on the host, add --rehearse", file=sys.stderr)
            return 1
    if arguments.peers:
        scale = replace(scale, peers=arguments.peers, other_peers=arguments.peers)
    scale = replace(scale, workloads=arguments.workloads or scale.workloads)
    # An older GPU would train in float32, under another name.
    precisions = [name for name in arguments.precisions if name in (*supported, "default")]
    if dropped := [name for name in arguments.precisions if name not in precisions]:
        print(f"this GPU has no {' or '.join(dropped)}, so those cases are left out", file=sys.stderr)
    if not precisions:
        return 1

    arguments.results.mkdir(parents=True, exist_ok=True)
    stem = "gpu-rehearsal" if scale.is_rehearsal else "gpu"
    record = Record(arguments.results / f"{stem}.json", machine, arguments.commit or checked_out_commit())
    log = arguments.results / f"{'-'.join([stem, *arguments.stages])}.log"
    with tempfile.TemporaryDirectory() as folder:
        setup = Setup(
            scale, Path(folder), get_num_threads(), precisions, "bfloat16" in supported, arguments.data
        )
        names = arguments.stages or (STAGES if scale.is_rehearsal else CORRECTNESS)
        stages = {name: STAGES[name](setup) for name in names}
        save = partial(_save, stages, record, log)
        try:
            _run(list(stages.values()), setup.cores, began, 60 * (arguments.minutes or scale.minutes), save)
        except KeyboardInterrupt:
            print("interrupted")
        verdicts = save()
        failed = [command for stage in stages.values() for command in stage.commands if command.status]
        for command in failed[:_MOST_LOGS_SHOWN]:
            print(f"\n{command.log(is_short=True)}", end="")

    title = f"{time.monotonic() - began:.0f} s on {machine['gpu']}"
    for table in [*([] if scale.is_rehearsal else tables.timings(record)), tables.stages(title, record)]:
        print(f"\n{table.markdown()}", end="")
    if not_started := [name for name in stages if name not in verdicts]:
        print(f"\nThere was no time to start: {', '.join(not_started)}")
    print(f"\nThe results are in {record.path}, and all output is in {log}")
    if not scale.is_rehearsal:
        print(*_next_steps(record, arguments.results), sep="\n")
    return int(bool(not_started) or any(v.result in (FAILED, UNFINISHED) for v in verdicts.values()))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
