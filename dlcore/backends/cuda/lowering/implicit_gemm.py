"""Convolution on tensor cores, as an implicit GEMM: the im2col matrix is never stored."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from math import prod
from typing import Any, NamedTuple

from dlcore.backends.cuda.kernel import Kernel, Resources, load_kernel
from dlcore.backends.cuda.lowering.gemm import Algorithm
from dlcore.backends.cuda.lowering.lines import LANES, Lines
from dlcore.backends.cuda.lowering.plan import Plan, Slot
from dlcore.backends.cuda.lowering.pointwise import fill_with_zeros
from dlcore.backends.cuda.lowering.reductions import finish_moments, sum_arrays, sum_stored
from dlcore.backends.cuda.lowering.registry import schedule
from dlcore.backends.cuda.lowering.tiles import Problem, Tile
from dlcore.backends.cuda.target import Grid
from dlcore.backends.memory import ceil_div
from dlcore.ir import primitives as p
from dlcore.ir.dtypes import BFLOAT16, FLOAT32, FLOAT64, ITEMSIZE
from dlcore.ir.graph import Op, Spec, Value
from dlcore.ir.windows import ConvDim

_CHUNK_BYTES = 16
_OPERAND_DTYPES = {"bfloat16": BFLOAT16, "tf32": FLOAT32}
# The input's gradient has a copy of the main loop for each phase of the strides.
_MOST_PHASES = 4
_MOST_TILES_FOR_ONE_BLOCK = 1024
_FUNCTIONS = {
    p.Conv: "conv_forward",
    p.ConvInputGrad: "conv_input_grad",
    p.ConvWeightGrad: "conv_weight_grad",
}


@dataclass(frozen=True)
class ImplicitGemmConv(Algorithm):
    """Convolves on tensor cores, in `kernels/implicit_gemm.cu`.

    With `has_moments`, in bfloat16 only, it also gives the result's `Moments`.
    """

    tile: Tile
    has_moments: bool = False

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        moments = [Spec((1, self.op.conv.out_channels, 1, 1), FLOAT32)] * 2
        return [*super().specs(*inputs), *moments * self.has_moments]

    def applied(self, a: Value, b: Value) -> Value:
        return Op(self, [a, b]).outputs[0]

    @staticmethod
    def suits(op: Any, precision: str) -> bool:
        if precision not in _OPERAND_DTYPES or op.conv.groups > 1:
            return False
        strided = [axis for axis in (op.conv.rows, op.conv.columns) if axis.stride > 1]
        has_phases = all(axis.dilation == 1 for axis in strided)
        has_few = prod(axis.stride for axis in strided) <= _MOST_PHASES
        return not isinstance(op, p.ConvInputGrad) or (has_phases and has_few)


def moments_beside(y: Value) -> Sequence[Value]:
    """Returns the mean and the variance of `y`, if the kernel that makes it gives those too."""
    made = y.producer
    return made.outputs[1:] if made and isinstance(made.primitive, ImplicitGemmConv) else ()


def problem_of(op: Any, precision: str) -> Problem:
    """Returns the GEMM that a pass of convolution comes to."""
    itemsize = ITEMSIZE[_OPERAND_DTYPES[precision]]
    problem, chunk = partial(Problem, itemsize=itemsize), _CHUNK_BYTES // itemsize
    conv, axes = op.conv, (op.conv.rows, op.conv.columns)
    pixels, k = conv.batch * conv.rows.out * conv.columns.out, prod(conv.weight[1:])
    if isinstance(op, p.Conv):
        return problem(pixels, conv.out_channels, k, True, conv.in_channels % chunk == 0)
    is_aligned = conv.in_channels % chunk == conv.out_channels % chunk == 0
    if isinstance(op, p.ConvWeightGrad):
        return problem(k, conv.out_channels, pixels, False, is_aligned, can_split=True)
    # The largest of the phases.
    cells = conv.batch * prod(ceil_div(axis.size, axis.stride) for axis in axes)
    terms = conv.out_channels * prod(ceil_div(axis.kernel_size, axis.stride) for axis in axes)
    return problem(cells, conv.in_channels, terms, False, is_aligned, prod(axis.stride for axis in axes))


def _wgmma_source(columns: int) -> str:
    """Prints d (64 x `columns`) += a @ b for a warpgroup, which names each accumulator as an operand."""
    count = columns // 2
    registers = ", ".join(f"%{k}" for k in range(count))
    accumulators = ", ".join(f'"+f"(d[{k // 4}][{k % 4}])' for k in range(count))
    return f"""#ifdef __CUDA_ARCH__
