"""An LSTM reads each image as a sequence of rows, and classifies it from its last state."""

import argparse

import dlcore as dl
from dlcore import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="?", default="fashion-mini", help="such as fashion-mnist, or a folder")
parser.add_argument("--epochs", type=int, default=8)
parser.add_argument("--lr", type=float, default=1e-2)
parser.add_argument("--quick", action="store_true", help="train for one epoch on a tenth of the data")
arguments = parser.parse_args()


class RowReader(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.standardize = nn.Standardize()
        self.lstm = nn.LSTM(width, 128, batch_first=True)
        self.head = nn.Linear(128, classes)

    def forward(self, images: dl.Tensor) -> dl.Tensor:
        rows = self.standardize(images).flatten(1, 2)  # (N, 1, 28, 28) to (N, 28, 28)
        _, (h, _) = self.lstm(rows)
        return self.head(h[-1])


train, test = dl.data.load(arguments.data)
if arguments.quick:
    train, arguments.epochs = train.split(0.1)[1], 1

model = RowReader(width=train[0][0].shape[-1], classes=len(train.classes))
optimizer = dl.optim.AdamW(model.parameters(), lr=arguments.lr)
trainer = dl.Trainer(model, nn.CrossEntropyLoss(), optimizer, schedule=dl.optim.OneCycle(), clip_norm=1.0)
history = trainer.fit(train, epochs=arguments.epochs, batch_size=128, validation=0.1)
print(f"validation accuracy {history[-1]['val_accuracy']:.4f}")
if test is not None:
    print(f"test accuracy {trainer.evaluate(test)['accuracy']:.4f}")
