"""Builds the model and the trainer that a run's settings describe."""

import inspect
from typing import Any

import numpy as np

from dlcore import augment, metrics, models, nn, optim
from dlcore.data.batches import open_source
from dlcore.data.dataset import Dataset
from dlcore.data.preparation import Preparation
from dlcore.errors import UsageError
from dlcore.nn.blocks import ResNet
from dlcore.ops.functions import tensor
from dlcore.ops.tensor import Tensor
from dlcore.train.standardizing import fit_statistics
from dlcore.train.trainer import Trainer
from dlcore.workflow.model_source import ModelSource
from dlcore.workflow.recipes import TrainingRecipe
from dlcore.workflow.run_folder import Settings

_SOFTPLUS_BETA = 4.0


class ScaledMSELoss(nn.MSELoss):
    """The mean squared error of standardised targets, so that one recipe suits any unit."""

    std: Tensor

    def __init__(self, std: Tensor) -> None:
        super().__init__()
        self.register_buffer("std", std)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return super().forward(input / self.std, target.reshape(input.shape) / self.std)


def model_arguments(preparation: Preparation, targets: int = 1) -> dict[str, Any]:
    """Returns the arguments for a model's function. In regression, `num_classes` counts the targets."""
    return {"num_classes": len(preparation.classes) or targets, "input_shape": tuple(preparation.input_shape)}


def last_layer(model: nn.Module) -> nn.Module:
    return last_layer(model[-1]) if type(model) is nn.Sequential and len(model) else model


def with_scaling(network: nn.Module, inputs: nn.Standardize, scale: list[nn.Module]) -> nn.Module:
    """Puts `inputs` before the network and `scale` after it, unless it has such layers of its own."""
    has_own = any(isinstance(module, nn.Standardize) for module in network.modules())
    before = [] if has_own else [inputs]
    after = [] if isinstance(last_layer(network), nn.Unstandardize) else scale
    return nn.Sequential(*before, network, *after) if before or after else network


def input_scale(data: Dataset) -> nn.Standardize:
    """Returns the input standardisation. One-hot inputs are only centred, or a rare one would dominate."""
    layer = nn.Standardize()
    if data.preparation.kind == "table":
        fit_statistics(layer, open_source(data))
        x = data.arrays()[0]
        layer.set_statistics(layer.mean.numpy(), np.where(((x == 0) | (x == 1)).all(0), 1, layer.std.numpy()))
    return layer


def output_layers(mean: np.ndarray, std: np.ndarray, is_non_negative: bool) -> list[nn.Module]:
    """Returns the layers that bring a regression's outputs to the targets' units.

    A softplus keeps answers from being negative. Unlike a ReLU, it passes a gradient to those near 0.
    """
    if not is_non_negative:
        return [nn.Unstandardize(mean, std)]
    shift = nn.Unstandardize(mean / std, np.ones_like(std))
    return [shift, nn.Softplus(_SOFTPLUS_BETA), nn.Unstandardize(np.zeros_like(mean), std)]


def target_scale(data: Dataset, version: int) -> list[nn.Module]:
    if data.preparation.task != "regress":
        return []
    targets = data.targets.reshape(len(data), -1)
    std = np.where(np.ptp(targets, 0) > 0, targets.std(0), 1.0)
    return output_layers(targets.mean(0), std, version > 1 and bool((targets >= 0).all()))


def class_weights(data: Dataset) -> np.ndarray:
    """Returns inverse-frequency class weights, with a mean of 1 over the samples."""
    counts = np.maximum(np.bincount(data.targets, minlength=len(data.classes)), 1)
    return (len(data) / len(counts) / counts).astype(np.float32)


def expect_pretrained(source: ModelSource) -> None:
    able = [name for name, f in models.BY_NAME.items() if "pretrained" in inspect.signature(f).parameters]
    if source.file is not None or source.name not in able:
        raise UsageError(f"there are pretrained weights for {' and '.join(able)}, but not for {source.name}")


def build_model(
    source: ModelSource, settings: Settings, data: Dataset, is_resumed: bool = False
) -> nn.Module:
    """Builds the whole model, from raw inputs to logits or to the targets' units."""
    scale = target_scale(data, settings.version)
    arguments = model_arguments(data.preparation, data.targets[0].size)
    if not settings.pretrained:
        network = source.build(arguments, **(settings.options if source.file is None else {}))
    elif is_resumed:  # The checkpoint has the weights, which this machine may have no way to fetch.
        network = ResNet({"standardize": nn.Standardize(), **dict(source.build(arguments).named_children())})
    else:
        network = source.build(arguments, pretrained=settings.pretrained)
        network.preparation = None  # That of the weights' own data, which `data` now replaces.
    if settings.freeze:
        heads = [module for module in network.modules() if list(module.parameters(recurse=False))]
        network.freeze()
        for head in heads[-1:]:
            head.unfreeze()
    return with_scaling(network, input_scale(data), scale)


def build_loss(
    model: nn.Module, task: str | None, label_smoothing: float, weight: Tensor | None = None
) -> nn.Module:
    if task != "regress":
        return nn.CrossEntropyLoss(weight, label_smoothing=label_smoothing)
    last = last_layer(model)
    return ScaledMSELoss(last.std) if isinstance(last, nn.Unstandardize) else nn.MSELoss()


def build_trainer(
    model: nn.Module, recipe: TrainingRecipe, data: Dataset, precision: str = "float32"
) -> Trainer:
    assert recipe.weight_decay is not None  # It has been tuned by now.
    task, weight = data.preparation.task, tensor(class_weights(data)) if recipe.balance else None
    return Trainer(
        model,
        build_loss(model, task, recipe.label_smoothing, weight),
        optim.AdamW(model.parameters(), lr=recipe.lr, weight_decay=recipe.weight_decay),
        schedule=optim.OneCycle(),
        augment=augment.parse(recipe.augment),
        metrics=[metrics.RMSE()] if task == "regress" else None,
        precision=precision,
    )
