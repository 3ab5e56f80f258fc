"""What a parity check found, as a table and as JSON."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from dlcore.parity.capture import PHASES
from dlcore.parity.trials import ALONE, FUSED, RECORDED, TIES, WHOLE

_HOW = {
    ALONE: "run alone",
    TIES: "on inputs crafted to hold ties and NaN",
    FUSED: "inside the fused program",
    WHOLE: "when the whole program runs unwatched",
    RECORDED: "against the record",
}


class Finding(NamedTuple):
    """The error of one result of one operation."""

    device: str
    layer: str
    kind: str  # the layer's class
    phase: str
    operation: str
    trial: str
    error: float
    tolerance: float
    kinks: int = 0  # elements that moved because a comparison within rounding of a tie went the other way
    kink_error: float = 0.0  # their part of `error`, which adds to the rest in squares

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance  # False for NaN.

    @property
    def share(self) -> float:
        """The error over its tolerance. NaN counts as infinite."""
        if self.tolerance and not math.isnan(self.error):
            return self.error / self.tolerance
        return 0.0 if self.passed else math.inf

    @property
    def rounding_share(self) -> float:
        """`share` without the elements that a flipped kink moved: how near rounding comes to a failure."""
        if not self.kink_error:
            return self.share
        return math.sqrt(max(self.share**2 - (self.kink_error / self.tolerance) ** 2, 0.0))

    def as_json(self) -> dict[str, Any]:
        """JSON has no NaN or infinity, so such an error is null."""
        return self._asdict() | {"error": self.error if math.isfinite(self.error) else None}

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Finding":
        error = math.nan if fields["error"] is None else float(fields["error"])
        return Finding(**fields)._replace(error=error, tolerance=float(fields["tolerance"]))

    def cell(self) -> str:
        if not self.tolerance:
            return "exact" if self.passed else "DIFFERS"
        return f"{self.error:.1e} {'<' if self.passed else 'FAILS'} {self.tolerance:.0e}"

    def __str__(self) -> str:
        if not self.tolerance:
            amount = "elements differ that must be identical"
        elif math.isfinite(self.error):
            amount = f"the error is {self.error:.2e}, and the tolerance {self.tolerance:.0e}"
        else:
            amount = "NaN or infinity on one side only"
        layer = f"layer '{self.layer}'" + f", {self.kind}" * bool(self.kind)
        return f"{layer}, {self.phase}, on {self.device}: {self.operation}, {_HOW[self.trial]}: {amount}"


def _worst(findings: Iterable[Finding]) -> Finding:
    return max(findings, key=lambda finding: (finding.share, finding.tolerance))


@dataclass
class Report:
    """`findings` are in the order in which their operations ran. Printing a report gives its table."""

    devices: list[str]
    findings: list[Finding]

    @property
    def first_failure(self) -> Finding | None:
        return next((finding for finding in self.findings if not finding.passed), None)

    @property
    def passed(self) -> bool:
        return self.first_failure is None

    @property
    def worst(self) -> Finding:
        return _worst(self.findings)

    @property
    def worst_rounding(self) -> Finding:
        """The finding whose error, apart from flipped kinks, comes nearest to its tolerance."""
        return max(self.findings, key=lambda finding: (finding.rounding_share, finding.tolerance))

    @property
    def kinks(self) -> int:
        """The number of elements, over all comparisons, that a flipped kink moved."""
        return sum(finding.kinks for finding in self.findings)

    def layers(self) -> dict[tuple[str, str], dict[str, Finding]]:
        """For each layer's path and class, its worst finding in each phase."""
        rows: dict[tuple[str, str], dict[str, Finding]] = {}
        for finding in self.findings:
            row = rows.setdefault((finding.layer, finding.kind), {})
            row[finding.phase] = _worst([row.get(finding.phase, finding), finding])
        return rows

    def as_json(self) -> dict[str, Any]:
        failure = self.first_failure
        return {
            "passed": self.passed,
            "devices": self.devices,
            "comparisons": len(self.findings),
            "worst": self.worst.as_json(),
            "rounding_share": self.worst_rounding.rounding_share if self.passed else None,
            "kinks": self.kinks,
            "first_failure": failure and failure.as_json(),
            "layers": [
                {"layer": layer, "kind": kind} | {phase: found.as_json() for phase, found in row.items()}
                for (layer, kind), row in self.layers().items()
            ],
        }

    def verdict(self) -> str:
        if failure := self.first_failure:
            return f"FAILED. The first operation that differs is in {failure}"
        kinks = f", apart from flipped kinks in {self.kinks:,} of the values" if self.kinks else ""
        return (
            f"{' and '.join(self.devices)} agree in {len(self.findings):,} comparisons. "
            f"The worst error is {self.worst_rounding.rounding_share:.0%} of its tolerance{kinks}"
        )

    def __str__(self) -> str:
        rows = [["layer", "", *PHASES]] + [
            [*layer, *(row[phase].cell() if phase in row else "" for phase in PHASES)]
            for layer, row in self.layers().items()
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, self.verdict()])
