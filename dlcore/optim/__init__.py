"""Update rules and learning-rate schedules."""

from dlcore.optim import lr_scheduler
from dlcore.optim.adam import Adam, AdamW
from dlcore.optim.optimizer import Optimizer
from dlcore.optim.rmsprop import RMSprop
from dlcore.optim.schedules import Constant, Cosine, OneCycle, Plateau, Step, Warmup
from dlcore.optim.sgd import SGD

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Constant",
    "Cosine",
    "OneCycle",
    "Optimizer",
    "Plateau",
    "RMSprop",
    "Step",
    "Warmup",
    "lr_scheduler",
]
