"""Stores the timings of `dlcore tune` in the user's cache folder, by GPU, architecture and versions."""

import hashlib
import json
import math
import re
import warnings
from pathlib import Path

from dlcore.atomic import write_atomically
from dlcore.backends.cache import cache_root
from dlcore.backends.cuda.lowering.timings import Timings

_FORMAT = 1


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]


def fingerprint(timings: Timings) -> str:
    """Returns a text that changes whenever the fastest algorithm for some pass does."""
    return _digest({key: min(times, key=times.__getitem__) for key, times in timings.items()})


def _is_table(timings: object) -> bool:
    return isinstance(timings, dict) and all(
        isinstance(times, dict)
        and times
        and all(isinstance(time, int | float) and 0 <= time < math.inf for time in times.values())
        for times in timings.values()
    )


class TuningFile:
    """The timings of one `machine`: a GPU, with the versions of its driver, its libraries and dlcore."""

    def __init__(self, machine: dict[str, str]) -> None:
        self._machine = machine
        self._gpu = re.sub(r"[^a-z0-9]+", "-", machine.get("gpu", "gpu").lower())
        self.path = cache_root() / "cuda-tuning" / f"{self._gpu}.{_digest(machine)}.json"

    def _of_any_version(self) -> list[Path]:
        return sorted(self.path.parent.glob(f"{self._gpu}.*.json"))

    def _timings(self) -> Timings:
        """Raises `ValueError` with what is wrong, or `OSError`."""
        try:
            content = json.loads(self.path.read_bytes())
        except (ValueError, RecursionError):
            raise ValueError("is damaged") from None
        if not isinstance(content, dict) or not _is_table(content.get("timings")):
            raise ValueError("is damaged")
        if (content.get("format"), content.get("machine")) != (_FORMAT, self._machine):
            raise ValueError("was measured on another GPU, or with other versions")
        return content["timings"]

    def read(self) -> Timings:
        """Returns the timings. If they cannot be used, it returns none and warns."""
        try:
            return self._timings()
        except (FileNotFoundError, NotADirectoryError):
            if not (others := self._of_any_version()):
                return {}
            problem = f"{others[0]} was measured with other versions of CUDA, its libraries or dlcore"
        except OSError as error:
            problem = f"{self.path} cannot be read ({error.strerror})"
        except ValueError as error:
            problem = f"{self.path} {error}"
        advice = "Run `dlcore tune` again, or `dlcore tune --forget`"
        warnings.warn(f"{problem}, so its tuned choices are ignored. {advice}", stacklevel=2)
        return {}

    def add(self, timings: Timings) -> None:
        """Adds to the file in one step, and replaces one that cannot be used."""
        try:
            earlier = self._timings()
        except (OSError, ValueError):
            earlier = {}
        content = {"format": _FORMAT, "machine": self._machine, "timings": {**earlier, **timings}}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self.path, json.dumps(content, indent=1).encode() + b"\n")

    def forget(self) -> list[Path]:
        """Deletes this GPU's timings, of any versions, and returns the files."""
        paths = self._of_any_version()
        for path in paths:
            path.unlink(missing_ok=True)
        return paths
