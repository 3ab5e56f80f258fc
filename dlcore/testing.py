"""Helpers for testing your own models. The pytest fixture is in `dlcore.pytest_plugin`."""

from collections.abc import Sequence
from typing import Any

from dlcore.backends.base import Backend
from dlcore.nn import Module
from dlcore.optim.optimizer import Optimizer
from dlcore.parity import Report, check_parity
from dlcore.train.steps import Loss

__all__ = ["assert_parity", "check_parity"]


def assert_parity(
    model: Module,
    x: Any,
    y: Any,
    loss: Loss | None = None,
    optimizer: Optimizer | None = None,
    devices: Sequence[str | Backend] | None = None,
    precision: str = "float32",
) -> Report:
    """`check_parity`, which prints each layer's errors, and raises `AssertionError` if devices differ."""
    __tracebackhide__ = True  # pytest then points at the caller.
    report = check_parity(model, x, y, loss, optimizer, devices, precision)
    print(report)
    if not report.passed:
        raise AssertionError(report.verdict())
    return report
