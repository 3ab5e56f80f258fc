"""Calls a function of both libraries on one sample, and compares values, dtypes, shapes and gradients."""

import warnings
from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

import dlcore as dl
from dlcore.backends import get_backend
from tests.ops.op_db.samples import DTYPES, Sample, function
from tests.pytorch import TOLERANCE, normal, torch

_RANDOM = ("rand", "normal_", "uniform_", "dropout")
_CANCELLED_IN_DERIVATIVES = 0.1  # 1 - tanh(x) ** 2 is off by a few roundings of 1, however small it is.
_SMALLEST_NORMAL = np.finfo(np.float32).tiny


class Verdict(Enum):
    AGREES = "agrees"
    BOTH_RAISE = "raises, as PyTorch does"
    REFUSES = "refuses what PyTorch takes"
    ACCEPTS = "takes what PyTorch refuses"
    CRASHES = "raises an error that is not dlcore's"
    DIFFERS = "differs"
    NOT_APPLICABLE = "has no such tensor"


class Outcome(NamedTuple):
    verdict: Verdict
    detail: str = ""


class _NoCounterpartError(Exception):
    """An argument, such as a complex or sparse tensor, that cannot be made in dlcore."""


def _mapped(convert: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(convert, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_mapped(convert, item) for item in value)
    return convert(value)


def _flat(value: Any) -> list[Any]:
    items: list[Any] = []
    _mapped(items.append, value)
    return items


def _for_dlcore(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        name = str(value).removeprefix("torch.")
        if name not in DTYPES and not (name == "float64" and get_backend().name == "numpy"):
            raise _NoCounterpartError
        return np.dtype(name)
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_meta or value.ndim > 64:
            raise _NoCounterpartError
        dtype = _for_dlcore(value.dtype)
        return dl.tensor(value.detach().numpy(), dtype, requires_grad=value.requires_grad)
    if isinstance(value, complex):
        raise _NoCounterpartError
    return get_backend().name if isinstance(value, str | torch.device) and str(value) == "cpu" else value


def _for_torch(value: Any, floats: Any = torch.float32) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    dtype = floats if value.dtype == torch.float32 else value.dtype
    copy = value.detach().to(dtype, memory_format=torch.contiguous_format, copy=True)
    return copy.requires_grad_(value.requires_grad)


def _as_array(value: Any) -> np.ndarray:
    if str(getattr(value, "dtype", "")).endswith("bfloat16"):  # PyTorch has no array for it.
        return value.detach().float().numpy()
    return value.detach().numpy() if isinstance(value, torch.Tensor | dl.Tensor) else np.asarray(value)


def _observe(lib: Any, name: str, args: Any, kwargs: Any) -> dict[str, np.ndarray]:
    """All that a call leaves behind: its outputs, its arguments as they are afterwards, their gradients."""
    leaves = [x for x in _flat((args, kwargs)) if isinstance(x, lib.Tensor)]
    if args and isinstance(args[0], lib.Tensor) and args[0].requires_grad:
        args = args[0].clone(), *args[1:]  # A leaf cannot be written in place.
    result = function(lib, name)(*args, **kwargs)
    if name == "Tensor.__setitem__":
        result = args[0]
    outputs = _flat(list(result) if name == "Tensor.__iter__" else result)
    seen = {f"output {place}": _as_array(output) for place, output in enumerate(outputs)}
    tensors = [x for x in _flat((args, kwargs)) if isinstance(x, lib.Tensor)]
    seen |= {f"argument {place}": _as_array(x) for place, x in enumerate(tensors)}
    for place, output in enumerate(outputs):
        if isinstance(output, lib.Tensor) and output.requires_grad:
            output.backward(lib.tensor(normal(*output.shape, seed=place)), retain_graph=True)
    for place, leaf in enumerate(leaves):
        if leaf.requires_grad:
            grad = lib.zeros_like(leaf) if leaf.grad is None else leaf.grad
            seen[f"gradient {place}"] = _as_array(grad)
    return seen


def _close(got: np.ndarray, expected: np.ndarray, scale: float) -> np.ndarray:
    """An error counts against the element itself, or against `scale` where terms of that size can cancel."""
    if expected.dtype.kind != "f":
        return got == expected
    expected = expected.astype(got.dtype)
    return np.isclose(got, expected, TOLERANCE, max(TOLERANCE * scale, _SMALLEST_NORMAL), equal_nan=True)


def _is_random(name: str, sample: Sample) -> bool:
    is_fixed = sample.kwargs.get("training") is False or sample.kwargs.get("p") in (0, 1)
    return (any(word in name for word in _RANDOM) and not is_fixed) or bool(sample.kwargs.get("dropout_p"))


def _difference(name: str, sample: Sample, ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    if list(ours) != list(theirs):
        return f"gives {list(ours)}, not {list(theirs)}"
    precise = None
    for key, expected in theirs.items():
        got = ours[key]
        if (got.dtype, got.shape) != (expected.dtype, expected.shape):
            return f"{key} is {got.dtype}{list(got.shape)}, not {expected.dtype}{list(expected.shape)}"
        if _is_random(name, sample):
            continue
        if sample.is_elementwise and got.shape == theirs["output 0"].shape:
            scale = _CANCELLED_IN_DERIVATIVES if key.startswith("gradient") else 0
        else:
            scale = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=1)
        close = _close(got, expected, scale)
        if not close.all() and expected.dtype == np.float32:  # The rounding error may be PyTorch's.
            wide = _mapped(lambda x: _for_torch(x, torch.float64), (sample.args, sample.kwargs))
            precise = precise or _observe(torch, name, *wide)
            close |= _close(got, precise[key], scale)
        if not close.all():
            inputs = [x[~close] for k, x in theirs.items() if "argument" in k and x.shape == got.shape]
            at = [np.unique(x)[:4] for x in inputs]
            return f"{key} has {np.unique(got[~close])[:4]}, not {np.unique(expected[~close])[:4]}, at {at}"
    return ""


def _is_clear(error: Exception) -> bool:
    """dlcore's own errors, and Python's for a call that does not fit the signature."""
    if isinstance(error, dl.Error):
        return True
    frame = error.__traceback__
    while frame.tb_next is not None:
        frame = frame.tb_next
    is_at_call = frame.tb_frame.f_code in (_observe.__code__, dl.abs.__code__)  # `dl.abs` only forwards.
    return isinstance(error, TypeError) and is_at_call and "<" not in str(error)  # as in <lambda>


def outcome(name: str, sample: Sample) -> Outcome:
    """What happens on the default device."""
    try:
        arguments = _mapped(_for_dlcore, (sample.args, sample.kwargs))
    except _NoCounterpartError:
        return Outcome(Verdict.NOT_APPLICABLE)
    if name.startswith("Tensor.") and not isinstance(sample.args[0], torch.Tensor):
        return Outcome(Verdict.NOT_APPLICABLE)
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        try:
            theirs, refusal = _observe(torch, name, *_mapped(_for_torch, (sample.args, sample.kwargs))), ""
        except Exception as error:
            theirs, refusal = {}, f"{type(error).__name__}: {error}"
        try:
            ours = _observe(dl, name, *arguments)
        except Exception as error:
            if not _is_clear(error) and (raised := f"{type(error).__name__}: {error}") != refusal:
                return Outcome(Verdict.CRASHES, raised)
            return Outcome(Verdict.BOTH_RAISE if refusal else Verdict.REFUSES, str(error))
        if refusal:
            return Outcome(Verdict.ACCEPTS, refusal)
        difference = _difference(name, sample, ours, theirs)
    return Outcome(Verdict.DIFFERS if difference else Verdict.AGREES, difference)


def describe(sample: Sample) -> str:
    def short(value: Any) -> Any:
        is_tensor = isinstance(value, torch.Tensor)
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}" if is_tensor else value

    return f"{sample.entry} ({sample.source}) {_mapped(short, sample.args)} {_mapped(short, sample.kwargs)}"
