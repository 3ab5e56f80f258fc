"""What one trainer leaves on a model for the next, so that the next repeats no draws and keeps the split."""

from collections.abc import Iterator
from typing import NamedTuple

from dlcore.nn.module import Module
from dlcore.ops import random

_ATTRIBUTE = "_dlcore_lineage"


class _Lineage(NamedTuple):
    seeding: int  # which call of `manual_seed` the rounds count from
    rounds: int  # how many trainers have trained it since
    split_seed: int | None


def _trainable(model: Module) -> Iterator[Module]:
    """Each layer has a record, which therefore survives a new head or a wrapper round the model."""
    return (m for m in model.modules() if any(p.requires_grad for p in m.parameters(recurse=False)))


def _records(model: Module) -> Iterator[_Lineage]:
    return filter(None, (vars(module).get(_ATTRIBUTE) for module in _trainable(model)))


def next_round(model: Module) -> int:
    """The number of trainers that have trained `model` since the last `manual_seed`."""
    return max((record.rounds for record in _records(model) if record.seeding == random.seeding()), default=0)


def split_seed(model: Module) -> int | None:
    """The seed of the validation split that `model` has been trained with, if any."""
    return next((record.split_seed for record in _records(model) if record.split_seed is not None), None)


def note_training(model: Module, round_number: int, own_split_seed: int | None) -> None:
    """Records that a trainer has updated `model`."""
    seed = split_seed(model) if own_split_seed is None else own_split_seed
    record = _Lineage(random.seeding(), max(next_round(model), round_number + 1), seed)
    for module in _trainable(model):
        vars(module)[_ATTRIBUTE] = record
