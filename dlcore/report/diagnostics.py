"""The report's sections on the model itself: feature importance, first-layer filters and gradient flow."""

from math import prod

import numpy as np

from dlcore import nn
from dlcore.data.batches import open_source
from dlcore.data.dataset import Dataset
from dlcore.data.notes import some
from dlcore.report import charts
from dlcore.report.markup import Html, picture, section, table, tag
from dlcore.train.gradient_flow import gradient_flow
from dlcore.workflow.building import build_loss
from dlcore.workflow.importance import MAX_COLUMNS, permutation_importance
from dlcore.workflow.scores import batch_size_for

_MAX_FILTERS, _MAX_INPUTS, _MAX_SAMPLES = 64, 20, 64
_MIN_SHARE = 0.005  # of the greatest importance, below which a bar could not be seen


def _as_picture(weights: np.ndarray) -> np.ndarray:
    """Scales one filter to uint8, with zero as mid-grey."""
    weights = weights if len(weights) in (1, 3) else weights.mean(0, keepdims=True)
    return np.round(127.5 + 127.5 * weights / (np.abs(weights).max() or 1)).astype(np.uint8)


def _filters(name: str, weights: np.ndarray) -> Html:
    shown = [picture(_as_picture(each), f"filter {n}") for n, each in enumerate(weights[:_MAX_FILTERS])]
    caption = f"{len(shown)} of the {len(weights):,} in layer {name}. Grey is zero, and light is positive."
    return section("First-layer filters", caption, tag("div", *shown, kind="filters"))


def importance(model: nn.Module, data: Dataset) -> Html | None:
    """Returns the section on permutation importance, for a table or for flat arrays."""
    shape = data.preparation.input_shape
    if len(shape) != 1 or (len(data.preparation.columns) or shape[0]) > MAX_COLUMNS:
        return None
    found = permutation_importance(model, data)
    clear = [each for each in found if each.rise > max(2 * each.standard_error, _MIN_SHARE * found[0].rise)]
    loss = "cross-entropy" if data.classes else "squared error"
    caption = (
        f"How much the {loss} on the scored rows rises when one column is shuffled. It shows what the model "
        "uses, and is no proof of a cause."
    )
    if rest := [each.column for each in found if each not in clear]:
        caption += f" These make no clear difference: {some(rest, _MAX_INPUTS)}."
    names, rises = (
        [each.column for each in clear[:_MAX_INPUTS]],
        [each.rise for each in clear[:_MAX_INPUTS]],
    )
    return section(
        "Columns that matter", caption, *([charts.bars(f"Rise in {loss}", names, rises)] if clear else [])
    )


def first_layer(model: nn.Module) -> Html | None:
    """Returns the section that shows the first layer's filters as pictures."""
    layers = ((n, m) for n, m in model.named_modules() if isinstance(m, nn.Conv2d | nn.Linear))
    name, layer = next(layers, ("", None))
    if layer is None:
        return None
    weights, preparation = layer.weight.numpy(), model.preparation
    shape = () if preparation is None else tuple(preparation.input_shape)
    if weights.ndim == 4:
        return _filters(name, weights)
    if len(shape) == 3 and prod(shape) == weights.shape[1]:
        return _filters(name, weights.reshape(-1, *shape))
    return None


def gradients(model: nn.Module, data: Dataset, label_smoothing: float) -> Html:
    count = min(len(data), _MAX_SAMPLES, max(batch_size_for(data), 2))
    x, y = open_source(data).batch(np.linspace(0, len(data) - 1, count).astype(np.int64))
    loss = build_loss(model, data.preparation.task, label_smoothing)
    layers = gradient_flow(model, loss, x, y).layers
    active = [layer for layer in layers if layer.gradient_norm is not None]
    lines = {
        "gradient of the weights": [layer.gradient_norm for layer in active],
        "error at the output": [layer.error_norm for layer in active],
    }
    flagged = [(layer.name, layer.kind, ", ".join(layer.flags)) for layer in layers if layer.flags]
    caption = f"One backward pass of the saved model on {count} samples."
    if frozen := len(layers) - len(active):
        caption += f" {frozen} layers are frozen or unused."
    if not flagged:
        caption += " No layer's gradient vanishes or explodes, and none is dead."
    views = [charts.flow([f"{layer.name} {layer.kind}" for layer in active], lines)] if active else []
    return section(
        "Gradient flow", caption, *views, *([table(("Layer", "Kind", "Finding"), flagged)] if flagged else [])
    )
