"""The small GEMM gives float64's products, shares launches, and is checked before its first use."""

import numpy as np
import pytest

from dlcore import backends
from dlcore.backends.cuda import kernel
from dlcore.backends.cuda.lowering.small_gemm import SmallMatMul
from dlcore.backends.cuda.runtime import small_gemm_trial
from dlcore.backends.cuda.runtime.first_use import trial_of
from dlcore.ir import build
from dlcore.ir.dtypes import BFLOAT16, FLOAT32
from dlcore.ir.graph import Program, Spec, Value
from dlcore.ir.primitives import MatMul, MatMulStrides, MatrixStrides

pytestmark = pytest.mark.cuda


@pytest.fixture
def backend(_cuda_for_marked_tests):
    backend = backends.get_backend("cuda")
    if BFLOAT16 not in backend.precisions:
        pytest.skip("this GPU has no bfloat16 tensor cores")
    return backend


def random_product(seed):
    """Returns a product with offsets and padded rows, its operands' buffers, and their matrices.

    The seed's low bits choose the transpositions, and the rest the alignment. What lies between rows is NaN.
    """
    rng, unit = np.random.default_rng(seed), (8, 1, 2, 4)[seed // 4 % 4]
    m, k, n = (unit * int(rng.integers(low // unit, 2 * low // unit) | 1) for low in (136, 104, 40))
    places, buffers, matrices = [], [], []
    for shape, transposed in ((m, k), bool(seed & 1)), ((k, n), bool(seed & 2)):
        rows, length = shape[::-1] if transposed else shape
        offset, stride = 8 * int(rng.integers(1, 4)), length + 8 * int(rng.integers(3))
        buffer = np.full(offset + rows * stride, np.nan, np.float32)
        stored = buffer[offset:].reshape(rows, stride)[:, :length]
        stored[:] = (rng.standard_normal(stored.shape, np.float32).view(np.int32) >> 16 << 16).view(FLOAT32)
        places.append(MatrixStrides(offset, (), stride, transposed))
        buffers.append(buffer)
        matrices.append((stored.T if transposed else stored).astype(np.float64))
    op = MatMul(strides=MatMulStrides((), m, k, n, *places, MatrixStrides(0, (), n)))
    return SmallMatMul(op, "bfloat16", FLOAT32), buffers, matrices


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed not in (1, 2, 4, 7))) for seed in range(32)]
)
def test_random_products(backend, seed):
    how, buffers, (a, b) = random_product(seed)
    inputs = [Value(Spec(buffer.shape, FLOAT32)) for buffer in buffers]
    c = how(*(build.cast(x, BFLOAT16) for x in inputs))
    (result,) = backend.bind(Program(inputs, [], [c]))(list(map(backend.upload, buffers)), [])
    error = backend.download(result, c.spec).reshape(c.shape) - a @ b
    assert (np.abs(error) <= 1e-6 * (np.abs(a) @ np.abs(b))).all()


def test_the_first_use_check_runs_the_same_kernel():
    for seed in range(32):
        how = random_product(seed)[0]
        assert SmallMatMul(small_gemm_trial._probe(how)[0], "bfloat16", FLOAT32).kernel is how.kernel


def test_the_first_use_check_catches_a_wrong_kernel(backend, monkeypatch):
    how = random_product(2)[0]
    assert trial_of(how).passes(backend)
    right = how.kernel
    source = right.preamble.replace("lower[word], upper[word + 1]", "upper[word + 1], lower[word]")
    wrong = kernel.make_kernel("small_gemm", right.parameters, source, right.body, True)
    monkeypatch.setattr(SmallMatMul, "kernel", wrong)
    assert not trial_of(how).passes(backend)
