"""The benchmark's command line. Tables go to standard output, and progress to standard error."""

import argparse
import json
import signal
import sys
import time
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import dlcore as dl
from bench.contenders import PEERS
from bench.options import Options
from bench.processes import ROOT, Failure
from bench.sections import SECTIONS
from bench.workloads import NAMED
from dlcore.backends import get_backend
from dlcore.workflow.recipes import TrainingRecipe


def _section(name: str) -> str:
    if name not in SECTIONS:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(SECTIONS)}")
    return name


def _network(name: str) -> str:
    if name not in NAMED and not name.startswith("random-"):
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(NAMED)}, or random-SEED-NUMBER")
    return name


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        epilog="sections:\n" + "\n".join(f"  {name:9}{run.__doc__}" for name, run in SECTIONS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("sections", nargs="*", type=_section, help="default: all of them")
    add("--workloads", nargs="+", type=_network, help=f"{', '.join(NAMED)}, or one such as random-0-3")
    add("--peers", nargs="*", choices=PEERS, metavar="PEER", help=f"none, or some of {', '.join(PEERS)}")
    add("--devices", nargs="+", choices=("cuda", "cpu", "numpy"), help="default: all that work")
    add("--rounds", type=int, default=5, help="turns for each contender (default: 5)")
    add("--seconds", type=float, default=0.2, help="the least length of a turn (default: 0.2)")
    add("--seed", type=int, default=0, help="draws the random networks")
    add("--steps", type=int, help="the length of the fit and drift sections")
    add("--epochs", type=int, default=TrainingRecipe.epochs, help="the length of the train section")
    add("--data", type=Path, default="/usr/share/datasets/fashion-mnist", help="default: Debian's copy")
    add("--results", type=Path, default=ROOT / "bench" / "results", help="the folder for JSON files")
    return parser


def _machine(devices: list[str]) -> dict[str, str]:
    found = {"threads": str(dl.get_num_threads())}
    for device in devices:
        found |= get_backend(device).describe()
    return found | {package: version(package) for package in ("torch", "jax", "onnxruntime")}


def main(argv: list[str] | None = None) -> int:
    settings = vars(_parser().parse_args(argv))
    sections, results = settings.pop("sections") or list(SECTIONS), settings.pop("results")
    options = Options(**settings | {"devices": settings["devices"] or dl.available_devices()})
    machine = _machine(options.devices)
    print(", ".join(f"{name}: {value}" for name, value in machine.items()), end="\n\n")
    results.mkdir(parents=True, exist_ok=True)
    status = 0
    for name in sections:
        began, tables = time.perf_counter(), []
        try:
            for table in SECTIONS[name](options):
                print(table.markdown(), flush=True)
                tables.append(asdict(table))
        except Failure as failure:
            print(f"## The {name} section failed\n\n{failure}\n", flush=True)
            status = 1
            continue
        record = {"machine": machine, "options": asdict(options), "seconds": time.perf_counter() - began}
        (results / f"{name}.json").write_text(json.dumps(record | {"tables": tables}, indent=1, default=str))
    return status


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwinding ends the suspended processes.
    sys.exit(main())
