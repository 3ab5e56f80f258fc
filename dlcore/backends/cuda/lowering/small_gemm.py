"""Small matrix products in bfloat16, which share a launch with the work around them."""

from math import gcd, prod
from typing import NamedTuple

from dlcore.backends.cuda.kernel import Kernel, load_kernel
from dlcore.backends.cuda.lowering.gemm import Algorithm
from dlcore.backends.cuda.lowering.lines import LANES, Lines
from dlcore.backends.cuda.lowering.plan import Plan
from dlcore.backends.cuda.lowering.registry import schedule
from dlcore.backends.memory import ceil_div
from dlcore.ir.dtypes import BFLOAT16
from dlcore.ir.graph import Op
from dlcore.ir.primitives import MatMul, MatMulStrides

# A block's share of the result, its step along K, and a thread's share of a step: see the kernel.
_TILE_M, _TILE_N, _TILE_K = 128, 32, 32
_ROWS, _COLUMNS, _TERMS = 2, 4, 8
# Past these cuBLAS gains more than a launch costs: it splits long sums, and reuses what it has loaded.
_MOST_LOADS_EACH, _MOST_STEPS_IN_ALL, _MOST_BLOCKS = 200, 512, 128
_LOADS_IN_FLIGHT = 20


class _GemmOperand(NamedTuple):
    """Mirrors the kernel's struct `Operand`, and says how many `lanes` one load takes."""

    offset: int
    stride: int
    count: int  # type: ignore[assignment]
    is_k_major: bool
    lanes: int


def _operands(strides: MatMulStrides) -> list[_GemmOperand]:
    a, b = strides.a, strides.b
    operands = []
    for place, count, each, is_k_major in (
        (a, strides.m, _ROWS, not a.transposed),
        (b, strides.n, _COLUMNS, b.transposed),
    ):
        run = gcd(_TERMS, strides.k) if is_k_major else gcd(each, count)
        lanes = gcd(run, place.offset, place.row_stride)
        operands.append(_GemmOperand(place.offset, place.row_stride, count, is_k_major, lanes))
    return operands


def _loads_in_a_step(strides: MatMulStrides) -> int:
    a, b = _operands(strides)
    return _TERMS * _ROWS // a.lanes + _TERMS * _COLUMNS // b.lanes


def _lines(strides: MatMulStrides) -> Lines:
    """Describes the blocks. Their strips are those of a sum over the result's rows."""
    return Lines(1, strides.m, strides.n, splits=ceil_div(strides.m, _TILE_M))


class SmallMatMul(Algorithm):
    """Runs a `MatMul` with `strides` on tensor cores, in `kernels/small_gemm.cu`."""

    @staticmethod
    def suits(op: MatMul, precision: str) -> bool:
        strides = op.strides
        if precision != "bfloat16" or strides is None or prod(strides.batch) > 1:
            return False
        steps = ceil_div(strides.k, _TILE_K)
        blocks = ceil_div(strides.m, _TILE_M) * ceil_div(strides.n, _TILE_N)
        is_short = steps * _loads_in_a_step(strides) <= _MOST_LOADS_EACH
        return is_short and blocks <= _MOST_BLOCKS and blocks * steps <= _MOST_STEPS_IN_ALL

    @property
    def kernel(self) -> Kernel:
        """The kernel, which depends on the operands' order and alignment but on no size."""
        strides = self.op.strides
        a, b = _operands(strides)
        constants = {
            "A_K_MAJOR": a.is_k_major, "A_LANES": a.lanes, "B_K_MAJOR": b.is_k_major, "B_LANES": b.lanes,
            "C_LANES": gcd(LANES, strides.n),
            "IN_FLIGHT": max(1, _LOADS_IN_FLIGHT // _loads_in_a_step(strides)),
        }  # fmt: skip
        return load_kernel("small_gemm.cu", "small_gemm", BFLOAT16, "", **constants)


@schedule.register
def _small_gemm(how: SmallMatMul, plan: Plan, op: Op) -> None:
    (a, b), (c,), strides = op.inputs, op.outputs, how.op.strides
    rows, columns = _operands(strides)
    plan.task(how.kernel, _lines(strides), [c], a=a, rows=rows, b=b, columns=columns, k=strides.k, c=c)
