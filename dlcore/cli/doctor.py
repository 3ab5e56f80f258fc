"""Show which devices work, test their kernels, and say how to get the others."""

import argparse
import copy
import platform
from typing import Any

import numpy as np

import dlcore as dl
from dlcore import nn
from dlcore.backends import get_backend
from dlcore.cli.outcome import CommandResult
from dlcore.errors import DeviceError

_TOLERANCE = 1e-4


def _small_network() -> nn.Module:
    dl.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1, device="numpy"), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 16, 3, padding=1, bias=False, device="numpy"), nn.BatchNorm2d(16, device="numpy")),
        *(nn.Tanh(), nn.AvgPool2d(2), nn.Flatten(), nn.Dropout(0.25), nn.Linear(64, 5, device="numpy")),
    )


def _step_and_predict(model: nn.Module) -> list[np.ndarray]:
    """Returns the loss of one step, its update to each parameter, and then the predictions."""
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((8, 3, 8, 8), np.float32), rng.integers(5, size=8)
    before = [parameter.numpy() for parameter in model.parameters()]
    loss = dl.Trainer(model, nn.CrossEntropyLoss(), dl.optim.SGD(model.parameters(), lr=1.0)).step(x, y)
    changes = [parameter.numpy() - old for parameter, old in zip(model.parameters(), before, strict=True)]
    return [loss.numpy(), *changes, model.predict(x)]


def _self_test(device: str) -> dict[str, Any]:
    """Compares a training step and a prediction with the same in float64 on the reference backend."""
    model = _small_network()
    expected = _step_and_predict(copy.deepcopy(model).double())
    try:
        got = _step_and_predict(model.to(device))
    except Exception as error:  # Whatever a broken driver or compiler raises is the finding.
        return {"passed": False, "detail": f"{type(error).__name__}: {error}"}
    worst = np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(got, expected, strict=True)])
    return {
        "passed": bool(worst <= _TOLERANCE),
        "detail": f"relative error {worst:.0e}, limit {_TOLERANCE:.0e}",
    }


def _examine(device: str) -> dict[str, Any]:
    try:
        backend = get_backend(device)
    except DeviceError as error:
        return {"available": False, "problem": str(error)}
    return {"available": True, "versions": backend.describe(), "self_test": _self_test(device)}


def _lines(device: str, found: dict[str, Any]) -> list[str]:
    if not found["available"]:
        return [f"{device}: not available", f"  {found['problem']}"]
    test = found["self_test"]
    verdict = f"{device}: self-test {'passed' if test['passed'] else 'FAILED'} ({test['detail']})"
    return [verdict, *(f"  {name}: {value}" for name, value in found["versions"].items())]


def run(arguments: argparse.Namespace) -> CommandResult:
    versions = {
        "dlcore": dl.__version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
    }
    devices = {device: _examine(device) for device in ("cuda", "cpu", "numpy")}
    default = get_backend().name
    is_healthy = all(found["self_test"]["passed"] for found in devices.values() if found["available"])
    lines = [", ".join(f"{name} {value}" for name, value in versions.items()), f"default device: {default}"]
    for device, found in devices.items():
        lines += ["", *_lines(device, found)]
    report = versions | {"default_device": default, "devices": devices, "ok": is_healthy}
    return CommandResult(report, "\n".join(lines), 0 if is_healthy else 1)
