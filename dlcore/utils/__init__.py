"""What hand-written loops find under `torch.utils`."""

from dlcore.utils import data

__all__ = ["data"]
