"""Checks that devices compute the same thing for one model, operation by operation."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dlcore.backends import available_devices
from dlcore.backends.base import Backend
from dlcore.data.batches import Arrays
from dlcore.nn import CrossEntropyLoss, Module, MSELoss
from dlcore.ops.rules import expect
from dlcore.optim import AdamW
from dlcore.optim.optimizer import Optimizer
from dlcore.parity.capture import capture_step
from dlcore.parity.check import backends_to_try, try_on
from dlcore.parity.report import Finding, Report
from dlcore.train.steps import Loss

__all__ = ["Finding", "Report", "check_parity"]


def check_parity(
    model: Module,
    x: Any,
    y: Any,
    loss: Loss | None = None,
    optimizer: Optimizer | None = None,
    devices: Sequence[str | Backend] | None = None,
    precision: str = "float32",
) -> Report:
    """Compares a training step and a prediction on `devices`, by default all that are present.

    The loss defaults to cross-entropy for integer targets and to squared error for others, and the
    optimizer to AdamW. The model, the loss, the optimizer and the random state stay as they are.
    With the `precision` "bfloat16", every device and the reference round where mixed-precision training does.
    With "tf32", a GPU's products run on its tensor cores.
    """
    expect(isinstance(model, Module), "a dlcore.nn.Module as the model", type(model).__name__)
    backends = backends_to_try(available_devices() if devices is None else devices)
    if loss is None:
        has_labels = np.issubdtype(Arrays(x, y).first_target().dtype, np.integer)
        loss = CrossEntropyLoss() if has_labels else MSELoss()
    optimizer = AdamW(model.parameters()) if optimizer is None else optimizer
    return try_on(capture_step(model, x, y, loss, optimizer, warm_up=True, precision=precision), backends)
