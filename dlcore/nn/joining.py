"""Joins the outputs of `predict`'s batches, and refuses outputs that do not follow the samples."""

import numpy as np

from dlcore.errors import UsageError

# Kernels are chosen by shape, so another batch size rounds differently. Relative to the largest output.
_TOLERANCE = 1e-4


class JoinedOutput:
    """One output for all `total` samples, filled in batch by batch. `first` is that of the first batch."""

    def __init__(self, first: np.ndarray, batch_size: int, total: int) -> None:
        self.total = total
        if batch_size == 1 and not first.ndim:
            first = first[None]
        if not first.ndim or not len(first) or len(first) % batch_size:
            raise self._refusal(f"{batch_size} samples gave shape {first.shape}")
        self.rows_per_sample = len(first) // batch_size
        self.array = np.empty((total * self.rows_per_sample, *first.shape[1:]), first.dtype)
        self.put(first, 0, batch_size)

    def put(self, part: np.ndarray, start: int, samples: int) -> None:
        rows = slice(start * self.rows_per_sample, (start + samples) * self.rows_per_sample)
        self.array[rows] = self._checked(part, samples)

    def compare(self, part: np.ndarray, indices: np.ndarray) -> None:
        """Raises unless `part`, the output for the samples `indices` in one batch, fits what was joined."""
        part = self._checked(part, len(indices))
        if self.rows_per_sample == 1:  # Values may differ for good reasons, such as dropout.
            return
        joined = self.array.reshape(self.total, -1)[indices].reshape(part.shape)
        scale = np.abs(part[np.isfinite(part)].astype(float)).max(initial=0)
        if not np.allclose(part, joined, rtol=0, atol=_TOLERANCE * scale, equal_nan=True):
            raise self._refusal(
                f"each sample gives {self.rows_per_sample} rows, which change with the batch or by chance"
            )

    def _checked(self, part: np.ndarray, samples: int) -> np.ndarray:
        shape = (samples * self.rows_per_sample, *self.array.shape[1:])
        if shape == (1, *part.shape):  # `squeeze()` took a lone sample's dimension.
            part = part[None]
        if part.shape != shape or part.dtype != self.array.dtype:
            raise self._refusal(
                f"{samples} samples gave {part.dtype} of shape {part.shape}, where the first batch implies "
                f"{self.array.dtype} of shape {shape}"
            )
        return part

    def _refusal(self, finding: str) -> UsageError:
        return UsageError(
            f"expected an output that follows the samples along dimension 0, where batches are joined, but "
            f"{finding}. Return the samples first, or pass batch_size={self.total} to run them in one call"
        )
