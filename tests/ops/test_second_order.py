"""Attention, scans, scatters, sorts and norms have PyTorch's second derivatives."""

import numpy as np
import pytest

from tests.nn.test_attention import attention
from tests.pytorch import as_tensor, cases, compare, normal

INDEX = np.array([[0, 2, 0, 1], [1, 1, 1, 0]])
EMPTY_ROW = np.where(np.arange(4)[:, None] == 1, -np.inf, normal(4, 5))


def assigned(lib, x, rows):
    x = x * x
    x[[2, 0]] = rows
    return x


CASES = {
    "attention": (attention(enable_gqa=True), (2, 4, 4, 3), (2, 2, 5, 3), (2, 2, 5, 2), normal(4, 5)),
    "an empty row": (lambda lib, x: attention()(lib, x[:4], x, x, as_tensor(lib, EMPTY_ROW > 0)), (5, 3)),
    "causal self-attention": (lambda lib, x: attention(is_causal=True)(lib, x, x, x), (2, 2, 4, 3)),
    "cumsum": (lambda lib, x: x.cumsum(0), (4, 2)),
    "cumprod": (lambda lib, x: x.cumprod(1), np.float32([[2, 0, 3, 0, 1], [1, 0.5, -1, 2, 0.3]])),
    "logcumsumexp": (lambda lib, x: x.logcumsumexp(0), (6, 2)),
    "topk": (lambda lib, x: x.topk(3, 0).values, (5, 2)),
    "scatter_add": (lambda lib, x, y: x.scatter_add(1, lib.tensor(INDEX), y), (2, 3), (2, 4)),
    "assignment": (assigned, (3, 2), (2, 2)),
    "norms": (lambda lib, x: x.norm(dim=1) + x.norm(3, 1), (3, 4)),
}


@pytest.mark.parametrize(
    "device",
    ["numpy", "cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.slow])],
    indirect=True,
)
@pytest.mark.parametrize(**cases(CASES))
def test_second_derivatives(device, case):
    function, *inputs = case

    def gradients(lib, *tensors):
        tensors = [x.requires_grad_() for x in tensors]
        y = function(lib, *tensors)
        return lib.autograd.grad((y * y * as_tensor(lib, normal(*y.shape))).sum(), tensors, create_graph=True)

    compare(gradients, *inputs, smooth=False)
