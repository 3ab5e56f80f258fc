"""Random changes to training images, made for each sample inside the recorded step."""

from dlcore.augment.compose import Compose, preview
from dlcore.augment.geometry import Crop, Flip, Rotate, Scale, Translate
from dlcore.augment.names import BY_NAME, parse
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
