"""Sums over ranks."""

import numpy as np

from dlcore import ranks
from dlcore.backends.numpy.arrays import Array, Arrays, compute
from dlcore.ir.primitives import AllReduce


@compute.register
def _all_reduce(op: AllReduce, x: Array) -> Arrays:
    total = np.array(x, order="C")
    ranks.all_reduce(total.reshape(-1))
    return [total]
