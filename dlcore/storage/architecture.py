"""A tree of built-in modules as plain data, and back.

The description lists each module once, after its children, and names tensors by their `state_dict` keys.
Rebuilding does not go through the constructors of layers with weights: they would allocate whatever sizes a
file claims, draw random weights only to drop them, and undo edits such as a replaced head. Memory therefore
comes from the file's own arrays alone, and each module is validated once it has its attributes.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from dlcore import nn
from dlcore.backends.base import Backend
from dlcore.errors import DeviceError, Error, UsageError
from dlcore.nn.arguments import check
from dlcore.nn.blocks import BasicBlock, Bottleneck, Residual, ResNet
from dlcore.nn.layer import Layer, expect_attributes
from dlcore.nn.tree import saved_tensors
from dlcore.ops.functions import tensor
from dlcore.ops.tensor import Tensor

# The only classes that a file can name.
KINDS: dict[str, type[nn.Module]] = {
    kind.__name__: kind
    for kind in (*vars(nn).values(), BasicBlock, Bottleneck, Residual, ResNet)
    if isinstance(kind, type) and issubclass(kind, nn.Module)
}
# With sharing, a few lines could describe a tree too large to walk.
_MOST_MODULES, _MOST_DEPTH = 100_000, 100
_PARTS = ("settings", "parameters", "buffers", "children")
_HOW_TO_LOAD = "build the model, and load the weights with dlcore.load(path, into=model)"


def describe(model: nn.Module) -> dict[str, Any]:
    own_code = {
        type(module).__name__ + " with its hooks" * bool(module._dlcore_hooks)
        for module in model.modules()
        if KINDS.get(type(module).__name__) is not type(module) or module._dlcore_code_as_settings() is None
    }
    if own_code:
        return {"own_code": sorted(own_code)}
    keys = {value: key for key, _, value in reversed(list(saved_tensors(model)))}
    places: dict[int, int] = {}
    records: list[dict[str, Any]] = []

    def place_of(module: nn.Module) -> int:
        if id(module) not in places:
            children = {name: place_of(child) for name, child in module.named_children()}
            places[id(module)] = len(records)
            records.append(_record(module, keys) | {"children": children})
        return places[id(module)]

    place_of(model)
    return {"modules": records, "fixed": [keys[p] for p in model.parameters() if not p.requires_grad]}


def _record(module: nn.Module, keys: Mapping[Any, str]) -> dict[str, Any]:
    held = vars(module)
    buffers = {name: keys.get(held[name]) for name, is_saved in module._buffers.items() if is_saved}
    settings = {
        name: held[name]
        for name in module._dlcore_arguments()
        if name not in buffers and not isinstance(held[name], Tensor)
    }
    parameters = {
        name: keys.get(value)
        for name, value in held.items()
        if isinstance(value, nn.Parameter | None) and name not in settings and name not in module._buffers
    }
    return {
        "kind": type(module).__name__,
        "settings": settings | (module._dlcore_code_as_settings() or {}),
        "parameters": parameters,
        "buffers": buffers,
        "training": module.training,
        "frozen": module._dlcore_frozen,
    }


def rebuild(description: Any, arrays: Mapping[str, np.ndarray], backend: Backend) -> nn.Module:
    if description is None:
        raise UsageError(f"it holds weights but no model: {_HOW_TO_LOAD}")
    try:
        if "checkpoint" in description:
            raise UsageError(
                "it is a checkpoint: resume its run, or load the model that a finished run leaves"
            )
        if "own_code" in description:
            raise UsageError(f"it needs the code of {', '.join(description['own_code'])}: {_HOW_TO_LOAD}")
        builder = _Builder(arrays, set(description["fixed"]), backend)
        for record in description["modules"]:
            builder.add(record)
        return builder.modules[-1].to(backend)
    except (LookupError, TypeError, AttributeError) as error:
        raise UsageError(f"its description of the model is malformed ({error!r})") from None


def _is_plain(setting: Any) -> bool:
    items = setting if isinstance(setting, list) else [setting]
    return all(
        isinstance(x, str | float | None) or (isinstance(x, int) and -(2**63) <= x < 2**63) for x in items
    )


def _validate(module: nn.Module) -> None:
    """Raises `UsageError` unless a rebuilt module has all that its `forward` needs."""
    kind = type(module)
    if isinstance(module, Layer):
        module._validate_loaded()
    elif isinstance(module, nn.Pointwise):
        expect_attributes(module, ["function"])
        is_known = (
            isinstance(module.function, str | nn.Module) and module._dlcore_code_as_settings() is not None
        )
        check("Pointwise", "function", module.function, is_known, "steps that this version of dlcore knows")
    else:  # Activations, losses and containers allocate nothing, so their constructors can do the checking.
        default = kind()
        names = [name for name in default._dlcore_arguments() if name not in default._buffers]
        expect_attributes(module, [*names, *default._buffers])
        kind(**{name: getattr(module, name) for name in names})
        for name in default._buffers:
            value = getattr(module, name)
            check(kind.__name__, name, value, isinstance(value, Tensor | None), "a tensor or None")


class _Builder:
    def __init__(self, arrays: Mapping[str, np.ndarray], fixed: set[str], backend: Backend) -> None:
        self.arrays, self.fixed, self.backend = arrays, fixed, backend
        self.modules: list[nn.Module] = []
        self._sizes: list[int] = []
        self._depths: list[int] = []
        self._tensors: dict[tuple[str, bool], Any] = {}

    def add(self, record: dict[str, Any]) -> None:
        if record["kind"] not in KINDS:
            raise UsageError(f"this version of dlcore has no layer {record['kind']!r}")
        kind = KINDS[record["kind"]]
        self._check_names(kind, record)
        self._check_size(list(record["children"].values()))
        try:
            module = self._module(kind, record)
            _validate(module)
        except Error as error:
            if isinstance(error, DeviceError):
                raise
            raise UsageError(
                f"module {len(self.modules)} of its description is impossible: {error}"
            ) from None
        self.modules.append(module)

    def _module(self, kind: type[nn.Module], record: dict[str, Any]) -> nn.Module:
        module = object.__new__(kind)
        for name, value in record["settings"].items():
            check(kind.__name__, name, value, _is_plain(value), "a string, a flag or 64-bit numbers")
            setattr(module, name, tuple(value) if isinstance(value, list) else value)
        for name, key in record["parameters"].items():
            module.register_parameter(name, self._tensor(key, is_parameter=True))
        for name, key in record["buffers"].items():
            module.register_buffer(name, self._tensor(key, is_parameter=False))
        for name, place in record["children"].items():
            setattr(module, name, self.modules[place])
        module.training, module._dlcore_frozen = bool(record["training"]), bool(record["frozen"])
        return module

    @staticmethod
    def _check_names(kind: type[nn.Module], record: dict[str, Any]) -> None:
        if unknown := record["settings"].keys() - inspect.signature(kind).parameters.keys():
            raise UsageError(f"in this version of dlcore, {kind.__name__} has no argument {min(unknown)!r}")
        settings = kind._validators if issubclass(kind, Layer) else {}
        for name in (name for part in _PARTS for name in record[part]):
            if name.startswith("_dlcore_") or (hasattr(kind, name) and name not in settings):
                raise UsageError(f"it would replace {kind.__name__}.{name}")

    def _check_size(self, children: list[int]) -> None:
        self._sizes.append(1 + sum(self._sizes[place] for place in children))
        self._depths.append(1 + max((self._depths[place] for place in children), default=0))
        if self._sizes[-1] > _MOST_MODULES or self._depths[-1] > _MOST_DEPTH:
            raise UsageError(
                f"its model has more than {_MOST_MODULES:,} modules or {_MOST_DEPTH} levels: {_HOW_TO_LOAD}"
            )

    def _tensor(self, key: str | None, is_parameter: bool) -> Any:
        """One object for each key, so that tied weights stay tied."""
        if key is None:
            return None
        if (key, is_parameter) not in self._tensors:
            value = tensor(self.arrays[key], self.arrays[key].dtype, self.backend)
            self._tensors[key, is_parameter] = (
                nn.Parameter(value, key not in self.fixed) if is_parameter else value
            )
        return self._tensors[key, is_parameter]
