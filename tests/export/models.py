"""Users' own models, written once for dlcore and PyTorch."""

import numpy as np

from dlcore import nn


class Function(nn.Module):
    def __init__(self, function, **parts):
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def gated_net(lib):
    """Branches, a shared layer, attention, and the batch size as a Python number."""

    class Net(lib.nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.norm = lib.nn.Conv2d(3, 8, 3, padding=1), lib.nn.BatchNorm2d(8)
            self.shared = lib.nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=4)
            self.gate, self.head = lib.nn.Linear(8, 8), lib.nn.Linear(16 * 5, 4)
            self.mix = lib.nn.Parameter(lib.randn(30, 5))

        def forward(self, x):
            x = self.norm(self.stem(x)).relu()
            x = x * self.gate(x.mean((2, 3))).sigmoid().view(x.size(0), 8, 1, 1)
            x = lib.cat([self.shared(x), self.shared(x.tanh())], 1).flatten(2)
            x = (x @ x.transpose(1, 2) / 30).softmax(-1) @ x
            return self.head((x @ self.mix).reshape(len(x), -1))

    return Net()


class Tagger(nn.Module):
    def __init__(self, **options):
        self.embedding = nn.Embedding(11, 5)
        self.lstm = nn.LSTM(5, 6, batch_first=True, **options)

    def forward(self, tokens, lengths=None):
        output, (h, c) = self.lstm(self.embedding(tokens), lengths=lengths)
        return output, h.transpose(0, 1), c[-1]


def disturbed(model):
    """With statistics and gains that are not the 0 and 1 of a new model."""
    rng = np.random.default_rng(0)
    state = model.state_dict()
    for key, array in state.items():
        if array.ndim == 1 and array.dtype.kind == "f":
            is_scale = key.endswith(("weight", "running_var", "std"))
            state[key] = rng.uniform(0.6, 1.2, array.shape) if is_scale else rng.normal(0, 0.2, array.shape)
    model.load_state_dict(state)
    return model
