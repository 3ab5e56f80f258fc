"""Defines `Module`, the base class of every layer and model."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from dlcore.compiler.claims import with_claim
from dlcore.compiler.jit import Jit
from dlcore.compiler.signals import uninterrupted
from dlcore.compiler.storage import Storage, next_version
from dlcore.compiler.tracer import Tracer
from dlcore.context import context
from dlcore.data.preparation import PreparationSlot
from dlcore.errors import Error, UsageError
from dlcore.ir.dtypes import FLOATS, UINT8
from dlcore.nn.guards import JIT, VERSION, has_built_in_forward
from dlcore.nn.hooks import ForwardHook, ModuleHooks, hooks_of
from dlcore.nn.parameter import Parameter, zero_grads
from dlcore.nn.prediction import predict
from dlcore.nn.tree import (
    join_path,
    named_tensors,
    own_buffers,
    own_parameters,
    placement_of,
    saved_tensors,
    tensors_of,
)
from dlcore.ops.conversion import as_array
from dlcore.ops.core import StandIn, choose_backend
from dlcore.ops.functions import tensor
from dlcore.ops.grad_mode import no_grad
from dlcore.ops.hooks import RemovableHandle
from dlcore.ops.rebinding import as_state
from dlcore.ops.rules import expect
from dlcore.ops.tensor import Tensor, device_and_dtype


class KeyReport(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """A layer or a model. Subclasses set parameters and modules as attributes, and define `forward`."""

    # Users may take any name that PyTorch's `Module` lacks. So ours have a prefix, or are public methods
    # that dlcore never calls through an instance.
    _dlcore_training = True
    _dlcore_device: str | None = None  # of a module that has no tensors
    _dlcore_frozen = False
    _dlcore_version = 0  # changes when a tensor, a child or a hook is added, replaced or removed
    _dlcore_hooks: ModuleHooks | None = None
    _dlcore_base: ClassVar[type]  # `Module`
    _dlcore_takes_any_input = False  # whether it only passes its input on
    _dlcore_calls_users_code = False  # if so, it is traced on every call and never replayed
    _buffers: Mapping[str, bool] = {}  # name -> persistent. It is replaced, never mutated.
    # Parameters and children that are None, and keep their place.
    _dlcore_none_members: frozenset[str] = frozenset()
    preparation: Any = PreparationSlot()  # How its data is read. `fit` sets it.

    def forward(self, *inputs: Any, **options: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        tracer = context.tracer
        if tracer is not None:
            outer, tracer.owner = tracer.owner, self
        try:
            for value in inputs:
                if not isinstance(value, Tensor):
                    inputs = tuple(map(partial(as_input, self), inputs))
                    break
            hooks = self._dlcore_hooks
            return self.forward(*inputs, **options) if hooks is None else hooks.call(self, inputs, options)
        except Error as error:
            if error.module is None:
                error.module = self
            if error.module is not self or not error.layer:
                error.layer_path, error.layer = self._dlcore_locate([error.module])[0]
            raise
        finally:
            if tracer is not None:
                tracer.owner = outer

    def _dlcore_from_array(self, array: np.ndarray) -> Tensor | np.ndarray:
        backend, floats = placement_of(self)
        array = as_array(array, floats=floats)
        return tensor(array, floats if array.dtype == UINT8 else array.dtype, backend)

    def __setattr__(self, name: str, value: Any) -> None:
        old = self.__dict__.get(name)
        if isinstance(old, Parameter) and not isinstance(value, Parameter | None):
            raise UsageError(f"expected a Parameter or None for '{name}', got {type(value).__name__}")
        if isinstance(value, Tensor) and (tracer := context.tracer) is not None:
            if value is old:  # after `+=`
                return
            value = _set_in_step(self, tracer, name, value)
        if isinstance(value, Module | Parameter):
            # As in PyTorch, members are ordered by when they became members. Optimizer state relies on it.
            if not isinstance(old, Module | Parameter) and name not in self._dlcore_none_members:
                vars(self).pop(name, None)
        elif isinstance(old, Module | Parameter):
            self._dlcore_none_members |= {name}
        object.__setattr__(self, name, value)
        if isinstance(value, Tensor | Module | ModuleHooks):  # Guards compare other attributes by value.
            self.__dict__[VERSION] = next_version()

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name)
        self.__dict__[VERSION] = next_version()

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Adds state that moves and is saved with the module, but is not trained."""
        expect(
            isinstance(tensor, Tensor | None),
            f"a tensor or None as the buffer '{name}'",
            type(tensor).__name__,
        )
        setattr(self, name, tensor)
        self._buffers = {**self._buffers, name: persistent}

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        setattr(self, name, param)
        if param is None:
            self._dlcore_none_members |= {name}

    def add_module(self, name: str, module: Module) -> None:
        expect(isinstance(module, Module), f"a module as '{name}'", repr(module))
        expect(name and "." not in name, "a module name that is not empty and has no dot", repr(name))
        setattr(self, name, module)

    # Hooks

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Calls `hook(module, args)` before each `forward`. It may return other arguments.

        `with_kwargs` makes it `hook(module, args, kwargs)`, which may return `(args, kwargs)`.
        """
        return RemovableHandle(hooks_of(self).before_forward, ForwardHook(hook, with_kwargs), prepend)

    def register_forward_hook(
        self,
        hook: Callable[..., Any],
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> RemovableHandle:
        """Calls `hook(module, args, output)` after each `forward`. It may return another output.

        `with_kwargs` adds `kwargs` before `output`. With `always_call` it also runs if `forward` raises.
        """
        return RemovableHandle(
            hooks_of(self).after_forward, ForwardHook(hook, with_kwargs, always_call), prepend
        )

    def register_full_backward_pre_hook(
        self, hook: Callable[..., Any], prepend: bool = False
    ) -> RemovableHandle:
        """Calls `hook(module, grad_output)` before each backward pass. It may return another tuple."""
        return RemovableHandle(hooks_of(self).before_backward, hook, prepend)

    def register_full_backward_hook(self, hook: Callable[..., Any], prepend: bool = False) -> RemovableHandle:
        """Calls `hook(module, grad_input, grad_output)` after each backward pass.

        It may return a tuple to replace `grad_input`, which has an entry for each positional argument.
        """
        return RemovableHandle(hooks_of(self).after_backward, hook, prepend)

    # Walking the tree

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return ((name, value) for name, value in list(vars(self).items()) if isinstance(value, Module))

    def named_modules(self, prefix: str = "", remove_duplicate: bool = True) -> Iterator[tuple[str, Module]]:
        pending, seen = [(prefix, self)], set()
        while pending:
            path, module = pending.pop()
            if not (remove_duplicate and id(module) in seen):
                seen.add(id(module))
                yield path, module
                pending += reversed(
                    [(join_path(path, name), child) for name, child in module.named_children()]
                )

    def named_parameters(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Parameter]]:
        return named_tensors(self, own_parameters, prefix, recurse)

    def named_buffers(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
        return named_tensors(self, own_buffers, prefix, recurse)

    def children(self) -> Iterator[Module]:
        return iter({id(child): child for _, child in self.named_children()}.values())

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def apply(self, fn: Callable[[Module], Any]) -> Self:
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def _dlcore_locate(self, modules: Sequence[Module | None]) -> list[tuple[str, str]]:
        """Returns the path and a one-line description of each of `modules`, which are inside this one."""
        paths = {id(module): path for path, module in self.named_modules()}
        return [(paths.get(id(module), ""), _described(module)) for module in modules]

    # Modes

    @property
    def training(self) -> bool:
        overrides = context.training_overrides
        return self._dlcore_training if overrides is None else id(self) in overrides

    @training.setter
    def training(self, mode: bool) -> None:
        overrides = context.training_overrides
        if overrides is None:
            self._dlcore_training = mode
        elif mode:
            overrides[id(self)] = self
        else:
            overrides.pop(id(self), None)

    def train(self, mode: bool = True) -> Self:
        expect(isinstance(mode, bool), "True or False as the training mode", repr(mode))
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def freeze(self) -> Self:
        """Stops all updates. Batch norm uses its running statistics, and keeps them as they are."""
        self.zero_grad()
        return self.requires_grad_(False).apply(lambda module: setattr(module, "_dlcore_frozen", True))

    def unfreeze(self) -> Self:
        return self.requires_grad_(True).apply(lambda module: setattr(module, "_dlcore_frozen", False))

    def zero_grad(self, set_to_none: bool = True) -> None:
        zero_grads(self.parameters(), set_to_none)

    def to(self, device: Any = None, dtype: Any = None) -> Self:
        """Moves parameters and buffers to a device, converts the floating ones to a dtype, or both."""
        device, dtype = device_and_dtype(device, dtype)
        expect(dtype is None or dtype in FLOATS, "a floating dtype for a module", dtype)
        tensors = [*self.parameters(), *self.buffers()]
        tensors += [value.grad for value in tensors if value.grad is not None]
        with no_grad():
            moved = [value.to(device, dtype if value.dtype.kind == "f" else None) for value in tensors]
        _store_all(
            self, [(old, new._storage) for old, new in zip(tensors, moved, strict=True) if new is not old]
        )
        if device is not None:
            self._dlcore_device = choose_backend(device).name
        return self

    def cpu(self) -> Self:
        return self if placement_of(self)[0].name in ("cpu", "numpy") else self.to("cpu")

    def float(self) -> Self:
        return self.to(dtype=np.float32)

    def half(self) -> Self:
        return self.to(dtype="float16")

    def bfloat16(self) -> Self:
        return self.to(dtype="bfloat16")

    def double(self) -> Self:
        return self.to(dtype=np.float64)

    # State

    def state_dict(self) -> dict[str, np.ndarray]:
        """Returns read-only copies of the parameters and buffers, under PyTorch's keys and in its shapes."""
        return with_claim(False, tensors_of, self, _copy_state, self)

    def _dlcore_can_load(self, value: Tensor, shape: tuple[int, ...]) -> bool:
        return value.shape == shape

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> KeyReport:
        """Copies arrays or tensors into the parameters and buffers. On an error, nothing has changed."""
        expect(isinstance(state_dict, Mapping), "a mapping from keys to arrays", type(state_dict).__name__)
        own = {key: (module, value) for key, module, value in saved_tensors(self)}
        # Weights from before PyTorch counted batches, and many converted ones, have no such entry.
        missing = [key for key in own if key not in state_dict and not key.endswith("num_batches_tracked")]
        report = KeyReport(missing, [key for key in state_dict if key not in own])
        if strict and any(report):
            found = [
                f"{kind} {_some(keys)}"
                for kind, keys in zip(("lack", "also have"), report, strict=True)
                if keys
            ]
            raise UsageError(
                f"expected weights for this {type(self).__name__}, but they {' and '.join(found)}"
            )
        loaded = []
        for key, (module, value) in own.items():
            if key in state_dict:
                given = state_dict[key]
                is_foreign = hasattr(given, "detach") and not isinstance(given, Tensor)
                array = as_array(given.detach().cpu() if is_foreign else given, value.dtype)
                expect(
                    module._dlcore_can_load(value, array.shape),
                    f"shape {value.shape} for '{key}'",
                    array.shape,
                )
                loaded.append((value, Storage.from_array(array, value._storage.backend)))
        _store_all(self, loaded)
        return report

    def predict(self, x: Any, batch_size: int = 256, precision: str = "float32") -> Any:
        """Returns the outputs in evaluation mode, as NumPy arrays.

        `x` is an array, a tuple of arrays or a dataset, and runs in batches of `batch_size`. `precision` is
        "float32", "tf32" or "bfloat16", as in `Trainer`.
        """
        jit = self.__dict__.get(JIT)
        # A compiled twin shares these attributes, and a shallow copy has others.
        if jit is None or getattr(jit.owner(), "__dict__", None) is not self.__dict__:
            jit = self.__dict__[JIT] = Jit(self)
        return with_claim(False, tensors_of, self, predict, jit, self, x, batch_size, precision)

    # Description

    def _dlcore_arguments(self) -> dict[str, Any]:
        """Returns the constructor arguments that rebuild this layer, as far as attributes keep them."""
        names = [name for name in _parameters_of(type(self)) if name not in ("device", "dtype")]
        found = {name: vars(self)[name] for name in names if name in vars(self)}
        if isinstance(found.get("bias", False), Tensor | None):
            found["bias"] = found["bias"] is not None
        return found

    def _dlcore_code_as_settings(self) -> dict[str, Any] | None:
        """Returns the settings to save in place of user code, or None if that cannot be saved."""
        hooks = self._dlcore_hooks
        has_forward_hooks = hooks is not None and (hooks.before_forward or hooks.after_forward)
        return None if "forward" in vars(self) or has_forward_hooks else {}

    def extra_repr(self) -> str:
        defaults = _parameters_of(type(self))
        given = {k: v.item() if isinstance(v, np.generic) else v for k, v in self._dlcore_arguments().items()}
        plain = {k: v for k, v in given.items() if isinstance(v, int | float | str | tuple | None)}
        return ", ".join(
            repr(value) if defaults[name] is inspect.Parameter.empty else f"{name}={value!r}"
            for name, value in plain.items()
            if value not in (defaults[name], (defaults[name],) * 2)
        )

    def __repr__(self) -> str:
        children = "".join(
            f"\n({name}): {child!r}".replace("\n", "\n  ") for name, child in self.named_children()
        )
        return f"{type(self).__name__}({self.extra_repr()}{children}{chr(10) if children else ''})"


