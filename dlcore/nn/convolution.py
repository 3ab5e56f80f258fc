"""Convolution layers."""

from dlcore.nn.linear import Conv1d, Conv2d

__all__ = ["Conv1d", "Conv2d"]
