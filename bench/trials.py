"""One small MLP, trained on `fashion-mini` with a few techniques switched on or off."""

from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from math import ceil

import dlcore as dl
from dlcore import nn


@dataclass(frozen=True, kw_only=True)
class Trial:
    """The rate falls to 0 along a cosine. `momentum` is that of SGD, and None means Adam."""

    depth: int = 2
    width: int = 128
    activation: type[nn.Module] = nn.ReLU
    he_weights: bool = False
    batch_norm: bool = False
    dropout: float = 0.0
    standardize: bool = True
    pretraining_epochs: int = 0
    lr: float = 1e-3
    momentum: float | None = None
    l2: float = 0.0
    augment: str = "none"
    samples: int = 6000
    batch_size: int = 128
    epochs: int = 10

    @property
    def updates(self) -> int:
        return self.epochs * ceil(self.samples / self.batch_size)

    def model(self) -> nn.Sequential:
        model = nn.Sequential(*[nn.Standardize()] * self.standardize, nn.Flatten())
        widths = [28 * 28, *[self.width] * self.depth]
        for inputs, outputs in pairwise(widths):
            linear = nn.Linear(inputs, outputs)
            if self.he_weights:
                nn.init.kaiming_uniform_(linear.weight, nonlinearity="relu")
            model.extend([linear, *[nn.BatchNorm1d(outputs)] * self.batch_norm, self.activation()])
            model.extend([nn.Dropout(self.dropout)] if self.dropout else [])
        return model.append(nn.Linear(widths[-1], 10))

    def optimizer(self, model: nn.Module) -> dl.optim.Optimizer:
        weights, others = ([p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1))
        groups = [{"params": weights, "l2": self.l2}, {"params": others}]
        if self.momentum is None:
            return dl.optim.Adam(groups, self.lr)
        return dl.optim.SGD(groups, self.lr, self.momentum)

    def scores(self, seed: int, device: str) -> dict[str, dict[str, float]]:
        """Those of the trained model on its "training" data and on the "test" data."""
        dl.manual_seed(seed)
        train, test = _data()
        if self.samples < len(train):
            train = train.split(self.samples / len(train))[1]
        model = self.model().to(device)
        if self.pretraining_epochs:
            dl.pretrain(model, train, epochs=self.pretraining_epochs)
        schedule, augment = dl.optim.Cosine(), dl.augment.parse(self.augment)
        trainer = dl.Trainer(
            model, nn.CrossEntropyLoss(), self.optimizer(model), schedule=schedule, augment=augment
        )
        trainer.fit(train, epochs=self.epochs, batch_size=self.batch_size)
        return {"training": trainer.evaluate(train), "test": trainer.evaluate(test)}


@cache
def _data() -> tuple[dl.data.Dataset, dl.data.Dataset]:
    return dl.data.load("fashion-mini")
