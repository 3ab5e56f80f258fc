"""Finds the functions that share a name with PyTorch's, and the samples that `op_db` has for each."""

import inspect
import operator
import random
import warnings
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple
from unittest import mock

import hypothesis
import numpy as np

import dlcore as dl
from tests.pytorch import torch
from tests.tools import require_module

DTYPES = {name: getattr(torch, name) for name in ("float32", "int64", "int32", "uint8", "bool")}

_VARIED_SAMPLES = 12

# The entries whose samples suit a function that has none under its own name.
_BORROWED = {
    "truediv": "div", "floordiv": "floor_divide", "mod": "remainder", "rtruediv": "__rdiv__",
    "rfloordiv": "floor_divide", "and": "bitwise_and", "or": "bitwise_or", "invert": "bitwise_not",
    "relu": "nn.functional.relu", "nn.functional.dropout1d": "nn.functional.dropout2d", "rand": "randn",
    "copy": "add", "type": "to", "setitem": "__getitem__",
} | dict.fromkeys(
    ("tensor", "as_tensor", "detach", "data", "tolist", "numpy", "size", "shape", "dim", "ndim", "numel",
     "len", "iter", "cpu"),
    "clone",
) | dict.fromkeys(("__bool__", "__float__", "__int__", "__index__"), "item")  # fmt: skip


class Sample(NamedTuple):
    entry: str  # in `op_db`
    source: str  # "sample", "reference", "error", or "extreme" for a variation of a sample
    dtype: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_elementwise: bool


def _namespaces(lib: Any) -> dict[str, Any]:
    return {"": lib, "Tensor.": lib.Tensor, "nn.functional.": lib.nn.functional}


def shared_names() -> list[str]:
    """The public functions, methods, operators and properties that both libraries have."""
    names = []
    for prefix, ours in _namespaces(dl).items():
        for name in dir(ours):
            value = inspect.getattr_static(ours, name, None)
            is_operator = prefix == "Tensor." and name.endswith("__") and name != "__annotate_func__"
            is_function = inspect.isfunction(value) or isinstance(value, property)
            is_public = is_operator or not name.startswith("_")
            if is_function and is_public and hasattr(_namespaces(torch)[prefix], name):
                names.append(prefix + name)
    return names


def function(lib: Any, name: str) -> Callable[..., Any]:
    """The function of that name in `dlcore` or `torch`, called as users call it."""
    prefix, dot, attribute = name.rpartition(".")
    found = getattr(_namespaces(lib)[prefix + dot], attribute)
    if not callable(found):
        return operator.attrgetter(attribute)
    return found


@cache
def entries() -> list[Any]:
    """`op_db`. Its import would freeze `torch.backends`' flags and change Hypothesis' profile."""
    require_module("expecttest")
    profile = hypothesis.settings.get_current_profile_name()
    with mock.patch.object(torch.backends, "disable_global_flags"), warnings.catch_warnings(action="ignore"):
        from torch.testing._internal.common_methods_invocations import op_db
    hypothesis.settings.load_profile(profile)
    return op_db


@cache
def entries_for(name: str) -> list[Any]:
    """The entries of that name. `add_`, `__add__` and `__iadd__` take those of `add`."""
    name = name.removeprefix("Tensor.")
    bare = name.strip("_")
    in_place = bare[1:] if name.startswith("__i") else bare
    for key in (name, bare, in_place):
        key = _BORROWED.get(key, key)
        if found := [op for op in entries() if key in (op.name, *(alias.name for alias in op.aliases))]:
            return found
    return []


def _arguments(name: str, sample: Any) -> tuple[Any, ...]:
    args = (sample.input, *sample.args)
    if name == "where":  # Its samples are for the method, whose condition comes second.
        return (args[1], args[0], *args[2:]) if len(args) > 1 else args
    if name == "nn.functional.embedding" and len(args) == 2:  # Its samples have the weight first.
        return args[::-1]
    if name in ("Tensor.to", "Tensor.type"):  # They ask for float64, which one device has, and how to copy.
        targets = [torch.int32 if arg is torch.float64 else arg for arg in args[1:] if type(arg) is not bool]
        return args[0], *(arg.int() if isinstance(arg, torch.Tensor) else arg for arg in targets)
    if name == "Tensor.__setitem__":
        return (*args, args[0].detach()[args[1]].flip(()).roll(1).requires_grad_(args[0].requires_grad))
    return args


def _inputs(op: Any, source: str, dtype: str) -> list[Any]:
    with warnings.catch_warnings(action="ignore"):
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(0)
        if source == "error":
            return [error.sample_input for error in op.error_inputs_func(op, "cpu")]
        generate = op.reference_inputs_func if source == "reference" else op.sample_inputs_func
        has_gradient = dtype == "float32" and op.supports_autograd
        if source == "sample":
            return list(generate(op, "cpu", DTYPES[dtype], has_gradient))
        # Some of these mix dtypes, and fail if they are asked for gradients.
        found = list(generate(op, "cpu", DTYPES[dtype], False))
        for x in (x for sample in found for x in (sample.input, *sample.args) if isinstance(x, torch.Tensor)):
            x.requires_grad_(has_gradient and x.is_floating_point())
        return found


def _with_extremes(sample: Sample) -> Iterator[Sample]:
    """The sample with one element of its input at each edge of its dtype."""
    first = sample.args[0]
    if not isinstance(first, torch.Tensor) or not first.numel() or first.dtype == torch.bool:
        return
    info = None if first.is_floating_point() else torch.iinfo(first.dtype)
    for value in (info.min, info.max) if info else (np.nan, np.inf, -np.inf):
        changed = first.detach().contiguous().clone()
        changed.view(-1)[first.numel() // 2] = value
        args = changed.requires_grad_(first.requires_grad), *sample.args[1:]
        yield sample._replace(source="extreme", args=args)


def samples(name: str) -> Iterator[Sample]:
    """The arguments to call a function with, for each dtype that PyTorch has it in."""
    is_operator = name.endswith("__")
    for op in entries_for(name):
        dtypes = [dtype for dtype in DTYPES if DTYPES[dtype] in op.dtypes]
        groups = [("sample", dtype) for dtype in dtypes]
        groups += [("reference", dtype) for dtype in dtypes if op.reference_inputs_func]
        groups += [("error", "")] if op.error_inputs_func else []
        for source, dtype in groups:
            for place, given in enumerate(_inputs(op, source, dtype)):
                kwargs = {key: value for key, value in given.kwargs.items() if key != "memory_format"}
                is_elementwise = "Ufunc" in type(op).__name__
                sample = Sample(op.full_name, source, dtype, _arguments(name, given), kwargs, is_elementwise)
                if not (is_operator and kwargs):
                    yield sample
                    if source == "sample" and place < _VARIED_SAMPLES:
                        yield from _with_extremes(sample)
