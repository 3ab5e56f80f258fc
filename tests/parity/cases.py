"""Real images, and a small network with one of each usual layer."""

from functools import cache

import numpy as np

import dlcore as dl
from dlcore import nn


@cache
def fashion() -> tuple[np.ndarray, np.ndarray]:
    return dl.data.load("fashion-mini")[0].arrays()


def images(count: int = 8, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    x, y = fashion()
    indices = np.random.default_rng(seed).choice(len(x), count, replace=False)
    return x[indices], y[indices]


def small_cnn() -> nn.Sequential:
    return nn.Sequential(
        {
            "scale": nn.Standardize(),
            "conv1": nn.Conv2d(1, 4, 3, stride=2, padding=1),
            "norm": nn.BatchNorm2d(4),
            "relu1": nn.ReLU(),
            "conv2": nn.Conv2d(4, 6, 3),
            "relu2": nn.ReLU(),
            "pool": nn.MaxPool2d(2),
            "flatten": nn.Flatten(),
            "dropout": nn.Dropout(0.3),
            "head": nn.Linear(6 * 6 * 6, 10),
        }
    )
