"""Brings the checkpoints of earlier releases up to date as they are resumed."""

from typing import Any

import numpy as np

from dlcore.train.loss_terms import SLOTS


def migrate(state: dict[str, Any]) -> None:
    """Changes a checkpoint's `state` in place. One that is up to date stays as it is."""
    _widen_loss_totals(state)


def _widen_loss_totals(state: dict[str, Any]) -> None:
    """Version 0.1 kept one weighted sum and its weight, where `Totals` has a column for each loss term."""
    sums, lost, counts = state["totals"]
    if sums.size != 2:
        return
    samples = state["position"]["samples"]
    table = np.zeros((3, SLOTS))
    table[2, 0] = samples
    weighted, weight = sums.astype(np.float64) + lost
    table[:, 0 if weight == samples else 1] = weighted, weight, samples
    state["totals"] = [table.ravel(), np.zeros(table.size), counts]
