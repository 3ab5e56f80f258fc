"""Update rules and learning-rate schedules."""

from dlcore.optim.adam import Adam, AdamW
from dlcore.optim.optimizer import Optimizer
from dlcore.optim.schedules import OneCycle
from dlcore.optim.sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "OneCycle", "Optimizer"]
