"""Finds a bad label anywhere in an array before the first step, where the device would find it too late."""

import numpy as np

from dlcore.data.batches import Source
from dlcore.errors import UsageError
from dlcore.nn.loss import CrossEntropyLoss, NLLLoss
from dlcore.ops.rules.losses import bad_label_message
from dlcore.ops.tensor import Tensor


def labels_at_hand(loss_function: object, sources: list[Source]) -> list[np.ndarray]:
    """The class labels of the sources that keep them in an array."""
    if type(loss_function) not in (CrossEntropyLoss, NLLLoss):  # A subclass may read labels in its own way.
        return []
    targets = (source.first_target_at_hand() for source in sources)
    return [labels for labels in targets if labels is not None and labels.dtype.kind in "iu"]


def check_labels(loss_function: CrossEntropyLoss | NLLLoss, labels: np.ndarray, logits: Tensor) -> None:
    """Raises what the loss would raise on one batch with all these labels."""
    classes = logits.shape[min(logits.ndim - 1, 1)]
    bad = labels[((labels < 0) | (labels >= classes)) & (labels != loss_function.ignore_index)]
    if bad.size:
        error = UsageError(bad_label_message(classes).format(bad.max()))
        error.layer_path, error.layer = loss_function._dlcore_locate([loss_function])[0]
        raise error
