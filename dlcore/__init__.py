"""dlcore: train MLPs and CNNs fast, with the same code on a GPU and on a CPU."""

from dlcore import data, nn, optim
from dlcore.backends import available_devices
from dlcore.backends.threads import get_num_threads, set_num_threads
from dlcore.errors import Error
from dlcore.ops.autograd import enable_grad, no_grad
from dlcore.ops.functions import (
    arange,
    cat,
    full,
    ones,
    ones_like,
    rand,
    randn,
    stack,
    tensor,
    where,
    zeros,
    zeros_like,
)
from dlcore.ops.random import manual_seed
from dlcore.ops.tensor import Tensor
from dlcore.train.trainer import Trainer

__version__ = "0.1.0"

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

__all__ = [
    "Error",
    "Tensor",
    "Trainer",
    "arange",
    "available_devices",
    "cat",
    "data",
    "enable_grad",
    "full",
    "get_num_threads",
    "manual_seed",
    "nn",
    "no_grad",
    "ones",
    "ones_like",
    "optim",
    "rand",
    "randn",
    "set_num_threads",
    "stack",
    "tensor",
    "where",
    "zeros",
    "zeros_like",
]
