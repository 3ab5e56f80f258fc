"""dlcore: train MLPs and CNNs fast, with the same code on a GPU and on a CPU."""

import typing as _typing

from dlcore import augment, autograd, callbacks, cuda, data, metrics, nn, optim, ranks
from dlcore.backends import available_devices
from dlcore.backends.threads import get_num_threads, set_num_threads
from dlcore.compiling import compile
from dlcore.errors import Error
from dlcore.lazy import lazy_names as _lazy_names
from dlcore.ops.attributes import DTYPES as _DTYPES
from dlcore.ops.attributes import Size, device, dtype
from dlcore.ops.autocast import autocast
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
from dlcore.ops.functions import function_form as _function
from dlcore.ops.functions import pow as pow
from dlcore.ops.grad_mode import enable_grad, no_grad, set_grad_enabled
from dlcore.ops.grad_mode import inference_mode as inference_mode
from dlcore.ops.interchange import from_dlpack
from dlcore.ops.random import manual_seed
from dlcore.ops.tensor import Tensor
from dlcore.storage import load, save
from dlcore.train.trainer import Trainer
from dlcore.version import __version__

if _typing.TYPE_CHECKING:
    from dlcore import filters, models, utils
    from dlcore.export import export_onnx, summary
    from dlcore.train.gradient_flow import gradient_flow
    from dlcore.train.pretraining import pretrain

# PyTorch has these as functions too.
matmul, maximum, minimum = Tensor.matmul, Tensor.maximum, Tensor.minimum
abs, exp, log, sqrt = map(_function, (Tensor.abs, Tensor.exp, Tensor.log, Tensor.sqrt))
square, round, clamp, isnan = map(_function, (Tensor.square, Tensor.round, Tensor.clamp, Tensor.isnan))
relu, sigmoid, tanh = map(_function, (Tensor.relu, Tensor.sigmoid, Tensor.tanh))
softmax, log_softmax = map(_function, (Tensor.softmax, Tensor.log_softmax))
sum, mean, var, std = map(_function, (Tensor.sum, Tensor.mean, Tensor.var, Tensor.std))
max, min, argmax, argmin = map(_function, (Tensor.max, Tensor.min, Tensor.argmax, Tensor.argmin))
reshape, flatten, flip, chunk = map(_function, (Tensor.reshape, Tensor.flatten, Tensor.flip, Tensor.chunk))
squeeze, unsqueeze, unbind = map(_function, (Tensor.squeeze, Tensor.unsqueeze, Tensor.unbind))
bmm, norm, tril, triu = map(_function, (Tensor.bmm, Tensor.norm, Tensor.tril, Tensor.triu))
cumsum, cumprod, logcumsumexp = map(_function, (Tensor.cumsum, Tensor.cumprod, Tensor.logcumsumexp))
sort, argsort, topk = map(_function, (Tensor.sort, Tensor.argsort, Tensor.topk))
gather, scatter, scatter_add = map(_function, (Tensor.gather, Tensor.scatter, Tensor.scatter_add))
index_select, index_add = map(_function, (Tensor.index_select, Tensor.index_add))
take_along_dim = _function(Tensor.take_along_dim)

bool, uint8, int32, int64 = (_DTYPES[name] for name in ("bool", "uint8", "int32", "int64"))
float16, bfloat16, float32, float64 = (
    _DTYPES[name] for name in ("float16", "bfloat16", "float32", "float64")
)
half, float, double, long = float16, float32, float64, int64


__getattr__, __dir__ = _lazy_names(
    __name__,
    dict.fromkeys(("export", "filters", "models", "testing", "utils"), "")
    | {
        "export_onnx": "export",
        "summary": "export",
        "gradient_flow": "train.gradient_flow",
        "pretrain": "train.pretraining",
    },
)

__all__ = [
    "Error",
    "Size",
    "Tensor",
    "Trainer",
    "__version__",
    "arange",
    "as_tensor",
    "augment",
    "autocast",
    "autograd",
    "available_devices",
    "callbacks",
    "cat",
    "compile",
    "cuda",
    "data",
    "device",
    "dtype",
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
