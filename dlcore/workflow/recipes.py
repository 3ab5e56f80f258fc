"""Chooses default hyperparameters from the model, the kind of data and its size."""

from dataclasses import dataclass, field, replace
from math import ceil, log2, sqrt
from typing import Any

from dlcore.data.dataset import Dataset


@dataclass(frozen=True, kw_only=True)
class TrainingRecipe:
    """Hyperparameters for AdamW under a one-cycle schedule. The defaults suit small images."""

    epochs: int = 5
    batch_size: int = 128
    lr: float = 3e-3
    weight_decay: float | None = 0.01  # None is for `tuning` to find.
    label_smoothing: float = 0.1
    augment: str = "none"
    balance: bool = False  # whether each class weighs the same in the loss
    options: dict[str, Any] = field(default_factory=dict)  # for a built-in model's function


IMAGES, PHOTOS, TABLE, REGRESSION = "images", "photos", "table", "regression table"
FINE_TUNING, FROZEN = "fine-tuning", "frozen"

_TABLE = TrainingRecipe(epochs=30, batch_size=256, label_smoothing=0.0)
_TABLE_MLP = replace(_TABLE, weight_decay=None, options={"batch_norm": False, "dropout": 0.2})
# A model's own row comes before the row for any model, None.
RECIPES: dict[tuple[str | None, str], TrainingRecipe] = {
    (None, IMAGES): TrainingRecipe(),
    # Half as wide, so that a CPU finishes in minutes. No flips, which would spoil digits.
    ("resnet9", IMAGES): TrainingRecipe(
        epochs=28, lr=5e-3, weight_decay=0.1, augment="translate=2,cutout", options={"width": 32}
    ),
    (None, PHOTOS): TrainingRecipe(epochs=15, batch_size=64, lr=2e-3, weight_decay=0.05),
    (None, TABLE): _TABLE,
    (None, REGRESSION): _TABLE,
    ("mlp", TABLE): _TABLE_MLP,
    ("mlp", REGRESSION): replace(_TABLE_MLP, options={"batch_norm": False, "dropout": 0.0}),
    (None, FINE_TUNING): TrainingRecipe(batch_size=32, lr=1e-3, label_smoothing=0.0),
    (None, FROZEN): TrainingRecipe(batch_size=64, lr=1e-2, label_smoothing=0.0),
}
# The fewest and the most steps that a run should have. Small data gets more epochs, and large data fewer.
_STEPS = {
    FINE_TUNING: (60, None),
    FROZEN: (300, None),
    IMAGES: (200, None),
    PHOTOS: (400, None),
    TABLE: (600, 12_000),
    REGRESSION: (600, 12_000),
}
_LARGEST_SMALL_SIDE = 32
_MIN_EPOCHS, _MAX_EPOCHS = 5, 80
_MIN_BATCHES, _MIN_BATCH_SIZE = 12, 16


def kind_of(data: Dataset, is_pretrained: bool = False, is_frozen: bool = False) -> str:
    if is_frozen or is_pretrained:
        return FROZEN if is_frozen else FINE_TUNING
    preparation = data.preparation
    if len(preparation.input_shape) == 3:
        return PHOTOS if max(preparation.input_shape[1:]) > _LARGEST_SMALL_SIDE else IMAGES
    return REGRESSION if preparation.task == "regress" else TABLE


def default_model(kind: str) -> str:
    return {IMAGES: "cnn", PHOTOS: "cnn", TABLE: "mlp", REGRESSION: "mlp"}.get(kind, "resnet18")


def held_out_fraction(samples: int) -> float:
    """Returns the fraction to validate on. A tenth of a few hundred samples would say too little."""
    return 0.2 if samples < 2000 else 0.1


def choose(model: str, kind: str, samples: int) -> TrainingRecipe:
    """Returns the recipe for a model and a kind of data, with a batch size and epochs to suit `samples`."""
    recipe = RECIPES.get((model, kind)) or RECIPES[None, kind]
    fitting = 2 ** int(log2(max(samples / _MIN_BATCHES, _MIN_BATCH_SIZE)))
    batch_size = min(recipe.batch_size, fitting)
    batches, (fewest, most) = ceil(samples / batch_size), _STEPS.get(kind, (0, None))
    epochs = max(recipe.epochs, min(ceil(fewest / batches), _MAX_EPOCHS))
    if most is not None:
        epochs = min(epochs, max(most // batches, _MIN_EPOCHS))
    return replace(recipe, epochs=epochs, batch_size=batch_size)


def initial_decay(samples: int) -> float:
    """Returns the weight decay at which a table's search starts. Fewer rows get more."""
    return min(3.0, 60 / sqrt(samples))
