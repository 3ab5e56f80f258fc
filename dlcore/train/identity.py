"""What makes one `fit` the same as another, in words that an error can quote."""

from __future__ import annotations

import zlib
from collections import Counter
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

from dlcore.data.batches import Source
from dlcore.data.fingerprint import fingerprint
from dlcore.nn.module import Module
from dlcore.nn.tree import placement_of
from dlcore.optim.monitor import Best
from dlcore.train.state import TrainState

type Fingerprint = dict[str, str]
SEED, LOSS, FROZEN = "the seed", "the loss", "the list of frozen parameters"
LOSS_WEIGHTS = "the weighting of the loss"
TUNING = "the result of `dlcore tune`"
_ABSENT, _MOST_LISTED = "absent", 5


class RunIdentity(NamedTuple):
    fixed: Fingerprint  # A resume with other ones is refused.
    adjustable: Fingerprint  # Other ones take effect, and the resume is reported as not exact.


def argument_fingerprint(
    data: Source, validation: Source | float | None, epochs: int, shuffle: bool
) -> Fingerprint:
    facts = data_fingerprint("training", data) | {"epochs": str(epochs), "shuffle": str(bool(shuffle))}
    if isinstance(validation, Source):
        return facts | {"validation": "data"} | data_fingerprint("validation", validation)
    return facts | {"validation": str(validation)}


def validation_fingerprint(data: Source, validation: Source | float | None) -> Fingerprint:
    """What identifies the samples that a `fit` validates on or, without validation, trains on."""
    if isinstance(validation, Source):
        return data_fingerprint("validation", validation)
    return {"validation": str(validation)} | data_fingerprint("training", data)


def data_fingerprint(role: str, source: Source) -> Fingerprint:
    names = [f"input {place}" for place in range(source.input_count)]
    lines = fingerprint(source)
    names += [f"target {place}" for place in range(len(lines) - len(names))]
    facts = {f"{name} of the {role} data": line for name, line in zip(names, lines, strict=True)}
    return {f"the number of {role} samples": str(len(source))} | facts


def setting_name(name: str, group: int) -> str:
    return f"{name} of parameter group {group}"


def named_callbacks(trainer: TrainState) -> dict[str, Any]:
    """By class, so that adding or dropping one callback leaves the others their state."""
    seen, found = Counter[str](), {}
    for callback in trainer.callbacks:
        kind = type(callback).__name__
        seen[kind] += 1
        found[kind if seen[kind] == 1 else f"{kind} {seen[kind]}"] = callback
    return found


def identify(trainer: TrainState, arguments: Fingerprint, batch_size: int) -> RunIdentity:
    model, optimizer = trainer.model, trainer.optimizer
    names: dict[Any, str] = {param: name for name, param in model.named_parameters()}
    fixed = arguments | {SEED: str(trainer.seed), "the optimizer": type(optimizer).__name__}
    for path, module in model.named_modules():
        fixed[f"layer '{path}'" if path else "the model"] = _described(module)
    fixed |= {f"parameter '{name}'": f"{param.dtype} {tuple(param.shape)}" for param, name in names.items()}
    adjustable = {
        "batch_size": str(batch_size),
        LOSS: _described(trainer.loss),
        "the name of the loss": getattr(trainer.loss, "__name__", ""),
        LOSS_WEIGHTS: _loss_weights(trainer.loss),
        "the schedule": _described(trainer.schedule),
        "the augmentation": repr(trainer.augment),
        "precision": trainer.precision,
        "micro_batch_size": str(trainer.micro_batch_size),
        "the list of metrics": str(list(trainer.metrics)),
        "clip_norm": str(trainer.clip_norm),
        "clip_value": str(trainer.clip_value),
        FROZEN: str([name for param, name in names.items() if not param.requires_grad]),
    }
    if choices := placement_of(model)[0].tuned_choices():
        adjustable[TUNING] = choices
    monitors = {name: c for name, c in named_callbacks(trainer).items() if isinstance(c, Best)}
    adjustable |= {f"the callback {name}": _monitoring(callback) for name, callback in monitors.items()}
    for place, group in enumerate(optimizer.param_groups):
        fixed[f"parameter group {place}"] = str([names.get(p, tuple(p.shape)) for p in group["params"]])
        adjustable |= {
            setting_name(name, place): _described(x) for name, x in group.items() if name != "params"
        }
    return RunIdentity(fixed, adjustable)


def _loss_weights(loss: Any) -> str:
    buffers = loss.named_buffers() if isinstance(loss, Module) else ()
    weights = {key: x.numpy() for key, x in buffers if key.rpartition(".")[2] in ("weight", "pos_weight")}
    listed = {key: f"{x.ravel()[:8].tolist()}, CRC {zlib.crc32(x.tobytes()):x}" for key, x in weights.items()}
    return str(listed or None)


def _monitoring(callback: Any) -> str:
    names = [
        name for name in ("monitor", "mode", "min_delta", "patience", "restore") if name in vars(callback)
    ]
    return f"{type(callback).__name__}({', '.join(f'{name}={vars(callback)[name]!r}' for name in names)})"


def _described(value: Any) -> str:
    if isinstance(value, Module):
        return value._dlcore_locate([value])[0][1]
    if is_dataclass(value) and not isinstance(value, type):  # Its `repr` may hold a function's address.
        settings = (f"{f.name}={_described(getattr(value, f.name))}" for f in fields(value) if f.repr)
        return f"{type(value).__qualname__}({', '.join(settings)})"
    return "a function" if callable(value) else str(value)


def differences(given: Fingerprint, began: Fingerprint, saved: Fingerprint) -> dict[str, str]:
    """A fact may be as when the `fit` began, as in a script that is run again, or as it was last saved."""
    return {
        name: f"{name} was {saved.get(name, _ABSENT)}, and is now {given.get(name, _ABSENT)}"
        for name in saved | given
        if given.get(name) not in (began.get(name), saved.get(name))
    }


def listed(found: list[str]) -> str:
    more = f"; and {len(found) - _MOST_LISTED} more" if len(found) > _MOST_LISTED else ""
    return "; ".join(found[:_MOST_LISTED]) + more
