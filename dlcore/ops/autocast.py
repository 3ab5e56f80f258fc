"""Defines `autocast`, which gives mixed precision to hand-written loops."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

from dlcore.backends.base import Backend
from dlcore.compiler.passes.autocast import confirm_precision
from dlcore.context import context
from dlcore.ir.dtypes import NARROW_FLOATS
from dlcore.ops.attributes import DTYPES
from dlcore.ops.conversion import dtype_name
from dlcore.ops.rules import expect

_DEVICE_TYPES = None, "cpu", "numpy", "cuda"


class Policy(NamedTuple):
    """Describes what autocast does on one kind of device."""

    dtype: str  # of matrix products and convolutions
    # PyTorch runs fewer operations in float32 for "cpu" than for "cuda".
    has_cpu_lists: bool


def policy_on(backend: Backend) -> Policy | None:
    """Returns the policy for a backend's tensors, or None where autocast is off."""
    policy = context.autocast and context.autocast[backend.gpu_index is not None]
    if policy:
        confirm_precision(policy.dtype, backend)
    return policy or None


class autocast:
    """Runs matrix products and convolutions in a narrow float, in a `with` block or a decorated function.

    Results have the dtypes that PyTorch's autocast gives them: products and convolutions give `dtype`, losses
    give float32, and most other operations follow their operands. Parameters and their gradients keep their
    own dtype, and a backward pass computes as its forward pass did, wherever it runs.

    Args:
        device_type: "cuda" or "cpu" affects only tensors there, and follows PyTorch's lists of operations for
            that device. None affects every tensor, and follows the lists for "cuda".
        dtype: `dlcore.bfloat16` or `dlcore.float16`.
        enabled: False turns autocast off inside an outer block.
        cache_enabled: Accepted as in PyTorch, where it changes no result. No cast of a weight is kept.
    """

    def __init__(
        self,
        device_type: str | None = None,
        dtype: Any = DTYPES["bfloat16"],
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        expect(device_type in _DEVICE_TYPES, 'the device_type "cpu", "cuda" or None', repr(device_type))
        if dtype is None:  # PyTorch's default.
            dtype = "float16" if device_type == "cuda" else "bfloat16"
        name = dtype_name(dtype)
        expect(not enabled or name in NARROW_FLOATS, "bfloat16 or float16 to autocast to", name)
        self._policy = Policy(name, device_type in ("cpu", "numpy")) if enabled else None
        self._applies = device_type != "cuda", device_type in (None, "cuda")
        self._outer: list[Any] = []

    def _policies(self) -> tuple[Policy | None, ...] | None:
        """Returns the policies for the host and for GPUs inside the block, or None if both are off."""
        outer = context.autocast or (None, None)
        inner = tuple(self._policy if new else old for new, old in zip(self._applies, outer, strict=True))
        return inner if any(inner) else None

    def __enter__(self) -> "autocast":
        self._outer.append(context.autocast)
        context.autocast = self._policies()
        return self

    def __exit__(self, *exception: object) -> None:
        context.autocast = self._outer.pop()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def with_autocast(*args: Any, **kwargs: Any) -> Any:
            with context.using(autocast=self._policies()):
                return function(*args, **kwargs)

        return with_autocast
