"""What one trainer leaves on a model for the next, so that the next repeats no draws and keeps the split."""

from collections.abc import Iterable
from typing import NamedTuple

from dlcore.nn.module import Module
from dlcore.ops import random
from dlcore.optim.optimizer import Optimizer

_ATTRIBUTE = "_dlcore_past_training"


class _Record(NamedTuple):
    manual_seed_count: int
    trainer_count: int  # since that call of `manual_seed`
    split_seed: int | None


def _records(modules: Iterable[Module]) -> list[_Record]:
    return [vars(module)[_ATTRIBUTE] for module in modules if _ATTRIBUTE in vars(module)]


class PastTraining:
    """What earlier trainers did to `model`.

    Each layer that they updated holds a record, which therefore survives a copy, a new head or a wrapper.
    """

    def __init__(self, model: Module, optimizer: Optimizer) -> None:
        updated = {param for param in optimizer.parameters() if param.requires_grad}
        self._layers = [m for m in model.modules() if not updated.isdisjoint(m.parameters(recurse=False))]
        current = [r for r in _records(model.modules()) if r.manual_seed_count == random.manual_seed_count()]
        # How many trainers have updated any layer since the last `manual_seed`.
        self.trainer_count = max((record.trainer_count for record in current), default=0)
        # The seed of the validation split that any layer, frozen ones included, was trained with.
        seeds = (record.split_seed for record in _records([*self._layers, *model.modules()]))
        self.split_seed = next((seed for seed in seeds if seed is not None), None)

    def add(self, trainer_index: int, split_seed: int | None) -> None:
        """Records that a trainer has updated the optimizer's layers."""
        split_seed = self.split_seed if split_seed is None else split_seed
        record = _Record(random.manual_seed_count(), max(self.trainer_count, trainer_index + 1), split_seed)
        for layer in self._layers:
            vars(layer)[_ATTRIBUTE] = record
