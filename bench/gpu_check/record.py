"""The results of the check as a JSON file, which is rewritten whenever there is more to say."""

import hashlib
import json
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from bench.contenders import GPU_PEERS
from bench.gpu_check.stages import Verdict
from bench.processes import ROOT
from dlcore.atomic import write_atomically
from dlcore.backends.cuda.lowering.timings import COMMITTED

TRACKED = ROOT / "bench" / "results" / "gpu.json"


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


def speedup(case: Mapping[str, Any], peer: str | None = None) -> float | None:
    """Returns the ratio over one mode of PyTorch, or else over the fastest."""
    times = [figures["seconds"] for name, figures in case.get("peers", {}).items() if peer in (None, name)]
    return min(times) / case["ours"]["seconds"] if times else None


def _had_strong_peers(case: Mapping[str, Any]) -> bool:
    """Without a compiled mode and a whole-step graph, the fastest peer that ran is not PyTorch's best."""
    return {"compile_mode", "as_graph"} <= {
        key for peer in case.get("peers", ()) for key in GPU_PEERS[peer].options
    }


def headlines(stages: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the figures at the top of the file. Those that were not measured are None or empty."""
    cases = stages.get("benchmark", {}).get("cases", {}).values()

    def speedups(precision: str, peer: str | None = None) -> dict[str, float]:
        chosen = [
            case for case in cases if case["precision"] == precision and (peer or _had_strong_peers(case))
        ]
        return {case["workload"]: ratio for case in chosen if (ratio := speedup(case, peer))}

    failed = stages.get("tests", {}).get("failed")
    return {
        "tests_failed": None if failed is None else failed + (stages.get("ranks", {}).get("failed") or 0),
        "speedup": speedups("bfloat16"),
        "speedup_over_eager": speedups("bfloat16", "torch-eager"),
        "speedup_default": speedups("default"),
        "speedup_float32": speedups("float32"),
    }


class Record:
    """Keeps what earlier runs found for the same sources and kind of machine, unless it is found again.

    They are looked for in `path`, and then in the tracked file.
    """

    def __init__(self, path: Path, machine: Mapping[str, str], commit: str | None) -> None:
        self.path = path
        self._identity = {"sources": sources_checksum(), "machine": dict(machine)}
        earlier = self._matching(path) or self._matching(TRACKED)
        self._head = {"gpu": machine["gpu"], "commit": commit or earlier.get("commit")}
        self.stages: dict[str, Any] = earlier.get("stages", {})

    def _matching(self, path: Path) -> dict[str, Any]:
        with suppress(OSError, ValueError):
            earlier = json.loads(path.read_text("utf-8"))
            if self._identity.items() <= earlier.items():
                return earlier
        return {}

    @property
    def cases(self) -> dict[str, Any]:
        return self.stages.get("benchmark", {}).get("cases", {})

    def timings_to_commit(self) -> dict[str, Any]:
        """Returns the committed table with what the `tune` stage measured, or nothing if it has not run."""
        measured = self.stages.get("tune", {}).get("table")
        if not measured:
            return {}
        table = json.loads(COMMITTED.read_text("utf-8"))
        for architecture, entry in measured.items():
            earlier = table.get(architecture, {}).get("timings", {})
            table[architecture] = entry | {"timings": earlier | entry["timings"]}
        return table

    def update(self, verdicts: Mapping[str, Verdict]) -> bool:
        """Writes the file if the verdicts change it, and returns whether they did."""
        stages = self.stages | {
            name: {"result": result, "summary": summary} | facts
            for name, (result, summary, facts) in verdicts.items()
        }
        if "benchmark" in verdicts:
            stages["benchmark"]["cases"] = self.cases | stages["benchmark"]["cases"]
        if stages == self.stages and (self.path.exists() or not verdicts):
            return False
        self.stages = stages
        whole = self._head | headlines(stages) | self._identity | {"stages": stages}
        write_atomically(self.path, json.dumps(whole, indent=1).encode() + b"\n")
        return True
