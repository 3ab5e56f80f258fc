"""Eager operations on tensors, without gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from bench.wide.task import Call, Library, Task, labels, normal

_WIDTH = 100
# Of the library, two matrices, and the indices of some of their rows.
_OPERATIONS: dict[str, Callable[[Any, Any, Any, Any], Any]] = {
    "add": lambda lib, a, b, rows: a + b,
    "times a number": lambda lib, a, b, rows: a * 2.5,
    "broadcast": lambda lib, a, b, rows: a / b[0],
    "in place": lambda lib, a, b, rows: a.add_(b),
    "compare": lambda lib, a, b, rows: a < b,
    "square": lambda lib, a, b, rows: a**2,
    "power": lambda lib, a, b, rows: 1.7**a,
    "remainder": lambda lib, a, b, rows: a % 0.7,
    "exp": lambda lib, a, b, rows: a.exp(),
    "log": lambda lib, a, b, rows: a.log(),
    "tanh": lambda lib, a, b, rows: a.tanh(),
    "clamp": lambda lib, a, b, rows: a.clamp(-1, 1),
    "where": lambda lib, a, b, rows: lib.where(a < b, a, b),
    "cast": lambda lib, a, b, rows: a.long(),
    "sum": lambda lib, a, b, rows: a.sum(),
    "sum of rows": lambda lib, a, b, rows: a.sum(1),
    "mean of columns": lambda lib, a, b, rows: a.mean(0),
    "std of columns": lambda lib, a, b, rows: a.std(0),
    "max": lambda lib, a, b, rows: a.max(),
    "max of rows": lambda lib, a, b, rows: a.max(1)[0],
    "argmax of rows": lambda lib, a, b, rows: a.argmax(1),
    "argmax of columns": lambda lib, a, b, rows: a.argmax(0),
    "softmax": lambda lib, a, b, rows: a.softmax(1),
    "matmul": lambda lib, a, b, rows: a.T @ b,
    "transpose": lambda lib, a, b, rows: a.T.contiguous(),
    "reshape": lambda lib, a, b, rows: a.reshape(-1, 20) + 1,
    "slice": lambda lib, a, b, rows: a[:, 3:70].contiguous(),
    "pick rows": lambda lib, a, b, rows: a[rows],
    "select columns": lambda lib, a, b, rows: a.index_select(1, rows[:50] % _WIDTH),
    "add to rows": lambda lib, a, b, rows: a.index_add(0, rows, b),
    "sort": lambda lib, a, b, rows: a.sort(1)[0],
    "sort columns": lambda lib, a, b, rows: a.sort(0)[0],
    "top 5": lambda lib, a, b, rows: a.topk(5)[0],
    "cumsum": lambda lib, a, b, rows: a.cumsum(1),
    "cumprod": lambda lib, a, b, rows: a.cumprod(1),
    "logcumsumexp": lambda lib, a, b, rows: a.logcumsumexp(1),
    "norm of rows": lambda lib, a, b, rows: a.norm(dim=1),
    "tril": lambda lib, a, b, rows: a.tril(),
    "flip": lambda lib, a, b, rows: a.flip(1),
    "cat": lambda lib, a, b, rows: lib.cat([a, b], 1),
    "stack": lambda lib, a, b, rows: lib.stack([a, b]),
    "zeros": lambda lib, a, b, rows: lib.zeros_like(a),
}
# Of a matrix, and a column for each of its elements.
_ALONG_ROWS: dict[str, Callable[[Any, Any], Any]] = {
    "gather": lambda a, columns: a.gather(1, columns),
    "scatter": lambda a, columns: a.scatter(1, columns, a),
    "scatter_add": lambda a, columns: a.scatter_add(1, columns, a),
}
_DRAWS = {
    name: lambda lib, a, b, rows, name=name: getattr(lib, name)(a) for name in ("rand_like", "randn_like")
}


def _operation(function: Callable[..., Any], library: Library, rows: int) -> Call:
    a, b = (library.tensor(np.abs(normal(rows, _WIDTH, seed=seed)) + 0.1) for seed in range(2))
    return partial(function, library.root, a, b, library.tensor(labels(rows, rows)))


def _along_rows(function: Callable[..., Any], library: Library, rows: int) -> Call:
    columns = labels(rows * _WIDTH, _WIDTH).reshape(rows, _WIDTH)
    return partial(function, library.tensor(normal(rows, _WIDTH)), library.tensor(columns))


def _from_an_array(library: Library, rows: int) -> Call:
    return partial(library.root.tensor, normal(rows, _WIDTH))


_task = partial(Task, "tensor", small=3, large=30_000, is_eager_op=True)
TASKS = [
    *(_task(name, partial(_operation, function)) for name, function in _OPERATIONS.items()),
    *(_task(name, partial(_along_rows, function)) for name, function in _ALONG_ROWS.items()),
    *(_task(name, partial(_operation, function), is_comparable=False) for name, function in _DRAWS.items()),
    _task("from an array", _from_an_array),
]
