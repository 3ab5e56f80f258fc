"""A module and an activation of our own, trained by a hand-written loop as in PyTorch."""

import argparse

import dlcore as dl
from dlcore import nn
from dlcore.nn import functional as F

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="train for fewer epochs")
arguments = parser.parse_args()


@nn.Pointwise
def mish(x: dl.Tensor) -> dl.Tensor:
    """Becomes one kernel on any device, and its gradient another."""
    return x * F.softplus(x).tanh()


class Block(nn.Module):
    """Adds a correction to its input, scaled by a gate that it learns."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.widen, self.narrow = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.gate = nn.Parameter(dl.ones(width))

    def forward(self, x: dl.Tensor) -> dl.Tensor:
        return x + self.gate * self.narrow(mish(self.widen(self.norm(x))))


def rings(count: int) -> tuple[dl.Tensor, dl.Tensor]:
    """Points in the plane. Their class changes from one ring round the origin to the next."""
    x = dl.randn(count, 2)
    return x, (x.square().sum(1).sqrt() / 0.8).long() % 2


(x, y), (test_x, test_y) = rings(2048), rings(1024)
model = nn.Sequential(nn.Linear(2, 32), Block(32), Block(32), nn.Linear(32, 2))
optimizer = dl.optim.AdamW(model.parameters(), lr=5e-3)

for epoch in range(1, 6 if arguments.quick else 21):
    for indices in dl.randperm(len(x)).split(128):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x[indices]), y[indices])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    print(f"epoch {epoch}: loss of the last batch {loss.item():.3f}")

model.eval()
with dl.no_grad():
    accuracy = (model(test_x).argmax(1) == test_y).float().mean()
print(f"test accuracy {accuracy.item():.3f}")
