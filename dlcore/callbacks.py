"""Code that runs during `Trainer.fit`."""

from dlcore.train.callbacks import BestWeights, Callback, EarlyStopping

__all__ = ["BestWeights", "Callback", "EarlyStopping"]
