"""dlcore: train MLPs and CNNs fast, with the same code on a GPU and on a CPU."""

import importlib as _importlib
import typing as _typing

import numpy as _np

from dlcore import augment, callbacks, cuda, data, filters, metrics, models, nn, optim, ranks, utils
from dlcore.backends import available_devices, device
from dlcore.backends.threads import get_num_threads, set_num_threads
from dlcore.errors import Error
from dlcore.export import export_onnx, summary
from dlcore.ops.autograd import enable_grad, no_grad, set_grad_enabled
from dlcore.ops.functions import (
    arange,
    as_tensor,
    cat,
    from_numpy,
    full,
    linspace,
    ones,
    ones_like,
    rand,
    rand_like,
    randint,
    randn,
    randn_like,
    randperm,
    stack,
    tensor,
    where,
    zeros,
    zeros_like,
)
from dlcore.ops.interchange import from_dlpack
from dlcore.ops.random import manual_seed
from dlcore.ops.tensor import Tensor
from dlcore.storage import load, save
from dlcore.train.gradient_flow import gradient_flow
from dlcore.train.pretraining import pretrain
from dlcore.train.trainer import Trainer
from dlcore.version import __version__

ranks.join()

# PyTorch has these as functions too.
abs, exp, log, sqrt, clamp, matmul = (
    Tensor.abs,
    Tensor.exp,
    Tensor.log,
    Tensor.sqrt,
    Tensor.clamp,
    Tensor.matmul,
)
relu, sigmoid, tanh, softmax = Tensor.relu, Tensor.sigmoid, Tensor.tanh, Tensor.softmax
flatten, sum, mean, max, argmax = Tensor.flatten, Tensor.sum, Tensor.mean, Tensor.max, Tensor.argmax
maximum, minimum, min, argmin = Tensor.maximum, Tensor.minimum, Tensor.min, Tensor.argmin
pow, square, isnan, flip = Tensor.pow, Tensor.square, Tensor.isnan, Tensor.flip
log_softmax, reshape, var, std = Tensor.log_softmax, Tensor.reshape, Tensor.var, Tensor.std
round, chunk, squeeze, unsqueeze = Tensor.round, Tensor.chunk, Tensor.squeeze, Tensor.unsqueeze
inference_mode = no_grad

# NumPy's dtypes, under PyTorch's names.
float32, float64, uint8, int32, int64 = map(_np.dtype, ("float32", "float64", "uint8", "int32", "int64"))
float, double, long, bool = float32, float64, int64, _np.dtype("bool")


def __getattr__(name: str) -> _typing.Any:
    """`dlcore.testing` loads on first use, so that it adds nothing to the start of other programs."""
    if name == "testing":
        return _importlib.import_module("dlcore.testing")
    raise AttributeError(f"module 'dlcore' has no attribute {name!r}")


__all__ = [
    "Error",
    "Tensor",
    "Trainer",
    "__version__",
    "arange",
    "as_tensor",
    "augment",
    "available_devices",
    "callbacks",
    "cat",
    "cuda",
    "data",
    "device",
    "enable_grad",
    "export_onnx",
    "filters",
    "from_dlpack",
    "from_numpy",
    "full",
    "get_num_threads",
    "gradient_flow",
    "linspace",
    "load",
    "manual_seed",
    "metrics",
    "models",
    "nn",
    "no_grad",
    "ones",
    "ones_like",
    "optim",
    "pretrain",
    "rand",
    "rand_like",
    "randint",
    "randn",
    "randn_like",
    "randperm",
    "ranks",
    "save",
    "set_grad_enabled",
    "set_num_threads",
    "stack",
    "summary",
    "tensor",
    "utils",
    "where",
    "zeros",
    "zeros_like",
]
