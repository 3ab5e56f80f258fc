"""A residual CNN that tells in which quarter of a noisy image a bright square lies."""

import torch
import torch.nn as nn
import torch.nn.functional as F
import torch.optim as optim
from torch.utils.data import DataLoader, TensorDataset, random_split

torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

labels = torch.randint(0, 4, (400,))
images = torch.randn(400, 3, 8, 8)
for quarter in range(4):
    top, left = quarter // 2 * 4, quarter % 2 * 4
    images[labels == quarter, :, top : top + 4, left : left + 4] += 1.0
train_set, test_set = random_split(TensorDataset(images, labels), [0.8, 0.2])
train_loader = DataLoader(train_set, batch_size=32, shuffle=True, drop_last=True, pin_memory=True)
test_loader = DataLoader(test_set, batch_size=50)


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride=1):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, kernel_size=3, stride=stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, kernel_size=3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.shortcut = nn.Sequential()
        if stride != 1:
            self.shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))

    def forward(self, x):
        out = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)), inplace=True)))
        out += self.shortcut(x)
        return F.relu(out)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.blocks = nn.Sequential(Block(8, 8), Block(8, 16, stride=2))
        self.fc = nn.Linear(64, 4)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, x):
        return self.fc(torch.flatten(F.avg_pool2d(self.blocks(self.stem(x)), 2), 1))


model = Net().to(device)
print(sum(p.numel() for p in model.parameters() if p.requires_grad), "parameters")
criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)
scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, epochs=3, steps_per_epoch=len(train_loader))

for epoch in range(3):
    model.train()
    for inputs, targets in train_loader:
        inputs, targets = inputs.to(device, non_blocking=True), targets.to(device)
        optimizer.zero_grad(set_to_none=True)
        loss = criterion(model(inputs), targets)
        loss.backward()
        optimizer.step()
        scheduler.step()
    print(f"epoch {epoch}: loss {loss:.3f}, rate {scheduler.get_last_lr()[0]:.4f}")

model.eval()
correct = 0
with torch.inference_mode():
    for inputs, targets in test_loader:
        _, predicted = model(inputs.to(device)).max(1)
        correct += (predicted == targets.to(device)).sum().item()
score = correct / len(test_loader.dataset)
