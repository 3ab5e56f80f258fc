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

# What a saved function can be made of. Files hold these names, so a rule keeps its own.
RULES = {
    name.lstrip("_"): rule
    for family in (pointwise, symbolic, activation)
    for name, rule in vars(family).items()
    if isinstance(rule, pointwise.PointwiseRule)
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
    def _calls_users_code(self) -> bool:  # type: ignore[override]
        return callable(self.function)

    def _callable(self) -> Callable[..., Any]:
        function = self.function
        return function if callable(function) else partial(symbolic.from_text, str(function), RULES)

    def forward(self, *inputs: Any) -> Tensor:
        return symbolic.apply_function(self._callable(), *inputs)

    def _code_as_settings(self) -> dict[str, Any] | None:
        steps = symbolic.as_text(self._callable(), RULES)
        return None if steps is None or super()._code_as_settings() is None else {"function": steps}

    def extra_repr(self) -> str:
        if isinstance(self.function, str):
            return repr(self.function)
        return getattr(self.function, "__name__", type(self.function).__name__)
