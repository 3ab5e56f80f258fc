"""What one trainer leaves on a model for the next, so that the next repeats no draws and keeps the split."""

from typing import NamedTuple

from dlcore.nn.module import Module
from dlcore.ops import random
from dlcore.optim.optimizer import Optimizer

_ATTRIBUTE = "_dlcore_lineage"


class _Record(NamedTuple):
    seeding: int  # which call of `manual_seed` the rounds count from
    rounds: int
    split_seed: int | None


class Lineage:
    """The past training of the layers of `model` that `optimizer` updates.

    Each layer holds a record, which therefore survives a copy, a new head or a wrapper round the model.
    """

    def __init__(self, model: Module, optimizer: Optimizer) -> None:
        updated = {param for param in optimizer.parameters() if param.requires_grad}
        self._layers = [m for m in model.modules() if not updated.isdisjoint(m.parameters(recurse=False))]
        records: list[_Record] = [vars(m)[_ATTRIBUTE] for m in self._layers if _ATTRIBUTE in vars(m)]
        # How many trainers have trained them since the last `manual_seed`.
        self.rounds = max((r.rounds for r in records if r.seeding == random.seeding()), default=0)
        # The seed of the validation split that they were trained with, if any.
        self.split_seed = next((r.split_seed for r in records if r.split_seed is not None), None)

    def note_training(self, round_number: int, split_seed: int | None) -> None:
        """Records that a trainer has updated the layers."""
        split_seed = self.split_seed if split_seed is None else split_seed
        record = _Record(random.seeding(), max(self.rounds, round_number + 1), split_seed)
        for layer in self._layers:
            vars(layer)[_ATTRIBUTE] = record
