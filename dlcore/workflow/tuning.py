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
from dlcore.workflow.recipes import usual_decay
from dlcore.workflow.run_folder import Settings
from dlcore.workflow.scores import errors_of, outputs_of

# With fewer rows a trial tells nothing, and with more the decay hardly matters.
_FEWEST_ROWS, _MOST_ROWS = 50, 50_000
_FACTOR, _MOST_MOVES, _TRIAL_SHARE = 3.0, 3, 0.25
_MOST_SHRINKAGE = 0.1  # of a weight in one step


def _is_clearly_lower(errors: np.ndarray, others: np.ndarray) -> bool:
    """By more than the standard error of the differences, so that chance does not steer a small table."""
    gains = others - errors
    return bool(gains.mean() > gains.std() / np.sqrt(len(gains)))


def tuned_decay(source: ModelSource, settings: Settings, data: Dataset) -> float:
    """Starts from the usual decay, and goes up, or else down, for as long as that helps."""
    limit = _MOST_SHRINKAGE / settings.lr
    best = start = min(usual_decay(len(data)), limit)
    if not _FEWEST_ROWS <= len(data) <= _MOST_ROWS or (data.groups is not None and np.ptp(data.groups) == 0):
        return best
    announce("trying a few weight decays within the training part")
    kept, held = data.split(_TRIAL_SHARE, settings.seed)

    def trial(decay: float) -> np.ndarray:
        manual_seed(settings.seed)
        model = build_model(source, settings, kept)
        with context.using(is_quiet=True):
            trainer = build_trainer(model, replace(settings, weight_decay=decay), kept)
            trainer.fit(kept, epochs=settings.epochs, batch_size=settings.batch_size)
        errors = errors_of(outputs_of(model, held), held)
        return errors * class_weights(kept)[held.targets] if settings.balance else errors

    least = trial(best)
    for factor in (_FACTOR, 1 / _FACTOR):
        for _ in range(_MOST_MOVES):
            if best * factor > limit or not _is_clearly_lower(errors := trial(best * factor), least):
                break
            best, least = best * factor, errors
        if best != start:
            break
    return best
