from math import prod

from dlcore import nn


def build(num_classes, input_shape):
    return nn.Sequential(nn.Flatten(), nn.Linear(prod(input_shape), num_classes))
