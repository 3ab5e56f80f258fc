"""Reference definitions of scattering, sorting and scanning."""

import numpy as np

from dlcore.backends.numpy.arrays import Array, Arrays, compute
from dlcore.ir.indexing import Argsort, Scatter
from dlcore.ir.scan import Scan

_UFUNCS = {"add": np.add, "sum": np.add, "multiply": np.multiply, "product": np.multiply, "max": np.maximum}


@compute.register
def _scatter(op: Scatter, tables: Array, source: Array, index: Array) -> Arrays:
    valid = (index >= 0) & (index < tables.shape[1])
    result, places = tables.copy(), (np.nonzero(valid)[0], index[valid])
    if op.kind == "set":
        result[places] = source[valid]
    else:
        _UFUNCS[op.kind].at(result, places, source[valid])
    return [result]


@compute.register
def _argsort(op: Argsort, x: Array) -> Arrays:
    if op.descending:  # Reversing twice keeps equal elements in their order.
        order = x.shape[1] - 1 - x[:, ::-1].argsort(stable=True)[:, ::-1]
    else:
        order = x.argsort(stable=True)
    return [order[:, : op.count]]


@compute.register
def _scan(op: Scan, x: Array, factors: Array | None = None) -> Arrays:
    along = np.s_[:, :: -1 if op.reverse else 1]
    y = x[along].astype(np.int64 if x.dtype == np.int64 else np.float64)
    if factors is None:
        return [_UFUNCS[op.kind].accumulate(y, 1)[along]]
    for i in range(1, y.shape[1]):
        y[:, i] += factors[along][:, i] * y[:, i - 1]
    return [y[along]]
