"""The first-use check of the small GEMM."""

from functools import partial

import numpy as np

from dlcore.backends.base import Backend
from dlcore.backends.cuda.lowering.gemm import CublasMatMul
from dlcore.backends.cuda.lowering.small_gemm import SmallMatMul
from dlcore.backends.cuda.runtime.first_use import Trial, trial_of
from dlcore.ir import build
from dlcore.ir.dtypes import BFLOAT16, FLOAT32
from dlcore.ir.graph import Program, Spec, Value
from dlcore.ir.primitives import MatMul, MatMulStrides, MatrixStrides

# Each is added to a size, which keeps its alignment and gives several blocks and several turns of the loop.
_MORE_M, _MORE_K, _MORE_N, _ALIGNMENT = 136, 104, 40, 8


def _probe(how: SmallMatMul) -> tuple[MatMul, list[int]]:
    """Returns a product of fixed size that has the same kernel, and the sizes of its operands' buffers."""
    given = how.op.strides
    m, k, n = _MORE_M + given.m % _ALIGNMENT, _MORE_K + given.k % _ALIGNMENT, _MORE_N + given.n % _ALIGNMENT
    places, sizes = [], []
    for place, shape in (given.a, (m, k)), (given.b, (k, n)):
        rows, length = shape[::-1] if place.transposed else shape
        offset, stride = place.offset % _ALIGNMENT, length + (place.row_stride - length) % _ALIGNMENT
        places.append(MatrixStrides(offset, (), stride, place.transposed))
        sizes.append(offset + rows * stride)
    return MatMul(strides=MatMulStrides((), m, k, n, places[0], places[1], MatrixStrides(0, (), n))), sizes


def _agrees_with_cublas(how: SmallMatMul, backend: Backend) -> bool:
    """Compares the kernel with cuBLAS on small integers, whose sums are exact in any order."""
    op, sizes = _probe(how)
    inputs, rng = [Value(Spec((size,), FLOAT32)) for size in sizes], np.random.default_rng(0)
    operands = [build.cast(x, BFLOAT16) for x in inputs]
    outputs = [kind(op, how.precision, how.dtype)(*operands) for kind in (SmallMatMul, CublasMatMul)]
    buffers = [backend.upload(rng.integers(-8, 9, size).astype(FLOAT32)) for size in sizes]
    results = backend.bind(Program(inputs, [], outputs))(buffers, [])
    found, expected = map(backend.download, results, (y.spec for y in outputs))
    return np.array_equal(found, expected)


@trial_of.register
def _small_gemm_trial(how: SmallMatMul) -> Trial:
    kernel = how.kernel
    return Trial(f"a tensor-core kernel ({kernel.name})", kernel.entry, partial(_agrees_with_cublas, how))
