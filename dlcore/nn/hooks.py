"""Stores a module's hooks, and runs them around its `forward`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from dlcore.compiler.jit import Jit
from dlcore.context import context
from dlcore.ops.function import Function
from dlcore.ops.rules import expect
from dlcore.ops.tensor import Tensor


class ForwardHook(NamedTuple):
    function: Callable[..., Any]
    with_kwargs: bool
    always_call: bool = False


class ModuleHooks:
    """Holds one module's four kinds of hook, each by its handle's id and in the order in which they run."""

    def __init__(self) -> None:
        self.before_forward: dict[int, ForwardHook] = {}
        self.after_forward: dict[int, ForwardHook] = {}
        self.before_backward: dict[int, Callable[..., Any]] = {}
        self.after_backward: dict[int, Callable[..., Any]] = {}
        self.jits: dict[int, Jit] = {}  # for each `dl.compile(module)` of it, by that copy's id

    def __bool__(self) -> bool:
        return bool(self.before_forward or self.after_forward or self.before_backward or self.after_backward)

    def call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls the module's `forward` between its hooks, through its `Jit` if it is a compiled module."""
        if (
            (jit := self.jits.get(id(module))) is not None
            and jit.owner() is module
            and context.tracer is None
        ):
            return jit.call(lambda: module(*args, **kwargs))
        output, waiting = None, list(self.after_forward.values())
        try:
            for hook in list(self.before_forward.values()):
                args, kwargs = _replaced_arguments(hook, module, args, kwargs)
            taps = _BackwardTaps(self, module) if self.before_backward or self.after_backward else None
            args = taps.at_inputs(args) if taps else args
            output = module.forward(*args, **kwargs)
            while waiting:
                output = _replaced_output(waiting.pop(0), module, args, kwargs, output)
        except Exception:
            for hook in waiting:
                if hook.always_call:
                    _replaced_output(hook, module, args, kwargs, output)
            raise
        return taps.at_outputs(output) if taps else output


def hooks_of(module: Any) -> ModuleHooks:
    """Returns a module's hooks, for adding one. The assignment tells the module's guards of the change."""
    hooks = module._dlcore_hooks = ModuleHooks() if module._dlcore_hooks is None else module._dlcore_hooks
    hooks.jits = {key: jit for key, jit in hooks.jits.items() if jit.owner() is not None}
    return hooks


def _replaced_arguments(hook: ForwardHook, module: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    if not hook.with_kwargs:
        new = hook.function(module, args)
        return (args if new is None else new if isinstance(new, tuple) else (new,)), kwargs
    new = hook.function(module, args, kwargs)
    is_pair = isinstance(new, tuple) and len(new) == 2
    expect(new is None or is_pair, "a hook with_kwargs to return None or (args, kwargs)", type(new).__name__)
    return new or (args, kwargs)


def _replaced_output(hook: ForwardHook, module: Any, args: Any, kwargs: Any, output: Any) -> Any:
    new = (
        hook.function(module, args, kwargs, output)
        if hook.with_kwargs
        else hook.function(module, args, output)
    )
    return output if new is None else new


class _Tap(Function):
    """Passes tensors through unchanged, and their gradients through one callback together."""

    @staticmethod
    def forward(ctx: Any, see: Callable[..., Any], *tensors: Tensor) -> Any:
        ctx.see = see
        ctx.set_materialize_grads(False)
        return tuple(x.clone() for x in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return None, *ctx.see(grads)


def _tapped(values: tuple[Any, ...], see: Callable[[tuple[Any, ...]], Any]) -> tuple[Any, ...] | None:
    """Returns `values` with their gradients routed through `see`, or None if none requires a gradient."""
    places = [place for place, x in enumerate(values) if isinstance(x, Tensor) and x.requires_grad]
    if not places or not context.grad_enabled:
        return None
    count = len(values)

    def spread(grads: tuple[Any, ...]) -> list[Any]:
        by_place = dict(zip(places, grads, strict=True))
        replaced = see(tuple(map(by_place.get, range(count))))
        return [replaced[place] for place in places]

    tapped = dict(zip(places, _Tap.apply(spread, *(values[place] for place in places)), strict=True))
    return tuple(tapped.get(place, x) for place, x in enumerate(values))


class _BackwardTaps:
    """Runs the backward hooks of one call of a module, when gradients reach its outputs and its inputs."""

    def __init__(self, hooks: ModuleHooks, module: Any) -> None:
        self._before, self._after = list(hooks.before_backward.values()), list(hooks.after_backward.values())
        self._module = module
        self._grad_output: tuple[Any, ...] | None = None
        self._input_count, self._has_tracked_input = 0, False

    def at_inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        tapped = _tapped(args, self._see_inputs)
        self._input_count, self._has_tracked_input = len(args), tapped is not None
        return tapped or args

    def at_outputs(self, output: Any) -> Any:
        is_tuple = isinstance(output, tuple)
        expected = "a module with backward hooks to return a tensor or a tuple"
        expect(is_tuple or isinstance(output, Tensor), expected, type(output).__name__)
        tapped = _tapped(output if is_tuple else (output,), self._see_outputs)
        if tapped is None:
            return output
        return getattr(output, "_make", tuple)(tapped) if is_tuple else tapped[0]

    def _see_outputs(self, grads: tuple[Any, ...]) -> tuple[Any, ...]:
        for hook in self._before:
            grads = _replaced_grads(hook(self._module, grads), grads)
        self._grad_output = grads
        if not self._has_tracked_input:
            self._see_inputs((None,) * self._input_count)
        return grads

    def _see_inputs(self, grads: tuple[Any, ...]) -> tuple[Any, ...]:
        grad_output, self._grad_output = self._grad_output, None
        for hook in self._after if grad_output is not None else ():  # A second derivative skips the outputs.
            grads = _replaced_grads(hook(self._module, grads, grad_output), grads)
        return grads


def _replaced_grads(new: Any, old: tuple[Any, ...]) -> tuple[Any, ...]:
    is_valid = new is None or (isinstance(new, tuple | list) and len(new) == len(old))
    expect(is_valid, f"a backward hook to return None or a tuple of {len(old)} gradients", type(new).__name__)
    return old if new is None else tuple(new)
