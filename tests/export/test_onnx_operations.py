"""Each operation and each layer, exported and run at three batch sizes."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import dlcore as dl
from dlcore import nn
from dlcore.errors import UsageError
from dlcore.ir import build
from dlcore.ir import formula as f
from dlcore.nn import functional as F
from dlcore.ops.core import apply
from dlcore.ops.rules import Result
from tests.export.models import Function
from tests.export.runtime import Exported, check_export
from tests.pytorch import cases, normal

IMAGE = (3, 4, 5)


def assigned(index):
    def function(x):
        x = x.clone()
        x[index] = -x[index] * 2
        return x

    return function


def in_memory_order(x, shape):
    return apply(lambda x: Result(build.view(x, shape)), (x,))


OPERATIONS = {
    "input": lambda x: x,
    "one result twice": lambda x: (y := x + 1, y, {"again": y}),
    "a constant": lambda x: dl.zeros(len(x), 2),
    "arithmetic": lambda x: (x - 2) * x / (abs(x) + 1) ** 1.5 + (-x) ** 3 + 2**x,
    "clamps": lambda x: (x.clamp(-0.5, 0.7), x.maximum(x.flip(1)), x.minimum(x * x), x.masked_fill(x < 0, 9)),
    "logic": lambda x: ((x > 0) & ~(x >= 1) | (x != x) | (x == 0), (x > 0).any(1), (x > -2).all((2, 3))),
    "bools": lambda x: (dl.where(x > 0, x > 1, x < -1), (x > 0) < (x > 1), (x > 0) + (x > 1), (x > 0).sum()),
    "integers": lambda x: ((x * 9).long() * 3 - 1, abs((x * 9).int()), (x * 9).long().amax(1)),
    "bytes": lambda x: (y := (abs(x) * 40).to(dl.uint8), y * 7 - 90, -y, y < 30),
    "sums": lambda x: (x.sum(1), x.sum((1, 3), keepdim=True), x.mean((2, 3)), x.var(2), x.std((1, 2, 3))),
    "over the batch": lambda x: (x.sum(0), x - x.mean(0), x.mean(), x.var((0, 2)), x.sum(0) / len(x)),
    "extremes": lambda x: (x.max(1), x.min(3), x.amax((0, 2)), x.argmax(), x.argmin(2, keepdim=True)),
    "softmax": lambda x: (x.softmax(1), x.log_softmax(-1), x.softmax(0)),
    "reshapes": lambda x: (
        x.flatten(),
        x.reshape(-1, 6, 2, 5),
        x.reshape(-1, 3, 2, 10),
        x.reshape(-1, 2, 3, 5),
    ),
    "views of memory": lambda x: [in_memory_order(x, (len(x), *s)) for s in ((60,), (5, 4, 3), (3, 2, 10))],
    "a view as images": lambda x: in_memory_order(x.flatten(1), (len(x), 5, 4, 3)),
    "permute": lambda x: (
        x.permute(2, 0, 3, 1),
        x.transpose(1, 2).flatten(2),
        x.unsqueeze(2).transpose(0, 4),
    ),
    "expand": lambda x: (
        x[:, :1].expand(-1, 7, -1, -1),
        dl.arange(4.0).expand(len(x), 2, 4),
        dl.ones_like(x),
    ),
    "slices": lambda x: (
        x[:, 1],
        x[..., ::2],
        x[:, ::-1, 3:0:-2],
        x[:, 2:2],
        x[-1],
        x.flip(0),
        x[:, None, 1:],
    ),
    "assignment": lambda x: [assigned(i)(x) for i in (np.s_[:, 1], np.s_[..., 1::2], np.s_[:, ::-2, 1:3])],
    "joins": lambda x: (
        dl.cat([x, x * 2]),
        dl.stack(x.split(1, 1), 4),
        dl.cat([dl.ones(len(x), 1, 4, 5), x], 1),
    ),
    "indices": lambda x: (x[:, [2, 0, -1]], x[:, :, [0, 1], [4, 2]], x[:, [0, 1], :, [4, 2]]),
    "an index for each sample": lambda x: x[dl.arange(len(x)), x[:, :, 0, 0].argmax(1)],
    "gather": lambda x: (x.gather(2, x.argmax(2, keepdim=True)), x.index_select(3, dl.tensor([4, 0, 4]))),
    "scatter": lambda x: [
        x.scatter(1, (x[:, :2, 1:] > 0).long(), -x, reduce=r) for r in (None, "add", "multiply")
    ],
    "a strided write to a transposed view": lambda x: ((y := x * 1).transpose(2, 3)[:, :, ::2].add_(1), y),
    "index_add": lambda x: x.index_add(2, dl.tensor([3, 0, 3]), x[:, :, 1:], alpha=2),
    "sorts": lambda x: (
        x.sort(),
        x.round().sort(1, True),
        x.topk(2, 2),
        x.topk(0),
        (x > 0).argsort(),
        x.argsort(0),
    ),
    "a sort with NaN": lambda x: [
        (x.round() / abs(x.flip(1).round())).argsort(3, down) for down in (False, True)
    ],
    "scans": lambda x: (x.cumsum(0), (x > 0).cumsum(2), x.cumprod(3), x.long().cumprod(1), x.logcumsumexp(3)),
    "norms and triangles": lambda x: (
        x.norm(),
        x.norm(3, 1),
        x.norm(np.inf, (2, 3)),
        x.tril(),
        (x > 0).triu(1),
    ),
    "attention": lambda x: (
        F.scaled_dot_product_attention(x, x.flip(2), x[..., :2], is_causal=True),
        F.scaled_dot_product_attention(x, x[:, :1], x[:, 1:2], x[:, :1, :, :4] > 0.5, enable_gqa=True),
        F.scaled_dot_product_attention(x[:, 0], x[:, 1], x[:, 2], dl.ones(4, 4).tril(), scale=0.3),
    ),
    "products": lambda x: (x @ x.transpose(2, 3), x @ dl.arange(5.0), dl.ones(2, 4) @ x),
    "all pairs": lambda x: (x.flatten(1) @ x.flatten(1).T).softmax(1) @ x.flatten(1),
    "a product and a sum": lambda x: x.flatten(1) @ dl.ones(60, 3) + x[:, :, 0, 0],
    "winners": lambda x: (F.max_pool2d(x, 3, 2, 1, return_indices=True), F.adaptive_max_pool2d(x, 3, True)),
    "batch statistics": lambda x: F.batch_norm(x, None, None, training=True),
    "a loss": lambda x: F.cross_entropy(x, x.argmin(1), dl.tensor([1.0, 2, 3]), label_smoothing=0.1),
}


@pytest.mark.parametrize(**cases(OPERATIONS))
def test_operation(case):
    check_export(Function(lambda model, x: case(x)), IMAGE)


@pytest.mark.parametrize("name", [*f.ARITHMETIC, *f.REAL, *f.WHOLE, *f.COMPARISONS, *f.LOGIC])
def test_every_step_of_a_formula(name):
    is_unary = name in ("neg", "abs", "sqrt", "exp", "expm1", "log", "tanh", "cos", "floor", "not")
    dtype = "bool" if name in f.LOGIC else "int64" if name in f.WHOLE else "float32"

    def rule(*operands):
        return Result(build.elementwise(lambda *exprs: f._step(name, *exprs[: 2 - is_unary]), *operands))

    a, b = np.array([[[1e-6, -1e-6, 0, 7, -7, 2.5, -30, np.inf, np.nan]], [[3, -2, 1, -2, 2, 2.5, 4, 1, 1]]])
    inputs = [(x if dtype == "float32" else x[:, :7]).astype(dtype) for x in (a, b)]
    model = Function(lambda model, *operands: apply(rule, operands))
    (got,) = Exported(model, [inputs[0].shape[1:]] * 2, dtypes=dtype)(*inputs)
    np.testing.assert_allclose(got, model.predict(tuple(inputs)), rtol=1e-5)


sides = st.tuples(st.integers(1, 11), st.integers(1, 11))
small = st.tuples(st.integers(1, 4), st.integers(1, 4))
pads = st.tuples(st.integers(0, 3), st.integers(0, 3))


def check_if_valid(make, shape):
    try:
        model = make()
        model.predict(normal(1, *shape))
    except UsageError:
        assume(False)
    return check_export(model, shape, batches=(3,))


@given(sides, small, small, pads | st.just("same"), small, st.sampled_from([1, 2, 4]))
def test_convolutions(sides, kernel, stride, padding, dilation, groups):
    check_if_valid(lambda: nn.Conv2d(4, 8, kernel, stride, padding, dilation, groups), (4, *sides))


@given(sides, small, small, pads, st.integers(1, 2), st.booleans(), st.sampled_from([None, 3]))
def test_pooling(sides, kernel, stride, padding, dilation, ceil_mode, divisor):
    window = kernel, stride, tuple(min(pad, size // 2) for pad, size in zip(padding, kernel, strict=True))

    def pools(model, x):
        averages = [F.avg_pool2d(x, *window, ceil_mode, counted, divisor) for counted in (False, True)]
        return F.max_pool2d(x, *window, dilation, ceil_mode), *averages

    exported = check_if_valid(lambda: Function(pools), (2, *sides))
    assert dilation > 1 or "Gather" not in exported.operators


@given(sides, sides)
def test_adaptive_pooling(sides, wanted):
    pools = Function(lambda model, x: (F.adaptive_max_pool2d(x, wanted), F.adaptive_avg_pool2d(x, wanted)))
    check_export(pools, (2, *sides), batches=(3,))
