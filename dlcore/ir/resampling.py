"""Defines bilinear sampling of images, as in `grid_sample`."""

from collections.abc import Sequence
from dataclasses import dataclass

from dlcore.ir.graph import Primitive, Spec, Value


@dataclass(frozen=True)
class Resample(Primitive):
    """Samples bilinearly: (images[N, C, H, W], rows[N, 1, h, w], columns[N, 1, h, w], fill) -> [N, C, h, w].

    Pixels lie at whole coordinates from 0, and all beyond the image have the scalar `fill`, as does a
    coordinate that is NaN. A pixel of weight 0 takes no part, so whole coordinates copy pixels exactly.
    The images have at least one pixel.
    """

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        images, rows, _, _ = inputs
        return [Spec((*images.shape[:2], *rows.shape[2:]), images.dtype)]
