"""Layers and losses, with the names, signatures and numerics of `torch.nn`."""

from dlcore.nn import activation, functional, init, utils
from dlcore.nn.activation import *  # noqa: F403 (so that a new one is listed only there)
from dlcore.nn.containers import Flatten, Identity, ModuleList, Sequential
from dlcore.nn.convolution import Conv1d, Conv2d, Conv3d
from dlcore.nn.dropout import Dropout, Dropout1d, Dropout2d
from dlcore.nn.embedding import Embedding
from dlcore.nn.linear import Linear
from dlcore.nn.loss import (
    BCELoss,
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    HuberLoss,
    L1Loss,
    MSELoss,
    NLLLoss,
    PerceptronLoss,
    SmoothL1Loss,
)
from dlcore.nn.module import Module
from dlcore.nn.normalization import BatchNorm1d, BatchNorm2d, BatchNorm3d, Standardize
from dlcore.nn.parameter import Parameter
from dlcore.nn.pointwise import Pointwise
from dlcore.nn.pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveAvgPool3d,
    AdaptiveMaxPool1d,
    AdaptiveMaxPool2d,
    AdaptiveMaxPool3d,
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
)
from dlcore.nn.recurrent import LSTM
from dlcore.nn.sample_norms import GroupNorm, LayerNorm
from dlcore.nn.unstandardize import Unstandardize

__all__ = [
    "LSTM",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "BCELoss",
    "BCEWithLogitsLoss",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "CrossEntropyLoss",
    "Dropout",
    "Dropout1d",
    "Dropout2d",
    "Embedding",
    "Flatten",
    "GroupNorm",
    "HuberLoss",
    "Identity",
    "L1Loss",
    "LayerNorm",
    "Linear",
    "MSELoss",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "Module",
    "ModuleList",
    "NLLLoss",
    "Parameter",
    "PerceptronLoss",
    "Pointwise",
    "Sequential",
    "SmoothL1Loss",
    "Standardize",
    "Unstandardize",
    "functional",
    "init",
    "utils",
]
__all__ += activation.__all__
