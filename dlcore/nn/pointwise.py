"""Activations that users write."""

from collections.abc import Callable
from functools import partial
from typing import Any

from dlcore.nn import activation
from dlcore.nn.arguments import check
from dlcore.nn.module import Module
from dlcore.ops import symbolic
from dlcore.ops.rules import pointwise
from dlcore.ops.tensor import Tensor

# The operations of a saved function. These names are part of the file format: add to them, but change none.
RULES = {
    "absolute": pointwise.absolute,
    "add": pointwise.add,
    "clamp": pointwise.clamp,
    "clamp_by_tensors": pointwise.clamp_by_tensors,
    "clamp_max": pointwise.clamp_max,
    "clamp_min": pointwise.clamp_min,
    "cube": pointwise.cube,
    "detached": symbolic.detached,
    "deviation": pointwise.std,
    "divide": pointwise.divide,
    "elu": activation._elu,
    "equal": pointwise.equal,
    "exp": pointwise.exp,
    "expm1": pointwise.expm1,
    "floor_divide": pointwise.floor_divide,
    "fourth_power": pointwise.fourth_power,
    "gelu": activation._gelu,
    "gelu_by_tanh": activation._gelu_by_tanh,
    "leaky_relu": activation._leaky_relu,
    "less": pointwise.less,
    "less_equal": pointwise.less_equal,
    "log": pointwise.log,
    "log1p": pointwise.log1p,
    "logical_and": pointwise.logical_and,
    "logical_not": pointwise.logical_not,
    "logical_or": pointwise.logical_or,
    "maximum": pointwise.maximum,
    "minimum": pointwise.minimum,
    "multiply": pointwise.multiply,
    "nearest_whole": pointwise.round_half_even,
    "negate": pointwise.negate,
    "not_equal": pointwise.not_equal,
    "power": pointwise.power,
    "relu": pointwise.relu,
    "remainder": pointwise.remainder,
    "select": pointwise.select,
    "sigmoid": pointwise.sigmoid,
    "silu": activation._silu,
    "softplus": activation._softplus,
    "softsign": activation._softsign,
    "sqrt": pointwise.sqrt,
    "square": pointwise.square,
    "subtract": pointwise.subtract,
    "tanh": pointwise.tanh,
}


class Pointwise(Module):
    """An activation of your own: a function of tensors that treats each element by itself.

    It becomes one kernel, and its gradient another, on any device. It may use arithmetic, comparisons,
    `dl.where`, pointwise methods such as `x.exp()`, other activations, numbers, and tensors that broadcast.
    The class also works as a decorator. A function of one tensor is saved as its steps, and loads with no
    code. A model with any other is loaded with `into=`.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        is_function = callable(function) and not isinstance(function, type)
        check("Pointwise", "function", function, is_function, "a function, such as lambda x: x * x.sigmoid()")
        self.function: Callable[..., Any] | str = function  # In a loaded model, its steps.

    @property
    def _dlcore_calls_users_code(self) -> bool:  # type: ignore[override]
        return callable(self.function)

    def _callable(self) -> Callable[..., Any]:
        function = self.function
        return function if callable(function) else partial(symbolic.from_text, str(function), RULES)

    def forward(self, *inputs: Any) -> Tensor:
        return symbolic.apply_function(self._callable(), *inputs)

    def _dlcore_code_as_settings(self) -> dict[str, Any] | None:
        steps = symbolic.as_text(self._callable(), RULES)
        return None if steps is None or super()._dlcore_code_as_settings() is None else {"function": steps}

    def extra_repr(self) -> str:
        if isinstance(self.function, str):
            return repr(self.function)
        return getattr(self.function, "__name__", type(self.function).__name__)
