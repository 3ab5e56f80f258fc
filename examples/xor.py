"""A perceptron learns AND and cannot learn XOR. One hidden layer can. Draws what each one answers."""

import argparse

import numpy as np
from matplotlib.figure import Figure

import dlcore as dl
from dlcore import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", default="xor.png")
parser.add_argument("--quick", action="store_true", help="train for fewer epochs")
arguments = parser.parse_args()

x = np.float32([[0, 0], [0, 1], [1, 0], [1, 1]])
AND, XOR = np.array([0, 0, 0, 1]), np.array([0, 1, 1, 0])
epochs = 60 if arguments.quick else 200


def perceptron(y: np.ndarray) -> nn.Module:
    """With this loss, SGD on single samples is Rosenblatt's rule: only a mistake changes the weights."""
    model = nn.Linear(2, 1)
    trainer = dl.Trainer(model, nn.PerceptronLoss(), dl.optim.SGD(model.parameters(), lr=0.1))
    trainer.fit((x, y), epochs=epochs, batch_size=1)
    return model


def one_hidden_layer(y: np.ndarray) -> nn.Module:
    model = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
    trainer = dl.Trainer(model, nn.BCEWithLogitsLoss(), dl.optim.Adam(model.parameters(), lr=0.1))
    trainer.fit((x, y), epochs=epochs)
    return model


trials = {
    "Perceptron, AND": (perceptron(AND), AND),
    "Perceptron, XOR": (perceptron(XOR), XOR),
    "One hidden layer, XOR": (one_hidden_layer(XOR), XOR),
}

figure = Figure(figsize=(10, 3.5), layout="constrained")
side = np.linspace(-0.5, 1.5, 200)
grid = np.stack(np.meshgrid(side, side), -1).reshape(-1, 2)
for axes, (name, (model, y)) in zip(figure.subplots(1, 3), trials.items(), strict=True):
    title = f"{name}: {np.sum((model.predict(x)[:, 0] > 0) == y)} of 4 right"
    print(title)
    scores = model.predict(grid).reshape(len(side), len(side))
    axes.contourf(side, side, scores, [-np.inf, 0, np.inf], colors=["#c6dbef", "#fdd0a2"])
    for label, colour, marker in (0, "tab:blue", "o"), (1, "tab:orange", "s"):
        axes.scatter(*x[y == label].T, 120, colour, marker=marker, edgecolors="black", label=f"class {label}")
    axes.set(title=title, xticks=[0, 1], yticks=[0, 1], aspect="equal")
axes.legend(loc="upper center", ncols=2)
figure.savefig(arguments.out)
print(f"wrote {arguments.out}")
