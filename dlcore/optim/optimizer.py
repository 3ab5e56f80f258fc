"""What all optimizers share: parameter groups, state, and applying a formula to each parameter."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dlcore.errors import UsageError
from dlcore.ir import build
from dlcore.ir.formula import Expr
from dlcore.ir.graph import Value
from dlcore.nn.arguments import check
from dlcore.ops.autograd import enable_grad, no_grad
from dlcore.ops.core import apply
from dlcore.ops.functions import tensor, zeros_like
from dlcore.ops.rules import Result, expect
from dlcore.ops.tensor import Tensor
from dlcore.program.plan import PlanCache
from dlcore.program.storage import Live, next_stamp
from dlcore.program.tape import Tape

Group = dict[str, Any]
# (parameter, gradient, step count from 1, *state, *numbers, *switches) -> (new parameter, *new state)
Update = Callable[..., Sequence[Expr]]


class Recipe:
    """How one group is updated: a formula, the state it keeps, and its settings.

    `numbers` may change between steps for free. A change of `switches` compiles another program.
    """

    __slots__ = ("numbers", "state", "switches", "update")

    def __init__(
        self, update: Update, state: tuple[str, ...], numbers: Sequence[float], *switches: bool
    ) -> None:
        self.update, self.state, self.numbers, self.switches = update, state, numbers, switches


class Optimizer:
    """Holds `param_groups` and `state` as PyTorch does. A group's settings may be changed between steps."""

    def __init__(self, params: Iterable[Any], defaults: Group) -> None:
        check(type(self).__name__, "params", params, not isinstance(params, Tensor), "a list of parameters")
        self.defaults = defaults
        self.param_groups: list[Group] = []
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        self._numbers: list[list[Live]] = []
        self._checked: list[Group] = []
        self._plans, self._state_version = PlanCache(), 0
        listed = list(params)
        check(type(self).__name__, "params", listed, listed, "at least one parameter")
        for group in listed if isinstance(listed[0], Mapping) else [{"params": listed}]:
            self.add_param_group(group)

    def check_group(self, group: Group) -> None:
        raise NotImplementedError

    def recipe(self, group: Group, lr: float) -> Recipe:
        raise NotImplementedError

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        name, given = type(self).__name__, param_group.get("params")
        check(name, "each group", param_group, given is not None, 'a dict with "params"')
        params = [given] if isinstance(given, Tensor) else list(given or ())
        seen = {param for group in self.param_groups for param in group["params"]}
        for param in params:
            check(
                name,
                "each parameter",
                type(param),
                isinstance(param, Tensor) and param.is_leaf,
                "a leaf tensor",
            )
            if param in seen:
                raise UsageError(f"{name} was given one parameter, of shape {param.shape}, twice")
            seen.add(param)
        for key, value in param_group.items():
            # PyTorch lets a group carry labels; a number under an unknown name is a misspelt setting.
            known = key == "params" or key in self.defaults or isinstance(value, str)
            check(name, "a group's setting", key, known, f"one of {', '.join(self.defaults)}")
        group = {**self.defaults, **param_group, "params": params}
        self.check_group(group)
        self.param_groups.append(group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            for param in group["params"]:
                param._grad = None if set_to_none or param._grad is None else zeros_like(param)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient and is not frozen."""
        with enable_grad():
            loss = closure() if closure else None
        self.refresh(1.0)
        params = [param for group in self.param_groups for param in group["params"]]
        grads = {param: param._grad for param in params if param._grad is not None and param._requires_grad}
        for backend in {param._storage.backend for param in grads}:
            with Tape(backend, self._plans) as tape:
                self.record_update({p: grad for p, grad in grads.items() if p._storage.backend is backend})
                tape.finish()
        return loss

    def refresh(self, rate_factor: float) -> Hashable:
        """Reads the groups' settings for the next update. Returns all that decides what it records."""
        groups = self.param_groups
        if len(self._numbers) != len(groups):
            self._numbers, self._checked = [[] for _ in groups], [{} for _ in groups]
            self._state_version = next_stamp()
        key: list[Hashable] = [self, self._state_version]
        for group, lives, checked in zip(groups, self._numbers, self._checked, strict=True):
            if any(checked.get(name) != group[name] for name in self.defaults):
                self.check_group(group)
                checked.update(group)
            recipe = self.recipe(group, group["lr"] * rate_factor)
            if not lives:
                lives += [Live(0.0) for _ in recipe.numbers]
            for live, number in zip(lives, recipe.numbers, strict=True):
                live.value = float(number)
            key += recipe.switches, *map(id, group["params"])
        return tuple(key)

    def record_update(self, grads: Mapping[Tensor, Tensor]) -> None:
        """Gives the parameters in `grads`, and their state, their next values. Call `refresh` first."""
        for group, numbers in zip(self.param_groups, self._numbers, strict=True):
            recipe = self.recipe(group, group["lr"])
            rows = [
                (param, *self._state_of(param, recipe.state), grads[param])
                for param in group["params"]
                if param in grads
            ]
            if rows:
                settings = recipe.update, len(numbers), len(rows[0]), recipe.switches
                with no_grad():
                    updated = apply(
                        _update_all, [*numbers, *(value for row in rows for value in row)], settings
                    )
                for value, new in zip((value for row in rows for value in row[:-1]), updated, strict=True):
                    value._store(new._storage)

    def _state_of(self, param: Tensor, names: tuple[str, ...]) -> list[Tensor]:
        """The parameter's own step count and the named arrays, made on first use and kept on its device."""
        state, backend = self.state.setdefault(param, {}), param._storage.backend
        for name in ("step", *names):
            old = state.get(name)
            if (
                old is None
                or old._storage.backend is not backend
                or (name != "step" and old.dtype != param.dtype)
            ):
                blank = np.int64(0) if name == "step" else np.zeros(param.shape, param.dtype)
                state[name] = tensor(blank if old is None else old.numpy(), blank.dtype, backend)
                state[
                    name
                ]._storage.stamp = -1  # It counts as older than the step, so it is updated in place.
        return [state[name] for name in ("step", *names)]

    def state_dict(self) -> dict[str, Any]:
        """The settings and copies of the state, laid out as in PyTorch: parameters are numbered in order."""
        numbers = {
            param: i for i, param in enumerate(p for group in self.param_groups for p in group["params"])
        }
        return {
            "state": {
                numbers[p]: {k: v.numpy() for k, v in state.items()} for p, state in self.state.items()
            },
            "param_groups": [
                {**group, "params": [numbers[p] for p in group["params"]]} for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        saved_groups = state_dict["param_groups"]
        sizes, saved_sizes = (
            [len(group["params"]) for group in groups] for groups in (self.param_groups, saved_groups)
        )
        expect(sizes == saved_sizes, f"optimizer state for groups of {sizes} parameters", saved_sizes)
        state, settings = {}, []
        for group, saved in zip(self.param_groups, saved_groups, strict=True):
            settings.append({name: saved.get(name, group[name]) for name in self.defaults})
            self.check_group(settings[-1])
            for param, number in zip(group["params"], saved["params"], strict=True):
                if number in state_dict["state"]:
                    state[param] = {k: _loaded(k, v, param) for k, v in state_dict["state"][number].items()}
        for group, loaded in zip(self.param_groups, settings, strict=True):
            group.update(loaded)
        self.state, self._state_version = state, next_stamp()


def _loaded(name: str, saved: Any, param: Tensor) -> Tensor:
    shape, dtype = ((), np.int64) if name == "step" else (param.shape, param.dtype)
    expect(np.shape(saved) == shape, f"optimizer state '{name}' of shape {shape}", np.shape(saved))
    return tensor(np.asarray(saved), dtype, param.device)


def _update_all(*arguments: Any) -> Result:
    """The rule for a whole group. Each row of operands is (parameter, step count, *state, gradient)."""
    *operands, update, number_count, width, switches = arguments
    numbers, results = operands[:number_count], list[Value]()

    def formula(param: Expr, grad: Expr, steps: Expr, *others: Expr) -> Sequence[Expr]:
        return update(
            param, grad, (steps + 1).to(param.dtype), *(x.to(param.dtype) for x in others), *switches
        )

    for first in range(number_count, len(operands), width):
        param, steps, *state, grad = operands[first : first + width]
        new_param, *new_state = build.maps(formula, param, grad, steps, *state, *numbers)
        results += [new_param, build.map1(lambda steps: steps + 1, steps), *new_state]
    return Result(results[0], extras=results[1:])
