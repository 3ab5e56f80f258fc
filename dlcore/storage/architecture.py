"""A tree of built-in modules as plain data, and back.

The description lists each module once, after its children, and names tensors by their `state_dict` keys.
Rebuilding calls no constructor: it would allocate whatever sizes a file claims, draw random weights only to
drop them, and undo edits such as a replaced head. Memory therefore comes from the file's own arrays alone.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from dlcore import nn
from dlcore.backends.base import Backend
from dlcore.errors import UsageError
from dlcore.nn.blocks import BasicBlock, Bottleneck, Residual
from dlcore.ops.functions import tensor
from dlcore.ops.tensor import Tensor

# The only classes that a file can name.
KINDS: dict[str, type[nn.Module]] = {
    kind.__name__: kind
    for kind in (*vars(nn).values(), BasicBlock, Bottleneck, Residual)
    if isinstance(kind, type) and issubclass(kind, nn.Module)
}
# With sharing, a few lines could describe a tree too large to walk.
_MOST_MODULES, _MOST_DEPTH = 100_000, 100
_HOW_TO_LOAD = "build the model, and load the weights with dlcore.load(path, into=model)"


def describe(model: nn.Module) -> dict[str, Any]:
    own_code = {
        type(module).__name__
        for module in model.modules()
        if KINDS.get(type(module).__name__) is not type(module) or module._code_as_settings() is None
    }
    if own_code:
        return {"own_code": sorted(own_code)}
    keys = {value: key for key, _, value in reversed(list(model._state()))}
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
        for name in module.arguments()
        if name not in buffers and not isinstance(held[name], Tensor)
    }
    parameters = {
        name: keys.get(value)
        for name, value in held.items()
        if isinstance(value, nn.Parameter | None) and name not in settings and name not in module._buffers
    }
    return {
        "kind": type(module).__name__,
        "settings": settings | (module._code_as_settings() or {}),
        "parameters": parameters,
        "buffers": buffers,
        "training": module.training,
        "frozen": module._frozen,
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
        module = object.__new__(kind)
        for name, value in record["settings"].items():
            setattr(module, name, tuple(value) if isinstance(value, list) else value)
        for name, key in record["parameters"].items():
            module.register_parameter(name, self._tensor(key, is_parameter=True))
        for name, key in record["buffers"].items():
            module.register_buffer(name, self._tensor(key, is_parameter=False))
        for name, place in record["children"].items():
            setattr(module, name, self.modules[place])
        module.training, module._frozen = bool(record["training"]), bool(record["frozen"])
        self.modules.append(module)

    @staticmethod
    def _check_names(kind: type[nn.Module], record: dict[str, Any]) -> None:
        if unknown := record["settings"].keys() - inspect.signature(kind).parameters.keys():
            raise UsageError(f"in this version of dlcore, {kind.__name__} has no argument {min(unknown)!r}")
        for part in ("settings", "parameters", "buffers", "children"):
            for name in record[part]:
                if hasattr(kind, name):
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