template <bool TRANSPOSE_A, bool TRANSPOSE_B>
__device__ void wgmma(float (&d)[{count // 4}][4], unsigned long long a, unsigned long long b) {{
  asm volatile("wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.bf16.bf16 {{{registers}}}, "
               "%{count}, %{count + 1}, 1, 1, 1, %{count + 2}, %{count + 3};"
               : {accumulators}
               : "l"(a), "l"(b), "n"(int(TRANSPOSE_A)), "n"(int(TRANSPOSE_B)));
}}
#endif
"""


def kernel_of(how: ImplicitGemmConv) -> Kernel:
    """Returns the kernel for one layer and one tile, at any size of batch and image."""
    conv, tile = how.op.conv, how.tile
    resources = tile.resources(problem_of(how.op, how.precision))
    constants = {
        "CHANNELS": conv.in_channels, "FILTERS": conv.out_channels,
        "TILE_M": tile.m, "TILE_N": tile.n, "WARPS_M": tile.warps_m, "WARPS_N": tile.warps_n,
        "STAGES": tile.stages, "WGMMA": tile.wgmma, "IN_FLIGHT": tile.in_flight,
        "SHARED_BYTES": resources.shared_bytes,
    }  # fmt: skip
    function = "conv_forward_with_sums" if how.has_moments else _FUNCTIONS[type(how.op)]
    prelude = [
        f"#define {name} (KernelAxis{{{axis.kernel_size}, {axis.stride}, {axis.pad}, {axis.dilation}}})\n"
        for name, axis in (("KERNEL_ROWS", conv.rows), ("KERNEL_COLUMNS", conv.columns))
    ]
    prelude.append(_wgmma_source(tile.n // tile.warps_n))
    dtype = _OPERAND_DTYPES[how.precision]
    kernel = load_kernel("implicit_gemm.cu", function, dtype, "".join(prelude), **constants)
    return _with_resources(kernel, resources)


@cache
def _with_resources(kernel: Kernel, resources: Resources) -> Kernel:
    """Returns one object for each source, as `make_kernel` does."""
    return replace(kernel, resources=resources)


class _ConvExtent(NamedTuple):
    """Mirrors the kernels' struct `Extent`."""

    size: int
    positions: int
    multiplier: int
    shift: int

    @staticmethod
    def of(op: Any, axis: ConvDim) -> "_ConvExtent":
        size, positions = axis.size, axis.out
        if isinstance(op, p.ConvInputGrad):
            size, positions = axis.out, ceil_div(axis.size, axis.stride)
        shift = 31 + (positions - 1).bit_length()
        # It is at least 2^31, and goes as the int with the same bits.
        return _ConvExtent(size, positions, ceil_div(1 << shift, positions) - (1 << 32), shift)


def _rows(count: int, width: int) -> Lines:
    lanes = 1 if width % LANES else LANES
    return Lines(1, count, width // lanes, lanes=lanes)


def _finish_moments(plan: Plan, lines: Lines, sums: list[Slot], samples: int, moments: list[Value]) -> None:
    """Computes the mean and the variance from each tile's sums of the samples and of their squares."""
    channels = moments[0].size
    if lines.along > _MOST_TILES_FOR_ONE_BLOCK:
        totals = [Slot(channels, FLOAT64) for _ in sums]
        sum_stored(plan, lines.split(), sums, totals)
        sums, lines = totals, _rows(1, channels)
    origins = Slot(channels, FLOAT32)
    fill_with_zeros(plan, origins)
    finish_moments(plan, lines, [*sums, origins], samples, moments)


@schedule.register
def _implicit_gemm(how: ImplicitGemmConv, plan: Plan, op: Op) -> None:
    (a, b), (result, *moments), problem = op.inputs, op.outputs, problem_of(how.op, how.precision)
    conv = how.op.conv
    rows, columns = (_ConvExtent.of(how.op, axis) for axis in (conv.rows, conv.columns))

    def launch(splits: int = 1, **arguments: Any) -> None:
        grid = Grid(how.tile.count(problem) * splits, (how.tile.threads, 1, 1))
        plan.launch(kernel_of(how), grid, batch=conv.batch, rows=rows, columns=columns, **arguments)

    if moments:
        lines = _rows(ceil_div(problem.m, how.tile.m), problem.n)
        sums, squares = Slot(lines.size, FLOAT64), Slot(lines.size, FLOAT64)
        launch(x=a, weights=b, y=result, sums=sums, squares=squares)
        _finish_moments(plan, lines, [sums, squares], problem.m, moments)
    elif isinstance(how.op, p.Conv):
        launch(x=a, weights=b, y=result)
    elif isinstance(how.op, p.ConvInputGrad):
        launch(grad=a, weights=b, height=conv.rows.size, width=conv.columns.size, x_grad=result)
    else:
        steps = min(how.tile.steps_in_a_split(problem), problem.steps)
        splits = ceil_div(problem.steps, steps)
        parts = Slot(splits * result.size, FLOAT32) if splits > 1 else result
        launch(splits, x=a, grad=b, steps=steps, partial_sums=parts)
        if splits > 1:
            sum_arrays(plan, _rows(splits, result.size), [parts], [result])
