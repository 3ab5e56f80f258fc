"""The commands as functions: train, resume, evaluate and predict, straight from a user's files."""

from dlcore.workflow.predictions import Predictions, predict
from dlcore.workflow.runs import SavedRun
from dlcore.workflow.scores import evaluate
from dlcore.workflow.training import resume, train

__all__ = ["Predictions", "SavedRun", "evaluate", "predict", "resume", "train"]
