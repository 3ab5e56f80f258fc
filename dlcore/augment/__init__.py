"""Random image augmentations. They run on the device, inside the compiled step, and differ by sample."""

from dlcore.augment.compose import BY_NAME, Compose, parse, preview
from dlcore.augment.geometry import Crop, Flip, Rotate, Scale, Translate
from dlcore.augment.pixels import Cutout, Noise

__all__ = [
    "BY_NAME",
    "Compose",
    "Crop",
    "Cutout",
    "Flip",
    "Noise",
    "Rotate",
    "Scale",
    "Translate",
    "parse",
    "preview",
]
