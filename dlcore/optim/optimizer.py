"""Defines the base class of optimizers: parameter groups, state, and the fused update."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np

from dlcore import ranks
from dlcore.backends.base import Backend
from dlcore.compiler.claims import with_claim
from dlcore.compiler.jit import Jit, Results
from dlcore.compiler.signals import uninterrupted
from dlcore.compiler.storage import RuntimeScalar, Storage, next_version
from dlcore.compiler.tracer import Tracer
from dlcore.context import context
from dlcore.errors import UsageError
from dlcore.ir import build
from dlcore.ir.dtypes import INT64
from dlcore.ir.formula import Expr
from dlcore.ir.graph import Spec, Value
from dlcore.nn.arguments import check
from dlcore.nn.parameter import zero_grads
from dlcore.ops.core import apply
from dlcore.ops.functions import tensor
from dlcore.ops.grad_mode import enable_grad, no_grad
from dlcore.ops.rules import Result, expect
from dlcore.ops.tensor import Tensor
from dlcore.optim.bounds import BoundRule
from dlcore.optim.scheduled_rates import ScheduledRate, with_base_rates

_NOT_SHARED = (
    "a hand-written loop is not shared among the ranks, so each of them runs all of it: "
    "call Trainer.step or Trainer.fit to share the work"
)

type Group = dict[str, Any]
# (parameter, gradient, step count from 1, *state, *numbers, *switches) -> (new parameter, *new state)
type Update = Callable[..., Sequence[Expr]]


class Recipe(NamedTuple):
    """Describes how one group is updated: a formula, the state that it keeps, and its settings.

    `numbers` are run-time scalars, which may change between steps for free. A change of `switches` compiles
    another program.
    """

    update: Update
    state: tuple[str, ...]
    numbers: Sequence[float]
    switches: tuple[bool, ...] = ()
    growth: BoundRule | None = None  # Without it, a `Trainer` checks each update's results on the device.


class _Reading(NamedTuple):
    """Caches a group's settings as last read, with the recipe and the run-time scalars made from them."""

    settings: Group  # a deep copy of the entries that have defaults
    others: Group  # the rest, which may be any objects, and so are compared by identity
    rate_factor: float
    recipe: Recipe
    numbers: list[RuntimeScalar]

    def matches(self, group: Group) -> bool:
        for name, value in self.others.items():
            if group.get(name, self) is not value:
                return False
        return len(group) == len(self.settings) + len(self.others) and self.settings.items() <= group.items()


