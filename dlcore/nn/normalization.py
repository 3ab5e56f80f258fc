"""Layers that normalise each channel: by the batch, or by fixed statistics."""

from typing import Any, ClassVar

import numpy as np

from dlcore.errors import UsageError
from dlcore.nn import functional as F
from dlcore.nn import init
from dlcore.nn.arguments import check, fraction, non_negative
from dlcore.nn.layer import Layer, count, flag, optional
from dlcore.nn.sample_norms import Affine
from dlcore.ops.conversion import as_array
from dlcore.ops.core import Device, apply
from dlcore.ops.functions import ones, tensor, zeros
from dlcore.ops.rules import expect, normalization
from dlcore.ops.tensor import Tensor


class BatchNorm(Affine):
    """Normalises by the batch's statistics in training, and by their running averages otherwise."""

    _validators: ClassVar = {
        "num_features": count,
        "eps": non_negative,
        "momentum": optional(fraction),
        "affine": flag,
        "track_running_stats": flag,
    }
    _tensor_names = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
    input_shapes: ClassVar[dict[int, str]]
    num_features: int
    momentum: float | None
    affine: bool
    track_running_stats: bool
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Device = None,
        dtype: Any = None,
    ) -> None:
        tracked = track_running_stats
        self._init_settings(
            num_features=num_features, eps=eps, momentum=momentum, affine=affine, track_running_stats=tracked
        )
        size, place = self.num_features, {"device": device, "dtype": dtype}
        super().__init__((size,), affine, True, device, dtype)
        self.register_buffer("running_mean", zeros(size, **place) if tracked else None)
        self.register_buffer("running_var", ones(size, **place) if tracked else None)
        self.register_buffer("num_batches_tracked", tensor(0, device=device) if tracked else None)

    def _check_tensors(self) -> None:
        self._check_affine((self.num_features,))
        is_tracked = self.running_mean is not None or self.running_var is not None
        for name in ("running_mean", "running_var"):
            self._expect_floats(name, (self.num_features,), required=is_tracked)
        if (batches := self.num_batches_tracked) is not None:
            got = f"{batches.dtype} of shape {batches.shape}"
            self._expect_setting(
                "num_batches_tracked", got, batches.dtype.kind == "i" and not batches.ndim, "an integer"
            )

    def reset_running_stats(self) -> None:
        for state, start in ((self.running_mean, 0), (self.running_var, 1), (self.num_batches_tracked, 0)):
            if state is not None:
                init.constant_(state, start)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        super().reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim not in self.input_shapes or input.shape[1] != self.num_features:
            shapes = " or ".join(self.input_shapes.values()).replace("C", str(self.num_features))
            raise UsageError(f"expected an input of shape {shapes}, got shape {input.shape}")
        by_batch = (self.training and not self._dlcore_frozen) or self.running_mean is None
        uses_state = self.track_running_stats or not by_batch
        running = (self.running_mean, self.running_var) if uses_state else (None, None)
        batches = self.num_batches_tracked if uses_state else None
        return F.batch_norm(
            input,
            *running,
            self.weight,
            self.bias,
            by_batch,
            self.momentum,
            self.eps,
            num_batches_tracked=batches,
        )


class BatchNorm1d(BatchNorm):
    """Batch normalisation of (N, C) or (N, C, L)."""

    input_shapes: ClassVar = {2: "(N, C)", 3: "(N, C, L)"}


class BatchNorm2d(BatchNorm):
    """Batch normalisation of (N, C, H, W)."""

    input_shapes: ClassVar = {4: "(N, C, H, W)"}


class BatchNorm3d(BatchNorm):
    """Batch normalisation of (N, C, D, H, W)."""

    input_shapes: ClassVar = {5: "(N, C, D, H, W)"}


class Standardize(Layer):
    """`(x - mean) / std` for each channel (dimension 1). The statistics are saved with the model.

    Left empty, the layer is fitted by the first `Trainer.fit`, on the training part of the data.
    """

    _tensor_names = ("mean", "std")
    mean: Tensor
    std: Tensor

    def __init__(self, mean: Any = None, std: Any = None) -> None:
        self.register_buffer("mean", zeros(0))
        self.register_buffer("std", zeros(0))
        if mean is not None or std is not None:
            has_both = mean is not None and std is not None
            check("Standardize", "mean and std", (mean, std), has_both, "given together")
            self.set_statistics(mean, std)

    @property
    def is_fitted(self) -> bool:
        return self.mean.numel() > 0

    def set_statistics(self, mean: Any, std: Any) -> None:
        means, deviations = (np.ravel(as_array(values, np.float64)) for values in (mean, std))
        check("Standardize", "mean", mean, means.size and np.isfinite(means).all(), "finite")
        check("Standardize", "std", std, np.isfinite(deviations).all() and (deviations > 0).all(), "above 0")
        matches = deviations.size and (deviations.size == means.size or 1 in (deviations.size, means.size))
        check("Standardize", "std", std, matches, f"one number, or one for each of {means.size} means")
        self.mean.data, self.std.data = np.broadcast_arrays(means, deviations)

    def clear_statistics(self) -> None:
        self.mean.data = self.std.data = np.zeros(0)

    def _dlcore_arguments(self) -> dict[str, Any]:
        return {}

    def _check_tensors(self) -> None:
        is_empty = self.mean is not None and not self.is_fitted
        self._expect_floats("std", self._expect_floats("mean", (0 if is_empty else None,)))

    def _dlcore_can_load(self, value: Tensor, shape: tuple[int, ...]) -> bool:
        return len(shape) == 1

    def forward(self, input: Tensor) -> Tensor:
        expect(self.is_fitted, "a mean and std, from Trainer.fit or as Standardize(mean, std)", "none yet")
        return apply(normalization.standardize, (input, self.mean, self.std))
