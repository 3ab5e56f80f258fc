"""Gives each product and convolution its algorithm, and lets kernels read bfloat16 directly."""

from collections.abc import Callable, Sequence
from functools import cache, partial

from dlcore.backends.cuda.lowering.counters import read_counters_first
from dlcore.backends.cuda.lowering.epilogues import Vetter, fuse_epilogues
from dlcore.backends.cuda.lowering.gemm import Algorithm
from dlcore.backends.cuda.lowering.implicit_gemm import moments_beside
from dlcore.backends.cuda.lowering.pooling import CompactMaxPool, RoundingMaxPool, fits_a_byte
from dlcore.ir import build, casts
from dlcore.ir import primitives as p
from dlcore.ir.dtypes import BFLOAT16, FLOAT32
from dlcore.ir.graph import Op, Primitive, Program, Spec, Value, View
from dlcore.ir.rewrite import rewrite

PRECISIONS = ("float32", "tf32", "bfloat16")

# Given a product or a pass of convolution, the precision, and whether its result's moments are wanted.
type Chooser = Callable[[Primitive, str, bool], Algorithm]


class _Widening(Primitive):
    """Mixed into an operation whose kernel reads bfloat16 and gives float32."""

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        return [Spec(spec.shape, FLOAT32) for spec in super().specs(*inputs)]


class _MomentsOfNarrow(_Widening, p.Moments): ...


class _MaxPoolGradOfNarrow(_Widening, p.MaxPoolGrad): ...


class _AvgPoolOfNarrow(_Widening, p.AvgPool): ...


class _AvgPoolGradOfNarrow(_Widening, p.AvgPoolGrad): ...


_OF_NARROW: dict[type, type] = {
    p.Moments: _MomentsOfNarrow,
    p.MaxPoolGrad: _MaxPoolGradOfNarrow,
    p.AvgPool: _AvgPoolOfNarrow,
    p.AvgPoolGrad: _AvgPoolGradOfNarrow,
}


def takes_bfloat16(op: Op) -> bool:
    """Returns whether a kernel computes `op`, whose inputs and result are all bfloat16, as it stands."""
    return isinstance(op.primitive, p.Conv | p.ConvInputGrad) and all(x.dtype == BFLOAT16 for x in op.inputs)


class _Lowering:
    """A kernel that reads bfloat16 skips the cast to float32, which is dropped if nothing else needs it."""

    def __init__(self, program: Program, algorithm_for: Chooser, has_tensor_cores: bool) -> None:
        self._algorithm_for, self._has_tensor_cores = algorithm_for, has_tensor_cores
        self._precision, self._users, self._results = program.precision, program.users(), set(program.results)
        self._narrow = cache(partial(casts.narrow_source, dtype=BFLOAT16))

    def __call__(self, op: Op, inputs: list[Value]) -> Sequence[Value] | None:
        primitive = op.primitive
        stored = [self._narrow(x) or x for x in inputs]
        if isinstance(primitive, casts.PRODUCTS):
            return [self._product(op, inputs, stored)]
        if isinstance(primitive, p.Moments) and (moments := moments_beside(stored[0])):
            return moments
        if isinstance(primitive, p.MaxPool):
            return list(map(casts.widened, Op(self._max_pool(op), [self._unshared(op, *stored)]).outputs))
        if stored == inputs:
            return None
        if casts.is_cast(op) and op.outputs[0].dtype == BFLOAT16 and op.outputs[0] not in self._results:
            return stored
        if isinstance(primitive, p.Elementwise):
            return casts.retyped(primitive, stored, [y.dtype for y in op.outputs])
        if type(primitive) in _OF_NARROW:
            return Op(_OF_NARROW[type(primitive)](**vars(primitive)), stored).outputs
        return None

    def _product(self, op: Op, inputs: list[Value], stored: list[Value]) -> Value:
        (result,) = op.outputs
        if not all(x.size for x in (*inputs, result)):  # cuBLAS does not promise to handle these.
            return build.full(result.shape, 0, result.dtype)
        # On tensor cores, images come out as bfloat16, and matrices and the weights' gradients as float32.
        gives = BFLOAT16 if isinstance(op.primitive, p.Conv | p.ConvInputGrad) else FLOAT32
        is_narrow = (
            self._has_tensor_cores and result.dtype == gives and all(x.dtype == BFLOAT16 for x in stored)
        )
        product = op.primitive
        if isinstance(product, p.MatMul):  # Its algorithm depends on its sizes.
            product = p.MatMul(strides=product.strides_for(*(x.shape for x in inputs)))
        how = self._algorithm_for(
            product,
            BFLOAT16 if is_narrow else self._precision,
            type(op.primitive) is p.Conv and self._is_normalised(result),
        )
        return how.applied(*(stored if is_narrow else inputs))

    def _is_normalised(self, x: Value) -> bool:
        return any(
            isinstance(user.primitive, p.Moments)
            or (casts.is_widening(user) and self._is_normalised(*user.outputs))
            for user in self._users[x]
        )

    def _unshared(self, pool: Op, x: Value) -> Value:
        """Gives a pool its own copy of an activation, so that the backward pass recomputes that too."""
        op, is_shared = x.producer, len(self._users[pool.inputs[0]]) > 1
        is_unary = op and isinstance(op.primitive, p.Elementwise) and len(op.inputs) == len(op.outputs) == 1
        return op.primitive(*op.inputs) if op and is_unary and is_shared else x

    def _max_pool(self, op: Op) -> p.MaxPool:
        pool, (maxima, indices) = op.primitive, op.outputs
        gradient = p.MaxPoolGrad(pool.rows, pool.columns)
        is_private = indices not in self._results and all(
            r.primitive == gradient for r in self._users[indices]
        )
        if not (is_private and fits_a_byte(pool)):
            return pool
        return (RoundingMaxPool if self._is_only_rounded(maxima) else CompactMaxPool)(pool.rows, pool.columns)

    def _is_only_rounded(self, x: Value) -> bool:
        """Whether all that reads `x`, perhaps after moving it, is casts to bfloat16."""

        def rounds(user: Op) -> bool:
            if isinstance(user.primitive, View | p.Copy) and len(user.inputs) == 1:
                return self._is_only_rounded(*user.outputs)
            return casts.is_cast(user) and user.outputs[0].dtype == BFLOAT16

        return x.dtype == FLOAT32 and x not in self._results and all(map(rounds, self._users[x]))


def lower(program: Program, algorithm_for: Chooser, has_tensor_cores: bool) -> Program:
    """Returns the program with an algorithm for each product. Autocast has already written out its casts."""
    return rewrite(program, _Lowering(program, algorithm_for, has_tensor_cores))


def after_fusion(program: Program, vetted: Vetter) -> Program:
    """Applies the rewrites that need whole formulas. The program is in normal form, and stays so."""
    return read_counters_first(fuse_epilogues(program, vetted))
