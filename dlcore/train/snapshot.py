"""All of a trainer's state as plain data and arrays, which belong to no device, and back."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from dlcore.data.preparation import Preparation, attach, preparation_of
from dlcore.errors import DivergenceError
from dlcore.nn.module import Module
from dlcore.nn.tree import placement_of
from dlcore.ops import random
from dlcore.ops.functions import tensor
from dlcore.ops.tensor import Tensor
from dlcore.train.identity import FROZEN, LOSS, LOSS_WEIGHTS, named_callbacks, setting_name
from dlcore.train.state import TrainState

_TRAINER_SETTINGS = (
    "clip_norm",
    "clip_value",
    "micro_batch_size",
)  # under these names in an `RunIdentity` too


def _tensors(module: object) -> dict[str, Tensor]:
    """With the buffers that `state_dict` leaves out, since a step may change those too."""
    if not isinstance(module, Module):
        return {}
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def _outside_model(trainer: TrainState) -> dict[str, Tensor]:
    """The loss's own state, and whatever else the optimizer updates."""
    inside = set(trainer.model.parameters())
    others = [param for param in trainer.optimizer.parameters() if param not in inside]
    return {f"loss.{key}": value for key, value in _tensors(trainer.loss).items()} | {
        f"parameter.{place}": param for place, param in enumerate(others)
    }


def _numeric_settings(module: object) -> dict[str, Any]:
    held = (
        {name: vars(module)[name] for name in module._dlcore_arguments()}
        if isinstance(module, Module)
        else {}
    )
    return {name: x for name, x in held.items() if type(x) in (int, float) or isinstance(x, np.number)}


def _restore_settings(module: object, saved: dict[str, Any]) -> None:
    for name in _numeric_settings(module).keys() & saved.keys():
        setattr(module, name, saved[name])


def capture(trainer: TrainState) -> dict[str, Any]:
    model, steps = trainer.model, trainer._current_steps()
    weights = {key: value.numpy() for key, value in _tensors(model).items()}
    for key, param in model.named_parameters():
        # Steps never write such values, but a callback may.
        if param.requires_grad and not np.isfinite(weights[key]).all():
            raise DivergenceError(
                f"after step {steps.done}, '{key}' holds NaN or infinity, so no checkpoint was "
                "written. Lower the learning rate"
            )
    return {
        "model": weights,
        "outside_model": {key: value.numpy() for key, value in _outside_model(trainer).items()},
        "modules": {
            path: {
                "training": module.training,
                "frozen": module._dlcore_frozen,
                "settings": _numeric_settings(module),
            }
            for path, module in model.named_modules()
        },
        "preparation": (preparation := preparation_of(model)) and preparation.to_json(),
        "fixed": [key for key, param in model.named_parameters() if not param.requires_grad],
        "trainer": {name: getattr(trainer, name) for name in _TRAINER_SETTINGS},
        "loss_settings": _numeric_settings(trainer.loss),
        "optimizer": trainer.optimizer.state_dict(),
        "random": {
            "global": random.global_state(),
            "seed": trainer._own_seed,
            "split_seed": trainer._split_seed,
            "trainer_index": trainer._index or 0,
            "shuffles": trainer._shuffles,
            "steps": steps.done,
        },
        **steps.training_totals.state(),
        "admissions": {use: each.state() for use, each in steps.jit.admissions.items()},
        "history": trainer.history,
        "callbacks": {
            name: kept
            for name, callback in named_callbacks(trainer).items()
            if (kept := callback.state_dict())
        },
    }


def restore(trainer: TrainState, state: dict[str, Any], adjusted: Collection[str]) -> None:
    """Loads all but the callbacks, into a trainer of the same identity. The `adjusted` facts stay."""
    groups = zip(state["optimizer"]["param_groups"], trainer.optimizer.param_groups, strict=False)
    for place, (saved, given) in enumerate(groups):
        saved |= {k: x for k, x in given.items() if k not in saved or setting_name(k, place) in adjusted}
    trainer.optimizer.load_state_dict(state["optimizer"])
    _restore_model(trainer.model, state, keeps_frozen=FROZEN in adjusted)
    for name in [name for name in _TRAINER_SETTINGS if name in state["trainer"] and name not in adjusted]:
        setattr(trainer, name, state["trainer"][name])
    keeps_loss = LOSS in adjusted or LOSS_WEIGHTS in adjusted
    if not keeps_loss:
        _restore_settings(trainer.loss, state["loss_settings"])
    for key, value in _outside_model(trainer).items():
        if key in state["outside_model"] and not (key.startswith("loss.") and keeps_loss):
            _overwrite(value, state["outside_model"][key])
    steps, draws = trainer._current_steps(), state["random"]
    random.set_global_state(*draws["global"])
    if trainer._own_seed is None:
        trainer._own_seed = draws["seed"]
    trainer._split_seed, trainer._shuffles = draws["split_seed"], draws["shuffles"]
    trainer._index, steps.count.value = draws["trainer_index"], draws["steps"]
    trainer._note_training()
    steps.training_totals.load(state)
    for use, admission in steps.jit.admissions.items():
        admission.load(state.get("admissions", {}).get(use, {}))
    trainer.history[:] = state["history"]


def _restore_model(model: Module, state: dict[str, Any], keeps_frozen: bool) -> None:
    modules, tensors = dict(model.named_modules()), _tensors(model)
    for key, array in state["model"].items():
        if key in tensors:
            _overwrite(tensors[key], array)
        else:  # A buffer that `forward` makes on first use.
            path, _, name = key.rpartition(".")
            modules[path].register_buffer(name, tensor(array, array.dtype, placement_of(model)[0]))
    if state.get("preparation"):
        attach(model, Preparation.from_json(state["preparation"]))
    for path, module in modules.items():
        saved = state["modules"][path]
        module.training = saved["training"]
        _restore_settings(module, saved["settings"])
        if not keeps_frozen:
            module._dlcore_frozen = saved["frozen"]
    if not keeps_frozen:
        for key, param in model.named_parameters():
            param.requires_grad = key not in state["fixed"]


def _overwrite(value: Tensor, array: np.ndarray) -> None:
    value._store(tensor(array, array.dtype, value._storage.backend)._storage)
