"""The recipe of `dlcore train` in PyTorch, channels-last: `python -m bench.torch_recipe FOLDER EPOCHS`."""

import json
import math
import sys

import torch

import dlcore as dl
from bench.workloads import cnn
from dlcore.workflow.recipes import TrainingRecipe


def test_accuracy(folder: str, epochs: int) -> float:
    torch.manual_seed(0)
    torch.set_num_threads(dl.get_num_threads())
    (x, y), (test_x, test_y) = (map(torch.tensor, part.arrays()) for part in dl.data.load(folder))
    deviation, mean = torch.std_mean(x.float())
    model = cnn(torch.nn).to(memory_format=torch.channels_last)

    def logits(images: torch.Tensor) -> torch.Tensor:
        return model(((images - mean) / deviation).contiguous(memory_format=torch.channels_last))

    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    steps = epochs * math.ceil(len(x) / TrainingRecipe.batch_size)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, TrainingRecipe.lr, steps)
    criterion = torch.nn.CrossEntropyLoss(label_smoothing=TrainingRecipe.label_smoothing)
    for _ in range(epochs):
        for indices in torch.randperm(len(x)).split(TrainingRecipe.batch_size):
            optimizer.zero_grad()
            criterion(logits(x[indices]), y[indices]).backward()
            optimizer.step()
            schedule.step()
    model.eval()
    with torch.inference_mode():
        guesses = torch.cat([logits(images).argmax(1) for images in test_x.split(TrainingRecipe.batch_size)])
    return float((guesses == test_y).float().mean())


if __name__ == "__main__":
    print(json.dumps({"accuracy": test_accuracy(sys.argv[1], int(sys.argv[2]))}))
