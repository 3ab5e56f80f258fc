"""Brings the checkpoints of earlier formats up to date as they are resumed."""

import ast
from typing import Any

import numpy as np

from dlcore.train.identity import FROZEN, Fingerprint, RunIdentity
from dlcore.train.loss_terms import DENOMINATOR, SAMPLES, TABLE_SIZE, WEIGHTED_SUM


def migrate_checkpoint(state: dict[str, Any], given: RunIdentity) -> None:
    """Changes a checkpoint's `state` in place, for a trainer with the identity `given`."""
    if "trainer_index" in state["random"]:  # Format 1 has none.
        return
    state["random"] |= {"trainer_index": 0, "host": {}}
    state |= {"trainer": {}, "loss_settings": {}}
    _widen_loss_totals(state)
    _reorder_parameters(state, given)
    for facts in (state["began"]["fixed"], state["identity"]["fixed"]):
        _match_torchvision(facts, given.fixed)


def _match_torchvision(saved: Fingerprint, given: Fingerprint) -> None:
    """In format 1 a ResNet is a `Sequential` with a `flatten`, and a plain shortcut is an `RunIdentity`."""
    for name, layer in list(saved.items()):
        attribute = name.removesuffix("'").replace("'", ".").rpartition(".")[2]  # of "layer '1.flatten'"
        if (layer, given.get(name)) == ("Sequential", "ResNet"):
            saved[name] = "ResNet"
        elif name not in given and (attribute, layer) in (("flatten", "Flatten"), ("downsample", "Identity")):
            del saved[name]


def _reorder_parameters(state: dict[str, Any], given: RunIdentity) -> None:
    """Format 1 lists a layer where its attribute was first set, even if that was to None."""
    for place, group in enumerate(state["optimizer"]["param_groups"]):
        name = f"parameter group {place}"
        saved, wanted = (
            ast.literal_eval(x.get(name, "[]")) for x in (state["identity"]["fixed"], given.fixed)
        )
        if saved != wanted and sorted(map(str, saved)) == sorted(map(str, wanted)):
            numbers = list(zip(saved, group["params"], strict=True))
            group["params"] = [numbers.pop([key for key, _ in numbers].index(key))[1] for key in wanted]
            state["identity"]["fixed"][name] = given.fixed[name]
    for facts in (state["began"]["adjustable"], state["identity"]["adjustable"]):
        if set(ast.literal_eval(facts[FROZEN])) == set(ast.literal_eval(given.adjustable[FROZEN])):
            facts[FROZEN] = given.adjustable[FROZEN]


def _widen_loss_totals(state: dict[str, Any]) -> None:
    """Format 1 has one weighted sum and its weight, where `Totals` has a column for each loss term."""
    sums, lost, counts = state["totals"]
    samples = state["position"]["samples"]
    weighted, weight = sums.astype(np.float64) + lost
    table, slot = np.zeros(TABLE_SIZE), 0 if weight == samples else 1
    table[[DENOMINATOR, SAMPLES, SAMPLES + slot]] = samples
    table[[WEIGHTED_SUM + slot, DENOMINATOR + slot]] = weighted, weight
    state["totals"] = [table, np.zeros(TABLE_SIZE), counts]
