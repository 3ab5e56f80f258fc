"""Fixed image filters, run by the convolution that `nn.Conv2d` uses."""

from math import inf, prod
from typing import Any

import numpy as np

from dlcore.nn import functional as F
from dlcore.nn.arguments import check, is_number, whole
from dlcore.ops.conversion import as_array
from dlcore.ops.core import Device
from dlcore.ops.functions import as_tensor, ones, tensor
from dlcore.ops.rules import expect
from dlcore.ops.tensor import Tensor

__all__ = ["apply", "high_pass", "low_pass"]

PADDINGS = ("edge", "reflect", "zeros", "valid")
_MOST_COLOURS = 4


def low_pass(size: int = 3, sigma: float | None = None) -> np.ndarray:
    """A kernel that blurs, and sums to 1: the mean of a square or, with `sigma` in pixels, a Gaussian."""
    return _blur("low_pass", size, sigma)


def high_pass(size: int = 3, sigma: float | None = None) -> np.ndarray:
    """A kernel that finds edges, and sums to 0: it keeps what `low_pass` takes out."""
    kernel = -_blur("high_pass", size, sigma)
    kernel[size // 2, size // 2] += 1
    return kernel


def _blur(owner: str, size: int, sigma: float | None) -> np.ndarray:
    check(owner, "size", size, whole(owner, "size", size) % 2, "odd, so that the kernel has a middle")
    check(owner, "sigma", sigma, sigma is None or (is_number(sigma) and sigma > 0), "above 0")
    line = np.exp(-0.5 * ((np.arange(size) - size // 2) / (sigma or inf)) ** 2)
    return np.outer(line, line) / line.sum() ** 2


def apply(images: Any, kernel: Any, padding: str = "edge", device: Device = None) -> Any:
    """Slides a 2-D kernel, not flipped, over each channel of (H, W), (C, H, W) or (N, C, H, W).

    `padding` says what lies beyond the image: "edge", "reflect" or "zeros", which keep its size, or "valid"
    for nothing. The result holds floats. It is an array for an array, and a tensor, with gradients, for one.
    """
    check("filters.apply", "padding", padding, padding in PADDINGS, f"one of {', '.join(PADDINGS)}")
    x = (
        images.to(device)
        if isinstance(images, Tensor)
        else tensor(as_array(images, "float32"), device=device)
    )
    x = x if x.dtype.kind == "f" else x.float()
    _check_images(x.shape)
    weight = as_tensor(kernel, x.dtype, x.device)
    expect(weight.ndim == 2 and weight.numel(), "a kernel of shape (height, width)", f"shape {weight.shape}")
    # As the channels of one image, the planes fill the processor's vectors.
    planes, count = x.reshape(1, -1, *x.shape[-2:]), prod(x.shape[:-2])
    if padding in ("edge", "reflect"):
        rows, columns = map(_padded_indices, x.shape[-2:], weight.shape, [padding] * 2)
        planes = planes[:, :, rows][:, :, :, columns]
    weights = weight * ones(count, 1, 1, 1, dtype=x.dtype, device=x.device)
    y = F.conv2d(planes, weights, padding="same" if padding == "zeros" else "valid", groups=count)
    y = y.reshape(*x.shape[:-2], *y.shape[2:])
    return y if isinstance(images, Tensor) else y.numpy()


def _check_images(shape: tuple[int, ...]) -> None:
    expected = "images of shape (H, W), (C, H, W) or (N, C, H, W)"
    expect(2 <= len(shape) <= 4 and all(shape), expected, f"shape {shape}")
    has_colours_last = len(shape) > 2 and shape[-1] <= _MOST_COLOURS < min(shape[-3:-1])
    expect(
        not has_colours_last, expected, f"shape {shape}: move the colours with np.moveaxis(images, -1, -3)"
    )


def _padded_indices(size: int, taps: int, mode: Any) -> np.ndarray:
    """As with `padding="same"`, the spare cell of an even kernel goes at the end."""
    return np.pad(np.arange(size), ((taps - 1) // 2, taps // 2), mode)