Module._dlcore_base = Module


def as_input(module: Module, value: Any) -> Any:
    """Converts an array argument to a tensor. Other types are refused, unless `forward` is the user's own."""
    if isinstance(value, np.ndarray):
        return module._dlcore_from_array(value)
    if (
        isinstance(value, Tensor | StandIn)
        or module._dlcore_takes_any_input
        or not has_built_in_forward(module)
    ):
        return value
    kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
    got = None if value is None else f"a {kind}"
    raise UsageError(f"expected a dlcore tensor or a NumPy array as input, got {got}")


def _set_in_step(module: Module, tracer: Tracer, name: str, value: Tensor) -> Tensor:
    """Returns the tensor to assign to `name` under a tracer, and arranges for a failure to undo that."""
    own = vars(module)
    old = own.get(name)
    tracer.undo.append(partial(own.__setitem__, name, old) if name in own else partial(own.pop, name, None))
    if name not in module._buffers or not isinstance(old, Tensor):
        return value
    # A new tensor with the old contents takes the write, since `forward` may still be using `old`.
    before = tracer.writes.get(old._holder(), old._storage)
    if before.tracer is not None or before.spec != value._storage.spec:
        return value
    return as_state(value, before.alias(before.spec), tracer)


def _copy_state(model: Module) -> dict[str, np.ndarray]:
    return {key: value._read_only_array() for key, _, value in saved_tensors(model)}


def _store_all(model: Module, contents: Sequence[tuple[Tensor, Storage]]) -> None:
    """Writes new contents to a model's tensors, atomically for other threads and signal handlers."""

    def store() -> None:
        for value, storage in contents:
            value._store(storage)

    uninterrupted(with_claim, True, tensors_of, model, store)


def _described(module: Module | None) -> str:
    return "" if module is None else f"{type(module).__name__}({module.extra_repr()})".removesuffix("()")


def _parameters_of(kind: type) -> dict[str, Any]:
    """Returns each named parameter of a constructor, with its default."""
    parameters = inspect.signature(kind).parameters.values()
    return {p.name: p.default for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def _some(keys: list[str]) -> str:
    return ", ".join(map(repr, keys[:5])) + (f" and {len(keys) - 5} more" if len(keys) > 5 else "")
