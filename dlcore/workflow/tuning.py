"""Finds the weight decay for a table, within its training part.

No one value serves: a noisy target needs ten times the decay that would blur a clean one. A fit takes a
fraction of a second, so a few are tried.
"""

from dataclasses import replace

import numpy as np

from dlcore.context import context
from dlcore.data.dataset import Dataset
from dlcore.ops.random import manual_seed
from dlcore.train.progress import announce
from dlcore.workflow.building import build_model, build_trainer, class_weights
from dlcore.workflow.model_source import ModelSource
from dlcore.workflow.recipes import initial_decay
from dlcore.workflow.run_folder import Settings
from dlcore.workflow.scores import outputs_of, sample_losses

# With fewer rows a trial tells nothing, and with more the decay hardly matters.
_MIN_ROWS, _MAX_ROWS = 50, 50_000
_FACTOR, _MAX_MOVES, _TRIAL_FRACTION = 3.0, 3, 0.25
_MAX_SHRINKAGE = 0.1  # of a weight in one step


def _is_clearly_lower(errors: np.ndarray, others: np.ndarray) -> bool:
    """Returns whether `errors` beat `others` by more than the paired differences' standard error."""
    gains = others - errors
    return bool(gains.mean() > gains.std() / np.sqrt(len(gains)))


def tuned_decay(source: ModelSource, settings: Settings, data: Dataset) -> float:
    """Searches for the weight decay: up from `initial_decay`, or else down, for as long as that helps."""
    limit = _MAX_SHRINKAGE / settings.lr
    best = start = min(initial_decay(len(data)), limit)
    if not _MIN_ROWS <= len(data) <= _MAX_ROWS or (data.groups is not None and np.ptp(data.groups) == 0):
        return best
    announce("trying a few weight decays within the training part")
    kept, held = data.split(_TRIAL_FRACTION, settings.seed)

    def trial(decay: float) -> np.ndarray:
        manual_seed(settings.seed)
        model = build_model(source, settings, kept)
        with context.using(is_quiet=True):
            trainer = build_trainer(model, replace(settings, weight_decay=decay), kept)
            trainer.fit(kept, epochs=settings.epochs, batch_size=settings.batch_size)
        errors = sample_losses(outputs_of(model, held), held)
        return errors * class_weights(kept)[held.targets] if settings.balance else errors

    least = trial(best)
    for factor in (_FACTOR, 1 / _FACTOR):
        for _ in range(_MAX_MOVES):
            if best * factor > limit or not _is_clearly_lower(errors := trial(best * factor), least):
                break
            best, least = best * factor, errors
        if best != start:
            break
    return best
