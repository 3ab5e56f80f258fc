"""What the user chose to run. A filter that is left out keeps each section's own choice."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.case import Case, Contender
from bench.contenders import PEERS
from bench.race import Result, race


@dataclass(frozen=True)
class Options:
    workloads: list[str] | None
    peers: list[str] | None
    devices: list[str]
    rounds: int
    seconds: float
    seed: int
    steps: int | None
    epochs: int
    data: Path

    @property
    def host_device(self) -> str:
        """The device for the sections that are about the CPU alone."""
        return "cpu" if "cpu" in self.devices else "numpy"

    def networks(self, usual: Iterable[str]) -> list[str]:
        return self.workloads or list(usual)

    def rivals(self, usual: Sequence[str], also_possible: Sequence[str] = ()) -> list[Contender]:
        wanted = usual if self.peers is None else self.peers
        return [PEERS[name] for name in wanted if name in (*usual, *also_possible)]

    def race(
        self, case: Case, contenders: Sequence[Contender], environment: Mapping[str, str] | None = None
    ) -> list[Result]:
        return race(case, contenders, self.rounds, self.seconds, environment)
