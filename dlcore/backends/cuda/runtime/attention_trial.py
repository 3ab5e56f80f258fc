"""The first-use check of the fused attention kernels, against the decomposition that they replace."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from dlcore.backends.base import Backend
from dlcore.backends.cuda.lowering.attention import (
    FUNCTIONS,
    AttentionVariant,
    FlashAttention,
    attention_kernel,
    with_flash_attention,
)
from dlcore.backends.cuda.runtime.first_use import Trial, trial_of
from dlcore.backends.numpy import NumpyBackend
from dlcore.ir.attention import Attention, AttentionGrad
from dlcore.ir.dtypes import BOOL, FLOAT32, INT64
from dlcore.ir.graph import Op, Program, Spec, Value
from dlcore.ir.layout import to_memory

# Each side has several tiles and a ragged last one, and fills each stage of shared memory more than once.
_HEADS, _KEY_HEADS, _QUERIES, _KEYS = 4, 2, 139, 149
# Of a result's largest element. Rounding the weights and then the result to bfloat16 costs about 2^-8.
_TOLERANCE = 2.0**-6


@trial_of.register
def _trial(flash: FlashAttention) -> Trial:
    sources = (attention_kernel(flash.variant, function).entry for function in FUNCTIONS)
    return Trial(
        "a fused attention kernel", "".join(sources), partial(agrees_with_decomposition, flash.variant)
    )


def _arrays(variant: AttentionVariant) -> list[np.ndarray]:
    """Returns the output's gradient, `delta` and the operands, in numbers that bfloat16 holds exactly."""
    rng = np.random.default_rng(0)

    def sample(heads: int, length: int, size: int) -> np.ndarray:
        return (rng.integers(-16, 17, (1, heads, length, size)) / 8).astype(FLOAT32)

    arrays = [sample(_HEADS, _QUERIES, size) for size in (variant.value_size, 1, variant.key_size)]
    arrays += [sample(_KEY_HEADS, _KEYS, size) for size in (variant.key_size, variant.value_size)]
    arrays.append(np.array(variant.key_size**-0.5, FLOAT32))
    if variant.mask_dtype:
        mask = sample(1, _QUERIES, _KEYS)
        arrays.append(mask < 1 if variant.mask_dtype == BOOL else mask)
    if variant.has_dropout:
        arrays += [*(np.array(counter, INT64) for counter in (1, 2, 3)), np.array(0.25, FLOAT32)]
    return arrays


def _run(backend: Backend, program: Program, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    constants = {x: x.constant for op in program.ops for x in op.inputs if x.constant is not None}
    outputs = [y.root for y in program.outputs]
    run = backend.bind(Program([*program.inputs, *constants], [], outputs))
    results = run([backend.upload(to_memory(array)) for array in (*arrays, *constants.values())], [])
    return list(map(backend.download, results, (y.spec for y in outputs)))


def agrees_with_decomposition(variant: AttentionVariant, backend: Backend) -> bool:
    """Compares all three kernels with the decomposition. NumPy runs that, so it needs no more kernels."""
    arrays = _arrays(variant)
    grad, delta, *operands = inputs = [Value(Spec(array.shape, array.dtype.name)) for array in arrays]
    first_draw = 5 if variant.has_dropout else None
    attention = Attention(variant.is_causal, variant.mask_dtype is not None, first_draw, is_bfloat16=True)

    forward = Op(attention, operands).outputs
    grads = Op(AttentionGrad(attention), [grad, delta, *forward[1:], *operands]).outputs
    fused = with_flash_attention(Program(inputs, [], [*forward, *grads[:3]]), lambda flash: flash)

    parts = attention.decompose(*operands)
    grad_parts = AttentionGrad(attention).decompose(grad, delta, *parts[1:], *operands)
    general = Program(inputs, [], [*parts, *grad_parts[:3]])

    pairs = zip(_run(backend, fused, arrays), _run(NumpyBackend(), general, arrays), strict=True)
    return all(abs(found - expected).max() <= _TOLERANCE * abs(expected).max() for found, expected in pairs)
