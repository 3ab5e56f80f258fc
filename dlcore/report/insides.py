"""The sections on what the model has learned, and how its gradients flow."""

from math import prod

import numpy as np

from dlcore import nn
from dlcore.data.batches import open_source
from dlcore.data.dataset import Dataset
from dlcore.data.preparation import Preparation
from dlcore.report import charts
from dlcore.report.markup import Html, picture, section, table, tag
from dlcore.train.gradient_flow import gradient_flow
from dlcore.workflow.building import build_loss
from dlcore.workflow.scores import batch_size_for

_MOST_FILTERS, _MOST_INPUTS, _MOST_SAMPLES = 64, 20, 64


def _as_picture(weights: np.ndarray) -> np.ndarray:
    """Zero is mid-grey, and each filter has its own scale."""
    weights = weights if len(weights) in (1, 3) else weights.mean(0, keepdims=True)
    return np.round(127.5 + 127.5 * weights / (np.abs(weights).max() or 1)).astype(np.uint8)


def _filters(name: str, weights: np.ndarray) -> Html:
    shown = [picture(_as_picture(each), f"filter {n}") for n, each in enumerate(weights[:_MOST_FILTERS])]
    caption = f"{len(shown)} of the {len(weights):,} in layer {name}. Grey is zero, and light is positive."
    return section("First-layer filters", caption, tag("div", *shown, kind="filters"))


def _input_weights(name: str, weights: np.ndarray, names: list[str]) -> Html:
    sizes = np.linalg.norm(weights, axis=0)
    order = np.argsort(-sizes, kind="stable")[:_MOST_INPUTS]
    chart = charts.bars("Norm of the weights on each input", [names[place] for place in order], sizes[order])
    caption = (
        f"The inputs that layer {name} weighs most: a hint of what the model uses, and no proof of a cause."
    )
    return section("First-layer weights", caption, chart)


def _input_names(preparation: Preparation) -> list[str]:
    names = []
    for column in preparation.columns:
        names += [f"{column.name} = {value or '(empty)'}" for value in column.categories] or [column.name]
    return names or [f"input {place}" for place in range(preparation.input_shape[0])]


def first_layer(model: nn.Module) -> Html | None:
    """Filters as pictures; for a table, how much weight each column gets."""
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
    if preparation is None or shape != weights.shape[1:]:
        return None
    return _input_weights(name, weights, _input_names(preparation))


def gradients(model: nn.Module, data: Dataset, label_smoothing: float) -> Html:
    count = min(len(data), _MOST_SAMPLES, max(batch_size_for(data), 2))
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
