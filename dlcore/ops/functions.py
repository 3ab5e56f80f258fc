"""Creates and joins tensors. These functions are at the top of the package."""

from collections.abc import Callable, Sequence
from functools import wraps
from math import ceil, isfinite
from typing import Any

import numpy as np

from dlcore.errors import UsageError
from dlcore.ir.dtypes import FLOAT32, FLOAT64, FLOATS, INT64, promote
from dlcore.ir.graph import check_size
from dlcore.ops import random
from dlcore.ops.conversion import as_array, as_scalar, check_range, dtype_name
from dlcore.ops.core import Device, StandIn, apply, choose_backend, from_array
from dlcore.ops.rules import expect, pointwise, shapes
from dlcore.ops.tensor import Tensor, whole_numbers


def function_form(method: Any) -> Callable[..., Any]:
    """Turns a method of `Tensor` into a function, whose `input` may also be an array or a number."""

    @wraps(method)
    def function(input: Any, *args: Any, **kwargs: Any) -> Any:
        return method(input if isinstance(input, Tensor | StandIn) else tensor(input), *args, **kwargs)

    return function


def pow(input: Any, exponent: Any) -> Tensor:
    """Returns `input ** exponent`, where either may be a number."""
    if isinstance(input, Tensor | StandIn):
        return Tensor.pow(input, exponent)  # type: ignore[arg-type]
    return apply(pointwise.power, (input, exponent))


def tensor(array: Any, dtype: Any = None, device: Device = None, requires_grad: bool = False) -> Tensor:
    """Copies `array` to a device. Without `dtype`, floats other than bfloat16 become float32."""
    if isinstance(array, Tensor):
        device = device or array.device
    values, first = as_array(array, dtype), array
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if first is not array and isinstance(first, Tensor) and first.numel() == 1:  # In a list it is a number.
        values = values.reshape(values.shape[: values.ndim - first.ndim])
    result = from_array(values, choose_backend(device))
    if isinstance(array, Tensor):
        result._is_permuted = array._is_permuted
    return result.requires_grad_() if requires_grad else result


def as_tensor(data: Any, dtype: Any = None, device: Device = None) -> Tensor:
    """Converts `data` to a tensor. A tensor keeps its history, and anything else is copied."""
    return data.to(device, dtype) if isinstance(data, Tensor) else tensor(data, dtype, device)


def from_numpy(ndarray: np.ndarray) -> Tensor:
    """Copies an array to the default device, as `tensor` does. PyTorch would share its memory."""
    return tensor(ndarray)


def full(
    size: Sequence[int],
    fill_value: float,
    *,
    dtype: Any = None,
    device: Device = None,
    requires_grad: bool = False,
) -> Tensor:
    shape = whole_numbers((size,))
    expect(all(n >= 0 for n in shape), "sizes of at least 0", shape)
    check_size(shape)
    if isinstance(fill_value, float):
        check_range(fill_value, dtype_name(dtype or FLOAT32))
    return tensor(np.broadcast_to(as_array(fill_value, dtype), shape), dtype, device, requires_grad)


def zeros(*size: Any, dtype: Any = None, device: Device = None, requires_grad: bool = False) -> Tensor:
    return full(whole_numbers(size), 0.0, dtype=dtype, device=device, requires_grad=requires_grad)


def ones(*size: Any, dtype: Any = None, device: Device = None, requires_grad: bool = False) -> Tensor:
    return full(whole_numbers(size), 1.0, dtype=dtype, device=device, requires_grad=requires_grad)


def rand(*size: Any, dtype: Any = None, device: Device = None, requires_grad: bool = False) -> Tensor:
    """Draws a tensor of shape `size` uniformly from [0, 1)."""
    result = zeros(*size, dtype=dtype_name(dtype or FLOAT32), device=device).uniform_()
    return result.requires_grad_() if requires_grad else result


def randn(*size: Any, dtype: Any = None, device: Device = None, requires_grad: bool = False) -> Tensor:
    """Draws a tensor of shape `size` from the standard normal distribution."""
    result = zeros(*size, dtype=dtype_name(dtype or FLOAT32), device=device).normal_()
    return result.requires_grad_() if requires_grad else result


