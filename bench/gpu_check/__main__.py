"""Runs on a real GPU what the host can only imitate, and times it beside PyTorch. It installs nothing."""

import argparse
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from bench.contenders import GPU_PEERS
from bench.gpu_check import record
from bench.gpu_check.commands import run_all
from bench.gpu_check.scale import FULL, REHEARSAL
from bench.gpu_check.stages import FAILED, STAGES, Setup, Stage
from bench.processes import ROOT
from bench.workloads import STANDARD
from dlcore.backends import get_backend
from dlcore.backends.threads import get_num_threads
from dlcore.errors import DeviceError
from dlcore.train.trainer import PRECISIONS

_SHARE_BEFORE_TIMING = 0.55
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
    add("stages", nargs="*", type=_stage, help="default: all of them")
    add("--minutes", type=float, default=7.5, help="when to end whatever still runs (default: 7.5)")
    add(
        "--results", type=Path, default=ROOT / "bench" / "results", help="the folder for gpu.json and gpu.log"
    )
    add("--commit", help="what to record, in a tree that came without its history")
    add("--workloads", nargs="+", choices=STANDARD, help="those of the benchmark (default: all)")
    add("--precisions", nargs="+", choices=PRECISIONS, default=["float32", "bfloat16"], help="likewise")
    add("--peers", nargs="+", choices=GPU_PEERS, metavar="MODE", help=f"some of {', '.join(GPU_PEERS)}")
    add("--data", metavar="PATH", help="what to train on (default: the built-in fashion-mini)")
    add("--rehearse", action="store_true", help="go through it in small on the host, and record nothing")
    return parser


def _run(stages: Sequence[Stage], cores: int, began: float, seconds: float) -> None:
    """Nothing is timed until all the rest has ended."""
    shared = [command for stage in stages for command in stage.shared]
    shared += [command for stage in stages for command in stage.preparing]
    alone = [command for stage in stages for command in stage.alone]
    share = _SHARE_BEFORE_TIMING if alone else 1
    run_all(shared, max(1, 3 * cores // 4), began + share * seconds, _ENVIRONMENT | _SIDE_BY_SIDE)
    run_all(alone, 1, began + seconds, _ENVIRONMENT)


def main(argv: list[str] | None = None) -> int:
    began, arguments = time.monotonic(), _parser().parse_args(argv)
    scale, machine = REHEARSAL, {"gpu": "no GPU: this was a rehearsal"}
    if not arguments.rehearse:
        try:
            scale, machine = FULL, get_backend("cuda").describe() | {"torch": version("torch")}
        except (DeviceError, ImportError) as error:
            print(f"gpu-check needs a GPU, CuPy and PyTorch, but {error}", file=sys.stderr)
            print("To go through it on the host, add --rehearse", file=sys.stderr)
            return 1
    workloads, peers = arguments.workloads or scale.workloads, arguments.peers or scale.peers
    scale = replace(scale, workloads=workloads, peers=peers)
    arguments.results.mkdir(parents=True, exist_ok=True)
    log = arguments.results / ("gpu-rehearsal.log" if scale.is_rehearsal else "gpu.log")
    with tempfile.TemporaryDirectory() as folder:
        setup = Setup(scale, Path(folder), get_num_threads(), arguments.precisions, arguments.data)
        stages = {name: STAGES[name](setup) for name in arguments.stages or STAGES}
        try:
            _run(list(stages.values()), setup.cores, began, 60 * arguments.minutes)
        except KeyboardInterrupt:
            print("interrupted: what had not ended counts as out of time")
        commands = [c for stage in stages.values() for c in (*stage.shared, *stage.alone, *stage.preparing)]
        log.write_text("".join(command.log() for command in commands), "utf-8")
        for command in [command for command in commands if command.status][:_MOST_LOGS_SHOWN]:
            print(f"\n{command.log(is_short=True)}", end="")
        verdicts = {name: stage.judge() for name, stage in stages.items()}
        path = (setup.folder if scale.is_rehearsal else arguments.results) / "gpu.json"
        record.write(path, machine, arguments.commit or record.checked_out_commit(), verdicts)
    title = f"{time.monotonic() - began:.0f} s on {machine['gpu']}"
    print(f"\nAll output is in {log}" + ("" if scale.is_rehearsal else f", and the results are in {path}"))
    for table in record.tables(title, verdicts, has_timings=not scale.is_rehearsal):
        print(f"\n{table.markdown()}", end="")
    return int(any(verdict.result == FAILED for verdict in verdicts.values()))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
