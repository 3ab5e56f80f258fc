"""Scores for `Trainer(metrics=[...])`. Each can also be called on arrays of outputs and targets."""

from dlcore.train.metrics import F1, MAE, R2, RMSE, Accuracy, ConfusionMatrix, TopK

__all__ = ["F1", "MAE", "R2", "RMSE", "Accuracy", "ConfusionMatrix", "TopK"]
