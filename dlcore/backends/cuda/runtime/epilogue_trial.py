"""The first-use check of an input gradient with an epilogue."""

from dataclasses import replace
from functools import partial

import numpy as np

from dlcore.backends.base import Backend
from dlcore.backends.cuda.lowering.epilogues import InputGradWithEpilogue
from dlcore.backends.cuda.runtime.first_use import _MAX_SIGNS, Trial, _general, _small, trial_of
from dlcore.ir import build
from dlcore.ir.dtypes import BFLOAT16, FLOAT32
from dlcore.ir.graph import Op, Program, Spec, Value
from dlcore.ir.primitives import Elementwise


def _agrees_with_general_path(fused: InputGradWithEpilogue, backend: Backend) -> bool:
    """Compares the kernel with im2col and a separate formula, on a small batch of -1, 0 and 1.

    The gradient is then exact, so what is stored must be equal. Only the order of the sums differs.
    """
    whole, conv = fused.how.op.conv.input, _small(fused.how.op.conv)
    how = replace(fused.how, op=replace(fused.how.op, conv=conv))
    fused = replace(fused, how=how, shapes=tuple(conv.input if own == whole else own for own in fused.shapes))
    inputs = [Value(Spec(shape, FLOAT32)) for shape in (*how.op.operand_shapes, *fused.shapes)]
    operands = list(map(build.cast, inputs, (BFLOAT16, *fused.formula.input_dtypes)))
    gradient = _general(how).applied(*operands[:2])
    apart = Op(Elementwise(fused.formula, conv.input), [gradient, *operands[2:]]).outputs
    outputs = [build.cast(y, FLOAT32) for y in (*Op(fused, operands).outputs, *apart)]

    rng, share = np.random.default_rng(0), min(1, _MAX_SIGNS / conv.out_channels)
    signs = [rng.integers(-1, 2, x.size) * (rng.random(x.size) < share) for x in inputs]
    results = backend.bind(Program(inputs, [], outputs))(
        [backend.upload(x.astype(FLOAT32)) for x in signs], []
    )
    arrays = list(map(backend.download, results, (y.spec for y in outputs)))
    pairs = list(zip(arrays[: len(apart)], arrays[len(apart) :], strict=True))
    with np.errstate(invalid="ignore"):  # A formula may divide by one of the zeros.
        for found, terms in pairs[: fused.sums]:
            columns = terms.reshape(-1, conv.in_channels).astype(np.float64)
            expected, bound = columns.sum(0), 1e-5 * np.nan_to_num(np.abs(columns).sum(0))
            if not np.isclose(found, expected, rtol=0, atol=bound, equal_nan=True).all():
                return False
    return all(np.array_equal(*pair, equal_nan=True) for pair in pairs[fused.sums :])


@trial_of.register
def _epilogue_trial(fused: InputGradWithEpilogue) -> Trial:
    kernel = fused.kernel
    return Trial(
        f"a tensor-core kernel ({kernel.name})", kernel.entry, partial(_agrees_with_general_path, fused)
    )
