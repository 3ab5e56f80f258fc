"""Runs every trial of a captured step, and turns the outcomes into findings."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain

import numpy as np

from dlcore.backends import get_backend
from dlcore.backends.base import Backend
from dlcore.errors import UsageError
from dlcore.parity import trials
from dlcore.parity.capture import Capture, CapturedRun
from dlcore.parity.compare import norm
from dlcore.parity.report import Finding, Report
from dlcore.parity.trials import Outcome

REFERENCE = "numpy"


def backends_to_try(devices: Sequence[str | Backend]) -> list[Backend]:
    """The devices apart from the reference, which takes part in every check."""
    if isinstance(devices, str):
        raise UsageError(f'expected a list of devices, such as ["cpu", "numpy"], got {devices!r}')
    backends = [get_backend(device) for device in devices]
    if len(set(backends)) < max(len(backends), 2):
        names = " and ".join(backend.name for backend in backends) or "none"
        raise UsageError(
            f"expected at least two different devices, got {names}: a device always agrees with itself"
        )
    return [backend for backend in backends if backend.name != REFERENCE]


def _outcomes(run: CapturedRun, backends: Sequence[Backend]) -> Iterator[Outcome]:
    in_one_piece = (trials.fused(run, backend) for backend in backends)
    return chain(trials.each_op_alone(run, backends), trials.crafted_ties(run, backends), *in_one_piece)


def _finding(outcome: Outcome, step: Capture) -> Finding:
    *before, op = outcome.ops
    layer, phase = step.places[op]
    places = (step.places[earlier] for earlier in before if earlier in step.places)
    others = dict.fromkeys(f"'{p.layer}'" for p in places if p.phase == phase and p.layer != layer)
    operation = f"{type(op.primitive).__name__} giving {op.outputs[0]}"
    if others:
        operation += f" (fused with {', '.join(others)})"
    residual, tolerance, kinks, kink_error = outcome.difference
    kind = step.kinds.get(layer, "")
    place = outcome.backend.name, layer, kind, phase, operation, outcome.trial
    return Finding(*place, norm(residual), tolerance, kinks, kink_error)


def try_on(
    step: Capture, backends: Sequence[Backend], note: Callable[[Finding, np.ndarray], None] | None = None
) -> Report:
    """Compares each backend with the reference. `note` is shown each finding with its residual."""
    order = {op: position for position, op in enumerate(step.places)}
    found: list[tuple[tuple[bool, int], Finding]] = []
    with np.errstate(all="ignore"):
        for outcome in chain.from_iterable(_outcomes(run, backends) for run in step.runs):
            finding = _finding(outcome, step)
            # The whole program's results are far from their cause, so any other failure says more.
            found.append(((outcome.trial == trials.WHOLE, order[outcome.ops[-1]]), finding))
            if note is not None:
                note(finding, outcome.difference.residual)
    findings = [finding for _, finding in sorted(found, key=lambda pair: pair[0])]
    report = Report([*(backend.name for backend in backends), REFERENCE], findings)
    if report.passed and step.divergence is not None:  # Agreeing on NaN shows nothing.
        raise step.divergence
    return report
