"""An MLP regression on numeric columns and one category, with a dataset class and early stopping."""

import copy

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)
rng = np.random.default_rng(0)
numbers, shops = rng.normal(5, 2, (500, 4)), rng.integers(6, size=500)
prices = numbers[:, 0] - np.abs(numbers[:, 1] - 5) + shops % 3


class Sales(Dataset):
    def __init__(self, rows):
        self.numbers = torch.tensor(numbers[rows], dtype=torch.float32)
        self.shops = torch.as_tensor(shops[rows], dtype=torch.long)
        self.prices = torch.from_numpy(prices[rows]).float().unsqueeze(1)

    def __len__(self):
        return len(self.prices)

    def __getitem__(self, index):
        return {"numbers": self.numbers[index], "shop": self.shops[index], "price": self.prices[index]}


class Model(nn.Module):
    def __init__(self, mean, std):
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("std", std)
        self.embedding = nn.Embedding(6, 3)
        self.layers = nn.Sequential(nn.Linear(7, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 1))

    def forward(self, batch):
        scaled = (batch["numbers"] - self.mean) / self.std
        return self.layers(torch.cat([scaled, self.embedding(batch["shop"])], dim=1))


train, validation = Sales(slice(400)), Sales(slice(400, None))
model = Model(train.numbers.mean(dim=0), train.numbers.std(dim=0))
model.apply(lambda m: nn.init.xavier_uniform_(m.weight) if isinstance(m, nn.Linear) else None)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-2, weight_decay=1e-2)
scheduler = ReduceLROnPlateau(optimizer, mode="min", factor=0.5, patience=1)
best, best_state = float("inf"), None

for _ in range(12):
    model.train()
    for batch in DataLoader(train, batch_size=40, shuffle=True):
        optimizer.zero_grad()
        nn.functional.huber_loss(model(batch), batch["price"]).backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        errors = torch.cat([model(batch) - batch["price"] for batch in DataLoader(validation, 64)])
        rmse = torch.sqrt(torch.mean(errors**2))
    scheduler.step(rmse)
    if rmse < best:
        best, best_state = rmse.item(), copy.deepcopy(model.state_dict())

model.load_state_dict(best_state)
score = 1 - best**2 / validation.prices.var().item()
