"""Defines `Tensor` and its methods, under PyTorch's names."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from numbers import Integral
from typing import Any, Self

import numpy as np

from dlcore.backends import get_backend
from dlcore.compiler.storage import Storage
from dlcore.context import context
from dlcore.errors import IndexingError, UnsupportedTypeError
from dlcore.ir.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INT32, INT64, UINT8, promote
from dlcore.ops import attributes, cumulative, interchange, random, scatter, sorting, subscripts, views
from dlcore.ops.aliasing import Aliasing
from dlcore.ops.autograd import device_copy_node, tensor_backward
from dlcore.ops.conversion import as_scalar, check_range, dtype_name
from dlcore.ops.core import StandIn, TensorBase, apply
from dlcore.ops.linalg import bmm, norm, tril, triu
from dlcore.ops.rebinding import rebind
from dlcore.ops.rules import Result, axis_of, expect, linalg, pointwise, reductions, sampling, shapes
from dlcore.ops.sorting import ValuesAndIndices

type Dims = int | tuple[int, ...] | list[int] | None


# These powers cost far less as a root or as products.
_CHEAP_POWERS = {0.5: pointwise.sqrt, 2: pointwise.square, 3: pointwise.cube, 4: pointwise.fourth_power}


def whole_numbers(items: tuple[Any, ...]) -> tuple[Any, ...]:
    """Parses sizes or dimensions, given one by one or as one sequence."""
    if len(items) == 1 and isinstance(items[0], (tuple, list)):
        items = tuple(items[0])
    for item in items:
        if type(item) is not int:
            expect(all(isinstance(n, int | np.integer) for n in items), "whole numbers", items)
            return tuple(map(int, items))
    return items


def _dims(dim: Any) -> Any:
    if dim is None:
        return None
    return whole_numbers((dim,)) if isinstance(dim, tuple | list) else whole_numbers((dim,))[0]


def _unary(rule: Callable[..., Result]) -> Callable[[Tensor], Tensor]:
    return lambda self: apply(rule, (self,))


def _quotient(dividend: Tensor, divisor: Any) -> Any:
    """Divides, and reports a quotient of two 0-d tensors to the trainer, since it may be a masked mean."""
    result, tracer = apply(pointwise.divide, (dividend, divisor)), context.tracer
    if (
        tracer is None
        or tracer.on_quotient is None
        or not isinstance(divisor, Tensor)
        or type(result) is not Tensor
    ):
        return result
    return result if result.shape else tracer.on_quotient(result, divisor)


def _binary(rule: Callable[..., Result]) -> Callable[[Tensor, Any], Tensor]:
    return lambda self, other: apply(rule, (self, other))


def _operator(rule: Callable[..., Result], swap: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        return apply(rule, (other, self) if swap else (self, other))

    return method


def _in_place(rule: Callable[..., Result]) -> Callable[[Tensor, Any], Tensor]:
    return lambda self, other: self._write(apply(rule, (self, other)))


def _count(flags: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    """Sums for `any` and `all`, where an empty `dim` reduces nothing. In `sum` it reduces everything."""
    return flags if _dims(dim) == () else flags.sum(dim, keepdim)


def _scaled(other: Any, alpha: Any, dtype: Any) -> Any:
    """Returns `other * alpha` to add to a tensor of `dtype`. It widens first, or uint8 would wrap."""
    if alpha == 1:
        return other
    if isinstance(other, Tensor):
        other = other.to(dtype=promote(other._held.spec.dtype, dtype_name(dtype)))
        alpha = alpha.item() if isinstance(alpha, Tensor | np.generic) else alpha
        expect(
            other.dtype.kind == "f" or isinstance(alpha, int), f"an integer alpha for {other.dtype}", alpha
        )
        check_range(abs(alpha), other._held.spec.dtype)
        alpha = bool(alpha) if other.dtype == BOOL else alpha
    return other * alpha


class Tensor(Aliasing):
    """An array on a device, with gradients. Make one with `dlcore.tensor`.

    Views, `detach()` and `.data` alias their tensor as in PyTorch: a write to one shows in all of them.
    """

    __slots__ = ("_lent",)  # (version, copy) last exported by the CUDA array interface
    __array_ufunc__ = None  # Makes `array + tensor` a tensor.
    __hash__ = object.__hash__

    __add__, __radd__ = _operator(pointwise.add), _operator(pointwise.add, swap=True)
    __sub__, __rsub__ = _operator(pointwise.subtract), _operator(pointwise.subtract, swap=True)
    __mul__, __rmul__ = _operator(pointwise.multiply), _operator(pointwise.multiply, swap=True)
    __rtruediv__ = _operator(pointwise.divide, swap=True)
    __floordiv__ = _operator(pointwise.floor_divide)
    __rfloordiv__ = _operator(pointwise.floor_divide, swap=True)
    __mod__, __rmod__ = _operator(pointwise.remainder), _operator(pointwise.remainder, swap=True)
    __matmul__, __rmatmul__ = _operator(linalg.matmul), _operator(linalg.matmul, swap=True)
    __rpow__ = _operator(pointwise.power, swap=True)
    __lt__, __gt__ = _operator(pointwise.less), _operator(pointwise.less, swap=True)
    __le__, __ge__ = _operator(pointwise.less_equal), _operator(pointwise.less_equal, swap=True)
    __eq__, __ne__ = _operator(pointwise.equal), _operator(pointwise.not_equal)  # type: ignore[assignment]
    __and__, __or__ = _operator(pointwise.logical_and), _operator(pointwise.logical_or)
    __neg__, __invert__ = _unary(pointwise.negate), _unary(pointwise.logical_not)
    __iadd__, __isub__ = _in_place(pointwise.add), _in_place(pointwise.subtract)
    __imul__ = mul_ = _in_place(pointwise.multiply)
    __ifloordiv__, __imod__ = _in_place(pointwise.floor_divide), _in_place(pointwise.remainder)
    __iand__, __ior__ = _in_place(pointwise.logical_and), _in_place(pointwise.logical_or)
    mul, eq = _binary(pointwise.multiply), _binary(pointwise.equal)
    matmul, mm = _binary(linalg.matmul), _binary(linalg.matmul)
    abs, __abs__ = _unary(pointwise.absolute), _unary(pointwise.absolute)
    exp, log, sqrt = _unary(pointwise.exp), _unary(pointwise.log), _unary(pointwise.sqrt)
    relu, sigmoid, tanh = _unary(pointwise.relu), _unary(pointwise.sigmoid), _unary(pointwise.tanh)
    round = _unary(pointwise.round_half_even)
    square, expm1, log1p = _unary(pointwise.square), _unary(pointwise.expm1), _unary(pointwise.log1p)
    maximum, minimum = _binary(pointwise.maximum), _binary(pointwise.minimum)

    # These families have files of their own.
    backward = tensor_backward
    __dlpack__, __dlpack_device__ = interchange.to_dlpack, interchange.dlpack_device
    __cuda_array_interface__ = property(interchange.cuda_array_interface)
    bmm, norm, tril, triu = bmm, norm, tril, triu
    cumsum, cumprod, logcumsumexp = cumulative.cumsum, cumulative.cumprod, cumulative.logcumsumexp
    sort, argsort, topk = sorting.sort, sorting.argsort, sorting.topk
    gather, take_along_dim, index_select = scatter.gather, scatter.take_along_dim, scatter.index_select
    index_add, index_add_ = scatter.index_add, scatter.index_add_
    scatter_add, scatter_add_ = scatter.scatter_add, scatter.scatter_add_
    scatter, scatter_ = scatter.scatter, scatter.scatter_

    def __pow__(self, power: Any) -> Tensor:
        if type(power) is int and self.dtype.kind != "f":
            expect(power >= 0, "a power of at least 0 for a tensor of integers", power)
            if self.dtype == BOOL:
                return self.long() ** power
            half = self.square() ** (as_scalar(power, self.dtype.name) // 2) if power > 1 else self * 0 + 1
            return half * self if power % 2 else half
        if type(power) in (int, float) and power in _CHEAP_POWERS and self.dtype.kind == "f":
            return apply(_CHEAP_POWERS[power], (self,))
        return apply(pointwise.power, (self, power))

    pow = __pow__

    def __ipow__(self, power: Any) -> Self:
        return self._write(self**power)

    def add(self, other: Any, *, alpha: builtins.float = 1) -> Tensor:
        return apply(pointwise.add, (self, _scaled(other, alpha, self.dtype)))

    def sub(self, other: Any, *, alpha: builtins.float = 1) -> Tensor:
        return apply(pointwise.subtract, (self, _scaled(other, alpha, self.dtype)))

    def add_(self, other: Any, *, alpha: builtins.float = 1) -> Tensor:
        return self._write(self.add(other, alpha=alpha))

    def sub_(self, other: Any, *, alpha: builtins.float = 1) -> Tensor:
        return self._write(self.sub(other, alpha=alpha))

    def _cast_value(self, value: Any) -> Any:
        """Converts a number or a tensor to this tensor's dtype."""
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, int | float):
            return as_scalar(value, self._held.spec.dtype)
        return value.to(dtype=self.dtype) if isinstance(value, Tensor) else self._like(value)

    def fill_(self, value: Any) -> Self:
        return self._write(apply(pointwise.fill, (self, self._cast_value(value))))

    def copy_(self, other: Any) -> Self:
        return self.fill_(other)

    def zero_(self) -> Tensor:
        return self.fill_(0)

    def uniform_(self, a: builtins.float = 0.0, b: builtins.float = 1.0) -> Self:
        expect(a <= b, "a range whose start is not above its end", f"{a} and {b}")
        for number in (a, b, b - a):
            check_range(number, FLOAT64 if self.dtype == FLOAT64 else FLOAT32)
        return self._write(apply(sampling.uniform, (*random.next_draw(), self, (a + b) / 2, b - a)))

    def normal_(self, mean: builtins.float = 0.0, std: builtins.float = 1.0) -> Self:
        expect(std >= 0, "a deviation of at least 0", std)
        return self._write(apply(sampling.normal, (*random.next_draw(), self, mean, std)))

    def clamp(self, min: Any = None, max: Any = None) -> Tensor:
        expect(min is not None or max is not None, "min or max", "neither")
        by_tensors = all(bound is None or isinstance(bound, Tensor | StandIn) for bound in (min, max))
        if min is None:
            return apply(pointwise.minimum if by_tensors else pointwise.clamp_max, (self, max))
        if max is None:
            return apply(pointwise.maximum if by_tensors else pointwise.clamp_min, (self, min))
        return apply(pointwise.clamp_by_tensors if by_tensors else pointwise.clamp, (self, min, max))

    def masked_fill(self, mask: Tensor, value: builtins.float | Tensor) -> Tensor:
        return apply(pointwise.select, (mask, self._cast_value(value), self))

    def isnan(self) -> Tensor:
        return apply(pointwise.not_equal, (self, self))

    def clamp_(self, min: Any = None, max: Any = None) -> Self:
        return self._write(self.clamp(min, max))

    # Reductions

    def div(self, other: Any) -> Tensor:
        return _quotient(self, other)

    def div_(self, other: Any) -> Tensor:
        return self._write(_quotient(self, other))

    def __truediv__(self, other: Any) -> Tensor:
        return NotImplemented if other is None or isinstance(other, str) else _quotient(self, other)

    __itruediv__ = div_

    def sum(self, dim: Dims = None, keepdim: builtins.bool = False) -> Tensor:
        return apply(reductions.total, (self,), (_dims(dim), keepdim))

    def mean(self, dim: Dims = None, keepdim: builtins.bool = False) -> Tensor:
        return apply(reductions.mean, (self,), (_dims(dim), keepdim))

    def var(
        self,
        dim: Dims = None,
        unbiased: builtins.bool | None = None,
        keepdim: builtins.bool = False,
        *,
        correction: builtins.float | None = None,
    ) -> Tensor:
        if type(dim) is bool and unbiased is None:  # PyTorch's `var(unbiased)`
            dim, unbiased = None, dim
        expect(unbiased is None or correction is None, "unbiased or correction", "both")
        if correction is None:
            correction = 1 if unbiased or unbiased is None else 0
        means = self.mean(dim, keepdim=True)
        count = self.numel() // max(means.numel(), 1)
        return (self - means).square().sum(dim, keepdim) / max(count - correction, 0)

    def std(
        self,
        dim: Dims = None,
        unbiased: builtins.bool | None = None,
        keepdim: builtins.bool = False,
        *,
        correction: builtins.float | None = None,
    ) -> Tensor:
        return apply(pointwise.std, (self.var(dim, unbiased, keepdim, correction=correction),))

    def amax(self, dim: Dims = None, keepdim: builtins.bool = False) -> Tensor:
        return apply(reductions.extreme, (self,), (_dims(dim), keepdim, False))

    def amin(self, dim: Dims = None, keepdim: builtins.bool = False) -> Tensor:
        return apply(reductions.extreme, (self,), (_dims(dim), keepdim, True))

    def max(self, dim: builtins.int | Tensor | None = None, keepdim: builtins.bool = False) -> Any:
        """Returns the largest element, `(values, indices)` along `dim`, or `maximum` of two tensors."""
        if isinstance(dim, Tensor):
            return self.maximum(dim)
        if dim is None:
            return apply(reductions.extreme, (self,), (None, keepdim, False, True))
        return ValuesAndIndices(*apply(reductions.extreme_along, (self,), (_dims(dim), keepdim, False)))

    def min(self, dim: builtins.int | Tensor | None = None, keepdim: builtins.bool = False) -> Any:
        if isinstance(dim, Tensor):
            return self.minimum(dim)
        if dim is None:
            return apply(reductions.extreme, (self,), (None, keepdim, True, True))
        return ValuesAndIndices(*apply(reductions.extreme_along, (self,), (_dims(dim), keepdim, True)))

    def argmax(self, dim: builtins.int | None = None, keepdim: builtins.bool = False) -> Tensor:
        return apply(reductions.index_of_extreme, (self,), (_dims(dim), keepdim, False))

    def argmin(self, dim: builtins.int | None = None, keepdim: builtins.bool = False) -> Tensor:
        return apply(reductions.index_of_extreme, (self,), (_dims(dim), keepdim, True))

    def any(self, dim: Dims = None, keepdim: builtins.bool = False) -> Tensor:
        return self._as_truth(_count(self.bool(), dim, keepdim) > 0)

    def all(self, dim: Dims = None, keepdim: builtins.bool = False) -> Tensor:
        return self._as_truth(_count(~self.bool(), dim, keepdim) == 0)

    def _as_truth(self, answer: Tensor) -> Tensor:
        """Casts the result of `any` or `all` to uint8 for a uint8 tensor, as PyTorch does."""
        return answer.to(dtype=UINT8) if self.dtype == UINT8 else answer

    def softmax(self, dim: builtins.int) -> Tensor:
        return apply(reductions.softmax, (self,), (_dims(dim), False))

    def log_softmax(self, dim: builtins.int) -> Tensor:
        return apply(reductions.softmax, (self,), (_dims(dim), True))

    # Shapes

    def size(self, dim: builtins.int | None = None) -> Any:
        if dim is not None and not self.shape:
            raise IndexingError(f"expected no dimension for a scalar tensor, got {dim}")
        return self.shape if dim is None else self.shape[axis_of(dim, self.ndim)]

    def dim(self) -> builtins.int:
        return self.ndim

    def numel(self) -> builtins.int:
        return self._held.spec.size

    def reshape(self, *shape: Any) -> Tensor:
        """Returns a view where PyTorch would make one, and otherwise a copy."""
        return self._as_reshaped(apply(shapes.reshape, (self,), (whole_numbers(shape),)))

    def view(self, *shape: Any) -> Tensor:
        """Returns a view, also of a tensor that is not contiguous."""
        result = apply(shapes.reshape, (self,), (whole_numbers(shape),))
        return self._as_view(result, views.ReshapeView(result._held.spec.shape))

    def view_as(self, other: Tensor) -> Tensor:
        return self.view(other.shape)

    def flatten(self, start_dim: builtins.int = 0, end_dim: builtins.int = -1) -> Tensor:
        result = apply(shapes.flatten, (self,), (start_dim, end_dim))
        return self if result.ndim == self.ndim else self._as_reshaped(result)

    def unsqueeze(self, dim: builtins.int) -> Tensor:
        axis = axis_of(dim, self.ndim + 1)
        return self.view(*self.shape[:axis], 1, *self.shape[axis:])

    def squeeze(self, dim: Dims = None) -> Tensor:
        axes = range(self.ndim) if dim is None else [axis_of(d, self.ndim) for d in whole_numbers((dim,))]
        return self.view([size for axis, size in enumerate(self.shape) if size != 1 or axis not in axes])

    def permute(self, *dims: Any) -> Tensor:
        result = apply(shapes.permute, (self,), (dims := whole_numbers(dims),))
        result._is_permuted = len(dims) > 1
        return self._as_view(result, views.PermuteView(result._held.spec.shape, dims))

    def transpose(self, dim0: builtins.int, dim1: builtins.int) -> Tensor:
        a, b = axis_of(dim0, self.ndim), axis_of(dim1, self.ndim)
        return self.permute([b if axis == a else a if axis == b else axis for axis in range(self.ndim)])

    def t(self) -> Tensor:
        expect(self.ndim <= 2, "at most two dimensions to transpose", f"shape {self.shape}")
        return self.transpose(0, -1)

    T = property(t)

    def expand(self, *sizes: Any) -> Tensor:
        result = apply(shapes.expand, (self,), (whole_numbers(sizes),))
        return self._as_view(result, views.ExpandView(result._held.spec.shape))

    def split(
        self, split_size: builtins.int | Sequence[builtins.int], dim: builtins.int = 0
    ) -> tuple[Tensor, ...]:
        """Returns views along `dim`: of the listed sizes, or of one size with a shorter last one."""
        before, length = (slice(None),) * axis_of(dim, self.ndim), self.size(dim)
        if isinstance(split_size, Sequence):
            sizes = whole_numbers(tuple(split_size))
            fits = sum(sizes) == length and all(size >= 0 for size in sizes)
            expect(fits, f"sizes of at least 0 that add up to {length}", split_size)
            bounds = [0, *accumulate(sizes)]
        else:
            expect(
                isinstance(split_size, Integral) and split_size > 0, "a size of at least 1", repr(split_size)
            )
            bounds = [*range(0, max(length, 1), split_size), length]
        return tuple(self[(*before, slice(start, stop))] for start, stop in pairwise(bounds))

    def chunk(self, chunks: builtins.int, dim: builtins.int = 0) -> tuple[Tensor, ...]:
        expect(chunks > 0, "at least one chunk", chunks)
        return self.split(-(-self.size(dim) // chunks) or [0] * chunks, dim)

    def unbind(self, dim: builtins.int = 0) -> tuple[Tensor, ...]:
        """Returns a view of each slice along a dimension, without that dimension."""
        before = (slice(None),) * axis_of(dim, self.ndim)
        return tuple(self[(*before, place)] for place in range(self.size(dim)))

    def flip(self, *listed: Any, dims: Sequence[builtins.int] = ()) -> Tensor:
        axes = [axis_of(dim, self.ndim) for dim in whole_numbers(listed or (dims,))]
        expect(len(set(axes)) == len(axes), "each dimension at most once", listed or dims)
        steps = tuple(-1 if axis in axes else 1 for axis in range(self.ndim))
        starts = tuple(max(size - 1, 0) if axis in axes else 0 for axis, size in enumerate(self.shape))
        return views.SliceView(starts, steps, self.shape, self.shape).read(self)

    def contiguous(self) -> Tensor:
        """Returns this tensor if PyTorch would hold it in row-major order, and otherwise a copy."""
        if self._view is None and not self._is_permuted:
            return self
        if is_contiguous := self._is_contiguous():
            return self
        copy = self._contiguous_copy()
        return self._as_possible_view(copy) if is_contiguous is None else copy

    def _contiguous_copy(self) -> Tensor:
        copy = self.clone()
        copy._is_permuted = False
        return copy

    def __getitem__(self, index: Any) -> Tensor:
        return subscripts.get(self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        subscripts.put(self, index, value)

    def __len__(self) -> builtins.int:
        if not self.shape:
            raise UnsupportedTypeError("a scalar tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    # Copies and conversions

    def clone(self) -> Tensor:
        return apply(pointwise.cast, (self,), (self._held.spec.dtype,))

    def detach(self) -> Tensor:
        """Returns an alias with no history. Use `detach().clone()` for a value that stays as it is."""
        alias = Tensor(self._storage)
        alias._alias(self)
        return alias

    @property
    def data(self) -> Tensor:
        """Reads as `detach()`. Assigning makes this tensor an alias of another, or a copy of an array."""
        alias = self.detach()
        alias._memory.has_data_alias = True
        return alias

    @data.setter
    def data(self, value: Any) -> None:
        # PyTorch keeps the old value for the operation that made this tensor, and for some that read it.
        self._shared_memory().invalidate_saved(after=-1 if self._node is None else self._node.version)
        rebind(self, value if isinstance(value, Tensor) else self._like(value))
        self._shared_memory().has_data_alias = True

    def to(self, device: Any = None, dtype: Any = None, non_blocking: builtins.bool = False) -> Tensor:
        """Returns this tensor on a device, in a dtype, or both. Gradients flow back through either.

        Copies to a GPU are queued in order, so `non_blocking` holds whenever it safely can.
        """
        device, dtype = device_and_dtype(device, dtype)
        source = self._storage
        if dtype not in (None, source.spec.dtype) and (device is None or dtype != FLOAT64):
            return apply(pointwise.cast, (self,), (dtype,)).to(device)
        if device is None or get_backend(device) is source.backend:
            return self if dtype in (None, source.spec.dtype) else self.to(dtype=dtype)
        node = device_copy_node(self) if self._requires_grad and context.grad_enabled else None
        moved = Tensor(Storage.from_array(source.to_array(), device), node)
        moved._is_permuted = self._is_permuted
        return moved.to(dtype=dtype)

    def type(self, dtype: Any) -> Tensor:
        return self.to(dtype=dtype)

    def cpu(self) -> Tensor:
        return self if self.device in ("cpu", "numpy") else self.to("cpu")

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __float__(self) -> builtins.float:
        return float(self.item())

    def __int__(self) -> builtins.int:
        return int(self.item())

    def __index__(self) -> builtins.int:
        if self._held.spec.dtype in FLOATS or self.numel() != 1:
            raise UnsupportedTypeError("only a tensor with one integer can be an index")
        return int(self)

    def __bool__(self) -> builtins.bool:
        return bool(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if not self.shape else format(str(self), spec)

    def float(self) -> Tensor:
        return self.to(dtype=FLOAT32)

    def half(self) -> Tensor:
        return self.to(dtype="float16")

    def bfloat16(self) -> Tensor:
        return self.to(dtype="bfloat16")

    def double(self) -> Tensor:
        return self.to(dtype=FLOAT64)

    def int(self) -> Tensor:
        return self.to(dtype=INT32)

    def long(self) -> Tensor:
        return self.to(dtype=INT64)

    def bool(self) -> Tensor:
        return self.to(dtype=BOOL)


TensorBase.plain_type = Tensor

# Python's message for a wrong argument names the function, so those from a factory get their method's name.
for _name, _method in vars(Tensor).items():
    if "<locals>" in getattr(_method, "__qualname__", ""):
        _method.__name__, _method.__qualname__ = _name, f"Tensor.{_name}"


def device_and_dtype(device: Any, dtype: Any) -> tuple[Any, str | None]:
    """Parses the arguments of `to`, whose first may be a dtype, or a tensor to take both from."""
    if isinstance(device, Tensor):
        device, dtype = device.device, device.dtype
    elif isinstance(device, type | np.dtype | attributes.dtype):
        device, dtype = None, device
    return device, None if dtype is None else dtype_name(dtype)
