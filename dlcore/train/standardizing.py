"""Fits a model's empty `Standardize` layers to the data that reaches them."""

from collections import defaultdict
from contextlib import ExitStack, closing

import numpy as np

from dlcore.data.batches import Source
from dlcore.errors import UsageError
from dlcore.nn.module import Module
from dlcore.nn.normalization import Standardize
from dlcore.nn.runner import evaluating
from dlcore.ops.rules import expect
from dlcore.ops.tensor import Tensor

_BATCH_ELEMENTS = 2**18


class _Seen(Exception):
    """Ends a forward pass once it has reached an empty layer."""


class _Moments:
    """Each channel's mean and variance in float64, merged batch by batch (Chan, Golub and LeVeque)."""

    def __init__(self) -> None:
        self.count = 0
        self.mean: np.ndarray = np.zeros(())
        self.squares: np.ndarray = np.zeros(())

    def add(self, batch: np.ndarray) -> None:
        values = np.moveaxis(batch, 1, 0).astype(np.float64, order="C").reshape(batch.shape[1], -1)
        count, mean = values.shape[1], values.mean(1)
        values -= mean[:, None]
        shift, share = mean - self.mean, count / (self.count + count)
        self.squares = self.squares + np.einsum("ij,ij->i", values, values) + shift**2 * self.count * share
        self.count, self.mean = self.count + count, self.mean + shift * share

    def deviation(self) -> np.ndarray:
        """1 for a channel that never varies, so that other values there stay of ordinary size."""
        deviation = np.sqrt(self.squares / self.count)
        return np.where(deviation > np.maximum(1e-12 * abs(self.mean), 1e-30), deviation, 1.0)


def empty_layers(model: Module) -> list[Standardize]:
    return [module for module in model.modules() if isinstance(module, Standardize) and not module.is_fitted]


def fit_statistics(model: Module, source: Source) -> None:
    """One pass over the data for each empty layer, in the order in which `forward` reaches them."""
    while empty_layers(model) and (found := _observe(model, source)):
        for layer, moments in found.items():
            layer.set_statistics(moments.mean, moments.deviation())


def _observe(model: Module, source: Source) -> dict[Standardize, _Moments]:
    found: dict[Standardize, _Moments] = defaultdict(_Moments)

    def see(layer: Standardize, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        batch = (args[0] if args else kwargs["input"]).numpy()
        expect(batch.ndim >= 2, "an input of shape (N, C, ...)", f"shape {batch.shape}")
        if not np.isfinite(batch).all():
            row, channel = np.argwhere(~np.isfinite(batch))[0, :2]
            # A model may have folded other dimensions into the first.
            sample = source.original_indices(start + row * min(step, len(source) - start) // len(batch))
            raise UsageError(
                f"expected finite data, got NaN or infinity in channel {channel} of sample {sample}"
            )
        found[layer].add(batch)
        raise _Seen

    step = max(2, _BATCH_ELEMENTS // max(1, sum(part.size for part in source.inputs(slice(0, 1)))))
    with ExitStack() as hooks:
        for layer in empty_layers(model):
            hooks.enter_context(layer.register_forward_pre_hook(see, with_kwargs=True))
        starts = range(0, len(source), step)
        with evaluating(), closing(source.batches(slice(first, first + step) for first in starts)) as batches:
            for start, batch in zip(starts, batches, strict=True):  # noqa: B007 (`see` reads it)
                try:
                    model(*batch[: source.input_count])
                except _Seen:
                    continue
                break  # `forward` does not use the empty layers.
    return found
