"""A bidirectional LSTM that tells whether a text of any length has a certain word."""

import random

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader

random.seed(0)
torch.manual_seed(0)
texts = [[random.randint(1, 9) for _ in range(random.randint(3, 8))] for _ in range(400)]
samples = [(torch.tensor(text), int(7 in text)) for text in texts]


def collate(batch):
    tokens, labels = zip(*batch, strict=True)
    lengths = torch.tensor([len(text) for text in tokens])
    return pad_sequence(tokens, batch_first=True), lengths, torch.tensor(labels, dtype=torch.float)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 8, padding_idx=0)
        self.lstm = nn.LSTM(8, 12, num_layers=2, batch_first=True, bidirectional=True, dropout=0.1)
        self.dropout, self.fc = nn.Dropout(0.1), nn.Linear(24, 1)

    def forward(self, tokens, lengths):
        packed = pack_padded_sequence(
            self.embedding(tokens), lengths.cpu(), batch_first=True, enforce_sorted=False
        )
        _, (hidden, _) = self.lstm(packed)
        return self.fc(self.dropout(torch.cat((hidden[-2, :, :], hidden[-1, :, :]), dim=1))).squeeze(1)


model, criterion = Classifier(), nn.BCEWithLogitsLoss()
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)

for _ in range(4):
    for tokens, lengths, labels in DataLoader(samples[:320], batch_size=32, shuffle=True, collate_fn=collate):
        optimizer.zero_grad()
        criterion(model(tokens, lengths), labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
        optimizer.step()
    scheduler.step()

model.eval()
tokens, lengths, labels = collate(samples[320:])
with torch.no_grad():
    score = (torch.round(torch.sigmoid(model(tokens, lengths))) == labels).float().mean().item()
