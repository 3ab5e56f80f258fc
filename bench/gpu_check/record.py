"""The results of the check, as a file and as tables."""

import hashlib
import json
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from bench.gpu_check.stages import Verdict
from bench.processes import ROOT
from bench.report import Figure, Row, Table, verdict

_SMALL_WORKLOADS = ("mlp", "lenet", "cnn")
_OVER_FASTEST, _OVER_EAGER, _OVER_FASTEST_IF_LARGE = 2, 5, 1.2


def checked_out_commit() -> str | None:
    """None in a copy of the tree that came without its history."""
    with suppress(OSError, subprocess.CalledProcessError):
        command = "git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"
        return subprocess.check_output(command, cwd=ROOT, stderr=subprocess.DEVNULL, text=True).strip()
    return None


def sources_checksum() -> str:
    digest = hashlib.sha256()
    for path in sorted([*ROOT.glob("dlcore/**/*.py"), *ROOT.glob("dlcore/**/*.cu*")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _speedup(case: Mapping[str, Any], peer: str | None = None) -> float | None:
    """Over one mode of PyTorch, or else the fastest."""
    times = [figures["seconds"] for name, figures in case.get("peers", {}).items() if peer in (None, name)]
    return min(times) / case["ours"]["seconds"] if times else None


def _speedups(cases: Mapping[str, Any], precision: str, peer: str | None = None) -> dict[str, float]:
    found = {c["workload"]: _speedup(c, peer) for c in cases.values() if c["precision"] == precision}
    return {workload: ratio for workload, ratio in found.items() if ratio is not None}


def write(
    path: Path, machine: Mapping[str, str], commit: str | None, verdicts: Mapping[str, Verdict]
) -> None:
    """What earlier runs found for the same sources on the same machine is kept, unless it ran again."""
    record: dict[str, Any] = {"gpu": machine["gpu"], "commit": commit}
    identity, stages = {"sources": sources_checksum(), "machine": dict(machine)}, {}
    with suppress(OSError, ValueError):
        earlier = json.loads(path.read_text("utf-8"))
        if identity.items() <= earlier.items():
            stages = earlier["stages"]
    cases = stages.get("benchmark", {}).get("cases", {})
    for name, (result, summary, facts) in verdicts.items():
        stages[name] = {"result": result, "summary": summary} | facts
    if "benchmark" in stages:
        cases = stages["benchmark"]["cases"] = cases | stages["benchmark"]["cases"]
    failed = stages.get("tests", {}).get("failed")
    record |= {
        "tests_failed": None if failed is None else failed + (stages.get("ranks", {}).get("failed") or 0),
        "speedup": _speedups(cases, "float32"),
        "speedup_over_eager": _speedups(cases, "float32", "torch-eager"),
        "speedup_bfloat16": _speedups(cases, "bfloat16"),
    }
    path.write_text(json.dumps(record | identity | {"stages": stages}, indent=1) + "\n", "utf-8")


def _case_row(case: Mapping[str, Any]) -> Row:
    row: Row = {"Workload": case["workload"], "Precision": case["precision"]}
    if "ours" in case:
        row["Epoch, ms"] = Figure(1e3 * case["ours"]["seconds"], "{:.1f}")
    if (speedup := _speedup(case)) is None:
        return row
    row["Fastest peer"] = min(case["peers"], key=lambda name: case["peers"][name]["seconds"])
    row["Over it"] = Figure(speedup, "{:.2f}x")
    if over_eager := _speedup(case, "torch-eager"):
        row["Over eager"] = Figure(over_eager, "{:.2f}x")
    if case["workload"] not in _SMALL_WORKLOADS:
        return row | verdict(f"{_OVER_FASTEST_IF_LARGE}x", speedup >= _OVER_FASTEST_IF_LARGE)
    is_met = speedup >= _OVER_FASTEST and (over_eager or 0) >= _OVER_EAGER
    return row | verdict(f"{_OVER_FASTEST}x, {_OVER_EAGER}x eager", is_met)


def tables(title: str, verdicts: Mapping[str, Verdict], has_timings: bool) -> Iterator[Table]:
    if has_timings and "benchmark" in verdicts:
        yield Table("Epochs", [_case_row(case) for case in verdicts["benchmark"].facts["cases"].values()])
    rows: list[Row] = [
        {"Stage": name, "Result": v.result, "Found": v.summary} for name, v in verdicts.items()
    ]
    yield Table(title, rows)
