"""One small classifier and its data, shared so that the tests share kernels; and a trainer for PyTorch."""

import numpy as np

import dlcore as dl
from tests.pytorch import as_tensor, assert_close, assert_same_state, normal, torch, twins

X, Y = normal(8, 4), np.array([0, 1, 2, 0, 1, 2, 2, 1])


def built_in(lib):
    nn = lib.nn
    return nn.Sequential(
        nn.Linear(4, 4, False), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout(0.0), nn.Linear(4, 3)
    )


def subclassed(lib):
    """The same network, with a `forward` that dlcore has to record on every step."""

    class Net(lib.nn.Sequential):
        def forward(self, x):
            return super().forward(x)

    return Net(*built_in(lib))


def sgd(lib, params):
    return lib.optim.SGD(params, lr=0.1, momentum=0.9, weight_decay=0.01)


def new_trainer(build=built_in, **options):
    dl.manual_seed(0)
    model = build(dl)
    return dl.Trainer(model, dl.nn.CrossEntropyLoss(), sgd(dl, model.parameters()), **options)


def everything(trainer):
    """All that a step may change."""
    return {"model": trainer.model.state_dict(), "optimizer": trainer.optimizer.state_dict()}


class Loop:
    """A hand-written loop over either library, with the attributes of `dlcore.Trainer`."""

    def __init__(self, lib, model, loss, optimizer):
        self.lib, self.model, self.loss, self.optimizer = lib, model, loss, optimizer
        self.clip_norm = self.clip_value = None

    def _tensors(self, value):
        return tuple(map(self._tensors, value)) if isinstance(value, tuple) else as_tensor(self.lib, value)

    def outputs(self, x):
        return self.model(*self._tensors(x if isinstance(x, tuple) else (x,)))

    def step(self, x, y):
        self.optimizer.zero_grad()
        loss = self.loss(self.outputs(x), self._tensors(y))
        loss.backward()
        if self.clip_value:
            torch.nn.utils.clip_grad_value_(self.model.parameters(), self.clip_value)
        if self.clip_norm:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.clip_norm)
        self.optimizer.step()
        return loss.detach()

    def evaluate(self, x, y):
        """The outputs and the loss, in evaluation mode."""
        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        with self.lib.no_grad():
            outputs = self.outputs(x)
            loss = self.loss(outputs, self._tensors(y))
        for module, training in modes:
            module.training = training
        return outputs, loss


class Pair:
    """A dlcore trainer, and PyTorch's loop from the same start. Each action checks that they still agree."""

    def __init__(self, build, loss=lambda lib: lib.nn.CrossEntropyLoss(), optimizer=sgd):
        ours, theirs = twins(build)
        self.ours = dl.Trainer(ours, loss(dl), optimizer(dl, ours.parameters()))
        self.theirs = Loop(torch, theirs, loss(torch), optimizer(torch, theirs.parameters()))

    def change(self, action):
        action(dl, self.ours)
        action(torch, self.theirs)

    def step(self, x=X, y=Y, times=1):
        for _ in range(times):
            assert_close(self.ours.step(x, y), self.theirs.step(x, y), "loss")
        assert_same_state(self.ours.model, self.theirs.model)

    def evaluate(self, x=X, y=Y):
        outputs, loss = self.theirs.evaluate(x, y)
        assert_close(self.ours.model.predict(x), outputs, "predict")
        assert_close(self.ours.evaluate((x, y))["loss"], loss, "evaluate")