def randint(
    low: int, high: Any = None, size: Any = None, *, dtype: Any = None, device: Device = None
) -> Tensor:
    """Draws integers from `low` up to but not including `high`. `randint(high, size)` starts at 0."""
    if size is None or high is None:
        low, high, size = 0, low, high if size is None else size
    expect(0 < high - low <= 2**31, "a range of 1 to 2**31 numbers", f"{low} to {high}")
    for end in (low, high - 1):
        check_range(end, dtype_name(dtype or INT64))
    coarse, fine = ((rand(size, device=device) * 2**24).long() for _ in range(2))  # A draw has 24 bits.
    return ((coarse * 2**24 + fine) % (high - low) + low).to(dtype=dtype)


def randperm(n: int, *, device: Device = None) -> Tensor:
    """Returns the numbers from 0 to `n - 1`, in a random order."""
    expect(isinstance(n, int | np.integer) and n >= 0, "a count of at least 0", repr(n))
    check_size((n,))
    return tensor(random.next_permutation(n), device=device)


def _number(name: str, value: Any) -> Any:
    """Converts a bound of a range to a finite Python number."""
    array = as_array(value, floats=FLOAT64)
    expect(not array.ndim and isfinite(array), f"a finite number as {name}", repr(value))
    return array.item()


def arange(
    start: float | None = None,
    end: float | None = None,
    step: float = 1,
    *,
    dtype: Any = None,
    device: Device = None,
) -> Tensor:
    """Counts from `start` up to but not including `end`, by `step`. `arange(n)` starts at 0."""
    if end is None:
        start, end = 0, start
    start = 0 if start is None else start
    bounds = start, stop, step = _number("start", start), _number("end", end), _number("step", step)
    expect(step and (stop - start) * step >= 0, f"a step that leads from {start} to {stop}", step)
    if dtype is not None and dtype_name(dtype) not in FLOATS:
        expect(all(n == int(n) for n in bounds), f"whole numbers for a range of {np.dtype(dtype)}", bounds)
    check_size((ceil(min((stop - start) / step, 2**63)),))
    return tensor(np.arange(*bounds), dtype, device)


def linspace(start: float, end: float, steps: int, *, dtype: Any = None, device: Device = None) -> Tensor:
    """Returns `steps` evenly spaced numbers from `start` to `end`, both included."""
    expect(isinstance(steps, int | np.integer) and steps >= 0, "a count of at least 0 as steps", repr(steps))
    check_size((steps,))
    name = dtype_name(dtype or FLOAT32)
    start, end = (as_scalar(_number(*bound), name) for bound in (("start", start), ("end", end)))
    # Each half counts from its own end, as in PyTorch. That decides which way an integer is truncated.
    step, places = (end - start) / max(steps - 1, 1), np.arange(steps)
    values = np.where(places < max(steps // 2, 1), start + step * places, end - step * places[::-1])
    return tensor(values, name, device)


def zeros_like(input: Tensor) -> Tensor:
    return apply(pointwise.zeros_like, (input,))


def ones_like(input: Tensor) -> Tensor:
    return apply(pointwise.ones_like, (input,))


def rand_like(input: Tensor) -> Tensor:
    return ones_like(input).uniform_()


def randn_like(input: Tensor) -> Tensor:
    return ones_like(input).normal_()


def _expect_tensors(tensors: object) -> None:
    kinds = [type(part) for part in tensors] if isinstance(tensors, list | tuple) else []
    if not kinds or not all(issubclass(kind, Tensor) for kind in kinds):
        got = (
            [kind.__name__ for kind in kinds] if isinstance(tensors, list | tuple) else type(tensors).__name__
        )
        raise UsageError(f"expected a list of at least one tensor, got {got}")


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors along `dim`. As in PyTorch, one of shape (0,) fits beside any other."""
    _expect_tensors(tensors)
    filled = [part for part in tensors if part.shape != (0,)]
    joined = apply(shapes.concatenate, filled or tensors, (dim,))
    if len(filled) < len(tensors):
        return joined.to(dtype=promote(*(part.dtype.name for part in tensors)))
    return joined


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    _expect_tensors(tensors)
    found = list(dict.fromkeys(part.shape for part in tensors))
    expect(len(found) == 1, "tensors of one shape", f"the shapes {found}")
    return cat([part.unsqueeze(dim) for part in tensors], dim)


def where(condition: Tensor, input: Any, other: Any) -> Tensor:
    return apply(pointwise.select, (condition, input, other))
