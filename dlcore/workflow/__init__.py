"""From a user's files to a trained model and its answers: what the commands do, as functions."""

from dlcore.workflow.predictions import Predictions, predict
from dlcore.workflow.runs import SavedRun
from dlcore.workflow.scores import evaluate
from dlcore.workflow.training import resume, train

__all__ = ["Predictions", "SavedRun", "evaluate", "predict", "resume", "train"]
