"""A deep sigmoid network stalls, because its gradients vanish. Draws that, beside three remedies."""

import argparse

from matplotlib.figure import Figure

import dlcore as dl
from dlcore import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", default="deep_sigmoid.png")
parser.add_argument("--quick", action="store_true", help="train for two epochs on a tenth of the data")
arguments = parser.parse_args()

train, validation = dl.data.load("fashion-mini")[0].split(0.2)
epochs = 15
if arguments.quick:
    train, epochs = train.split(0.1)[1], 2


def network(activation: type[nn.Module], batch_norm: bool = False) -> nn.Sequential:
    model = nn.Sequential(nn.Standardize(), nn.Flatten())
    for inputs in [28 * 28, *[128] * 7]:
        model.append(nn.Linear(inputs, 128))
        if batch_norm:
            model.append(nn.BatchNorm1d(128))
        model.append(activation())
    return model.append(nn.Linear(128, 10))


models = {
    "Sigmoid": network(nn.Sigmoid),
    "Sigmoid, batch norm": network(nn.Sigmoid, batch_norm=True),
    "Sigmoid, pre-trained": network(nn.Sigmoid),
    "ReLU, He's weights": network(nn.ReLU),
}
dl.pretrain(models["Sigmoid, pre-trained"], train, epochs=epochs // 2)
for layer in models["ReLU, He's weights"]:
    if isinstance(layer, nn.Linear):
        nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")

figure = Figure(figsize=(10, 4), layout="constrained")
errors, accuracies = figure.subplots(1, 2)
loss, (x, y) = nn.CrossEntropyLoss(), zip(*(train[index] for index in range(128)), strict=True)
for name, model in models.items():
    flow = dl.gradient_flow(model, loss, list(x), list(y))
    norms = [layer.error_norm for layer in flow.layers if layer.kind == "Linear"]
    errors.semilogy(range(1, len(norms) + 1), norms, "o-", label=name)

    optimizer = dl.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    trainer = dl.Trainer(model, loss, optimizer, schedule=dl.optim.Cosine())
    scores = [row["val_accuracy"] for row in trainer.fit(train, epochs=epochs, validation=validation)]
    accuracies.plot(range(1, epochs + 1), scores)
    vanishing = sum("vanishing" in layer.flags for layer in flow.layers)
    print(f"{name}: {vanishing} layers vanish at the start; validation accuracy {scores[-1]:.3f}")

errors.set(title="Error signal before training", xlabel="layer", ylabel="norm")
accuracies.set(title="Validation accuracy", xlabel="epoch", ylim=(0, 1))
errors.legend()
figure.savefig(arguments.out)
print(f"wrote {arguments.out}")