class Optimizer:
    """Holds `param_groups` and `state` as PyTorch does. Both may be changed between steps.

    A subclass defines `recipe`, which is fused into the compiled step, or `step`, as in PyTorch.
    """

    def __init__(self, params: Iterable[Any], defaults: Group) -> None:
        is_list = isinstance(params, Iterable) and not isinstance(params, Tensor)
        check(type(self).__name__, "params", type(params), is_list, "a list, such as model.parameters()")
        self.defaults = defaults
        self.param_groups: list[Group] = []
        self.state = defaultdict(dict)
        self._readings: list[_Reading] = []
        self._jit = Jit()
        # Cached programs hold the state's storage and the run-time scalars. This changes when those do.
        self._version = next_version()
        self._recorded_state: list[Storage | None] = []
        listed = list(params)
        check(type(self).__name__, "params", listed, listed, "at least one parameter")
        for group in listed if isinstance(listed[0], Mapping) else [{"params": listed}]:
            self.add_param_group(group)

    def check_group(self, group: Group) -> None:
        """Raises if a setting is wrong."""

    def recipe(self, group: Group, lr: float) -> Recipe:
        raise NotImplementedError(f"{type(self).__name__} defines neither recipe nor step")

    def initial_state(self, param: Tensor, name: str) -> np.ndarray:
        return np.zeros(() if name == "step" else param.shape, param.dtype)

    @property
    def state(self) -> dict[Tensor, dict[str, Any]]:
        """Each parameter's state by name, such as its "momentum_buffer"."""
        self._await_update()
        return vars(self)["state"]

    @state.setter
    def state(self, state: dict[Tensor, dict[str, Any]]) -> None:
        self._await_update()
        vars(self)["state"] = state

    @property
    def has_own_step(self) -> bool:
        return type(self).step is not Optimizer.step or "step" in self.__dict__

    def parameters(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Adds a dict of "params", any settings that differ from the defaults, and any keys of your own."""
        self._await_update()
        name, given = type(self).__name__, param_group.get("params")
        check(name, "each group", param_group, given is not None, 'a dict with "params"')
        params = [given] if isinstance(given, Tensor) else list(given or ())
        seen = set(self.parameters())
        for param in params:
            is_leaf = isinstance(param, Tensor) and param.is_leaf
            check(name, "each parameter", type(param), is_leaf, "a leaf tensor")
            if param in seen:
                raise UsageError(f"{name} was given one parameter, of shape {param.shape}, twice")
            seen.add(param)
        for key, value in param_group.items():
            if key not in ("params", *self.defaults) and not isinstance(value, str):
                meant = _misspelt_setting(str(key), self.defaults)
                check(name, "a group's key", key, not meant, f"{meant!r}, or a name unlike any setting")
        group = {**self.defaults, **param_group, "params": params}
        self.check_group(group)
        self.param_groups.append(group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        zero_grads(self.parameters(), set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient and is not frozen."""
        if ranks.job():
            warnings.warn(_NOT_SHARED, stacklevel=1)  # From one place, so that it shows once.
        loss = None
        if closure is not None:
            with enable_grad():
                loss = closure()
        if (tracer := context.tracer) is not None and tracer.is_transparent:
            self._trace_update(tracer)
        else:
            uninterrupted(with_claim, True, Optimizer.parameters, self, self._update_from_grads)
        return loss

    def _update_from_grads(self) -> None:
        key, grads = self.refresh(1.0), _grads_of(self.parameters())
        for backend in {param._held.backend for param in grads}:
            self._update_on(backend, {p: g for p, g in grads.items() if p._held.backend is backend}, key)

    def _update_on(self, backend: Backend, grads: dict[Tensor, Tensor], settings: Hashable) -> None:
        key, given = (settings, *(p._storage for p in grads)), [grad._storage for grad in grads.values()]
        if (replay := self._jit.replay(key)) and all(
            s.backend is backend and s.ready() is not None for s in given
        ):
            replay(given)
            return

        def update() -> Results:
            self.record_update(grads)
            return [], None

        self._jit.forget_replays()  # They would keep outdated state alive.
        # The key alone guards the replay. The program is cached without it, so it outlives a parameter's
        # storage.
        self._jit.run(
            self._jit.tracer(backend, always_compiles=True), update, given, key, lambda: True, is_keyed=False
        )

    def _trace_update(self, tracer: Tracer) -> None:
        """Adds the update to a compiled function's trace, as deferred work where it can."""
        key: list[Hashable] = [self.refresh(1.0)]
        params = self.parameters()
        if any(
            p._held.backend is not tracer.backend and not tracer.takes_device(p._held.backend) for p in params
        ):
            tracer.run_deferred()
            self._update_from_grads()
            return
        state = [x for entries in self.state.values() for x in entries.values() if type(x) is Tensor]
        grads = [p._grad for p in params if p._grad is not None]
        can_defer = tracer.repeatable and tracer.are_state([*params, *state])
        if not can_defer or any(grad._view for grad in grads):
            tracer.run_deferred()
            self.record_update(_grads_of(params))
            return
        for p in params:
            key += (
                tracer.slot_of(p._held),
                p._grad is not None and (tracer.slot_of(p._grad._held),),
                p._requires_grad,
            )
        groups = [list(group["params"]) for group in self.param_groups]  # They may change before it runs.
        deferred = tracer.defer(lambda: self.record_update(_grads_of(params), groups), tuple(key))
        deferred.state.update([self], params, grads, state)

    def _await_update(self) -> None:
        if (tracer := context.tracer) is not None and tracer.deferred and self in tracer.deferred.state:
            tracer.run_deferred()

    def step_with(self, grads: Mapping[Tensor, Tensor], rate_factor: float) -> None:
        """Calls `step` as a hand-written loop would, with these gradients and every rate scaled."""
        scaled = [(group, group["lr"]) for group in self.param_groups if rate_factor != 1]
        try:
            for param in self.parameters():
                param.grad = grads.get(param)
            for group, rate in scaled:
                group["lr"] = rate * rate_factor
            with ranks.alone():  # The gradients are the whole batch's already.
                self.step()
        finally:
            for group, rate in scaled:
                group["lr"] = rate
            self.zero_grad()

    def refresh(self, rate_factor: float) -> Hashable:
        """Reads the groups' settings for the next update, and returns the cache key of that update."""
        groups, readings, state = self.param_groups, self._readings, self._state_storage()
        if len(readings) != len(groups):
            readings = self._readings = [self._read(group, rate_factor, None) for group in groups]
        if state != self._recorded_state:
            self._recorded_state, self._version = state, next_version()
        key: list[Hashable] = []
        for place, (group, reading) in enumerate(zip(groups, readings, strict=True)):
            if reading.rate_factor != rate_factor or not reading.matches(group):
                reading = readings[place] = self._read(group, rate_factor, reading)
            key += reading.recipe.update, reading.recipe.switches, *map(id, group["params"])
        return self._version, *key

    def _read(self, group: Group, rate_factor: float, last: _Reading | None) -> _Reading:
        if last is not None and last.matches(group):
            settings, others = last.settings, last.others
        else:
            self.check_group(group)
            settings = deepcopy({name: group[name] for name in self.defaults})
            others = {name: value for name, value in group.items() if name not in settings}
        recipe = self.recipe(group, group["lr"] * rate_factor)
        if last is not None and len(last.numbers) == len(recipe.numbers):
            numbers = last.numbers
        else:
            numbers, self._version = [RuntimeScalar(0.0) for _ in recipe.numbers], next_version()
        for live, number in zip(numbers, recipe.numbers, strict=True):
            live.value = float(number)
        return _Reading(settings, others, rate_factor, recipe, numbers)

    def _state_storage(self) -> list[Storage | None]:
        """Returns the storage of each state tensor, ignoring writes that the tracer is holding back."""
        values = [value for state in self.state.values() for value in state.values()]
        if (tracer := context.tracer) is not None and tracer.is_transparent and tracer.writes:
            return [tracer.writes.get(x, x._held) if isinstance(x, Tensor) else None for x in values]
        return [
            x._held if type(x) is Tensor and x._view is None else getattr(x, "_storage", None) for x in values
        ]

    def record_update(self, grads: Mapping[Tensor, Tensor], groups: list[list[Tensor]] | None = None) -> None:
        """Records the next values of the parameters in `grads`, and of their state. Call `refresh` first."""
        groups = groups or [group["params"] for group in self.param_groups]
        tables = [
            [(p, *self._state_of(p, reading.recipe.state), grads[p]) for p in params if p in grads]
            for params, reading in zip(groups, self._readings, strict=True)
        ]
        self._recorded_state = self._state_storage()
        for table, (*_, recipe, numbers) in zip(tables, self._readings, strict=True):
            # A later step in this trace may change the run-time scalars, so pass their present values.
            is_early = context.tracer.is_transparent and not context.tracer.is_finishing
            for rows in _without_aliases(table):
                operands = [
                    *([n.value for n in numbers] if is_early else numbers),
                    *(value for row in rows for value in row),
                ]
                settings = recipe.update, len(numbers), len(rows[0]), recipe.switches
                with no_grad():
                    updated = apply(_update_all, operands, settings)
                for value, new in zip((value for row in rows for value in row[:-1]), updated, strict=True):
                    value._store(new._storage)

    def _state_of(self, param: Tensor, names: tuple[str, ...]) -> list[Tensor]:
        """Returns the parameter's step count and named state, made on first use and kept on its device."""
        state, backend = self.state.setdefault(param, {}), param._storage.backend
        for name in ("step", *names):
            old = state.get(name)
            spec = Spec((), INT64) if name == "step" else param._storage.spec
            if isinstance(old, Tensor) and old._storage.backend is backend and old._storage.spec == spec:
                continue
            state[name] = tensor(self.initial_state(param, name) if old is None else old, spec.dtype, backend)
            if old is not None:
                self._version = next_version()
            if context.tracer is not None:
                context.tracer.adopt(state[name])
        return [state[name] for name in ("step", *names)]

    def state_dict(self) -> dict[str, Any]:
        """Returns the settings and read-only copies of the state.

        Parameters are numbered in order, as in PyTorch.
        """
        return with_claim(False, Optimizer.parameters, self, self._copy_state)

    def _copy_state(self) -> dict[str, Any]:
        numbers = {param: number for number, param in enumerate(self.parameters())}
        states = {
            number: {
                name: v._read_only_array() if isinstance(v, Tensor) else deepcopy(v)
                for name, v in state.items()
            }
            for param, number in numbers.items()
            if (state := self.state.get(param))
        }
        return {
            # A first step that fails leaves blank state behind, which is the same as none.
            "state": {n: state for n, state in states.items() if self.has_own_step or state.get("step") != 0},
            "param_groups": [
                {**with_base_rates(group), "params": [numbers[p] for p in group["params"]]}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restores this class's `state_dict`, or PyTorch's. On an error, nothing has changed.

        Each group takes the saved group's keys, the user's own included. A setting that was not saved stays.
        """
        self._await_update()
        saved_groups, saved_states = state_dict["param_groups"], state_dict["state"]
        sizes, saved_sizes = ([len(g["params"]) for g in gs] for gs in (self.param_groups, saved_groups))
        expect(sizes == saved_sizes, f"optimizer state for groups of {sizes} parameters", saved_sizes)
        state: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        settings = []
        for group, saved in zip(self.param_groups, saved_groups, strict=True):
            kept = {name: group[name] for name in self.defaults}
            settings.append(kept | self.loaded_group(saved) | {"params": group["params"]})
            self.check_group(settings[-1])
            for param, number in zip(group["params"], saved["params"], strict=True):
                if number in saved_states:
                    state[param] = self._loaded(saved_states[number], param)
        for group, loaded in zip(self.param_groups, settings, strict=True):
            if type(shown := group.get("lr")) is ScheduledRate:  # in a callback; the saved rate is a base
                loaded["lr"] = ScheduledRate(with_base_rates(loaded)["lr"], shown.factor)
            group.clear()
            group.update(loaded)
        self.state = state

    def loaded_group(self, saved: Mapping[str, Any]) -> Group:
        """Returns the entries that a group takes from a saved one."""
        return deepcopy(dict(saved))

    def _loaded(self, saved: Mapping[str, Any], param: Tensor) -> dict[str, Any]:
        if self.has_own_step:
            return {
                name: tensor(v, v.dtype, param.device) if isinstance(v, np.ndarray) else deepcopy(v)
                for name, v in saved.items()
            }
        state = {}
        for name, value in {"step": 1, **saved}.items():  # PyTorch's SGD counts no steps.
            shape, dtype = ((), INT64) if name == "step" else (param.shape, param.dtype)
            state[name] = tensor(value, dtype, param.device)
            expect(
                state[name].shape == shape, f"optimizer state '{name}' of shape {shape}", state[name].shape
            )
        return state


def _grads_of(params: list[Tensor]) -> dict[Tensor, Tensor]:
    return {p: p._grad for p in params if p._grad is not None and p._requires_grad}


def _misspelt_setting(key: str, settings: Iterable[str]) -> str | None:
    """Returns the setting that `key` misspells, or None.

    A name that contains one, as "lr_scale" does, is fine.
    """
    from difflib import get_close_matches  # Seldom needed, so kept out of `import dlcore`.

    spellings = {name: name for name in settings if name not in key}
    if "lr" in spellings:
        spellings["learning_rate"] = "lr"
    close = get_close_matches(key.lower(), spellings, n=1, cutoff=0.87)
    return spellings[close[0]] if close else None


def _without_aliases(rows: list[tuple[Tensor, ...]]) -> Iterable[list[tuple[Tensor, ...]]]:
    """Splits rows into rounds. Parameters that share memory are updated one after another, as in PyTorch."""
    seen, rounds = Counter[object](), defaultdict(list)
    for row in rows:
        holder = row[0]._holder()
        rounds[seen[holder]].append(row)
        seen[holder] += 1
    return rounds.values()


def _update_all(*arguments: Any) -> Result:
    """Builds the update of a whole group.

    Each row of operands is (parameter, step count, *state, gradient).
    """
    *operands, update, number_count, width, switches = arguments
    numbers, results = operands[:number_count], list[Value]()

    def formula(param: Expr, grad: Expr, steps: Expr, *others: Expr) -> Sequence[Expr]:
        return update(
            param, grad, (steps + 1).to(param.dtype), *(x.to(param.dtype) for x in others), *switches
        )

    for first in range(number_count, len(operands), width):
        param, steps, *state, grad = operands[first : first + width]
        new_param, *new_state = build.elementwise_multi(formula, param, grad, steps, *state, *numbers)
        results += [new_param, build.elementwise(lambda steps: steps + 1, steps), *new_state]
    return Result(results[0], extras=results[1:])
