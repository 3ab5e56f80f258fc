"""Attention in bfloat16 on tensor cores, in `kernels/attention.cu`: the scores are never stored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from dlcore.backends.cuda.kernel import Kernel, Resources, load_kernel
from dlcore.backends.cuda.lowering.plan import Plan
from dlcore.backends.cuda.lowering.registry import schedule
from dlcore.backends.cuda.target import Grid
from dlcore.backends.memory import ceil_div
from dlcore.ir import build, casts
from dlcore.ir.attention import Attention, AttentionGrad
from dlcore.ir.dtypes import BFLOAT16, FLOAT32, INT64
from dlcore.ir.graph import Op, Primitive, Program, Spec, Value, View
from dlcore.ir.layout import row_major_strides
from dlcore.ir.primitives import Copy
from dlcore.ir.rewrite import rewrite

FORWARD, QUERY_GRAD, KEY_GRAD = FUNCTIONS = "attention_forward", "attention_query_grad", "attention_key_grad"

# Returns the primitive, or None if its kernels are wrong on this machine.
type Vetting = Callable[[Primitive], Primitive | None]

_LARGEST_HEAD = 128
_THREADS, _STAGES, _STEP, _PANEL = 128, 2, 64, 64  # as in the kernels
_SWAP_HEADS_AND_ROWS = 0, 2, 1, 3


class AttentionVariant(NamedTuple):
    """What is compiled into the kernels. Lengths and numbers of heads are arguments."""

    key_size: int
    value_size: int
    is_causal: bool = False
    mask_dtype: str | None = None
    has_dropout: bool = False

    def tile(self, function: str) -> tuple[int, int]:
        """Returns the rows and columns of scores that a block holds at once: as many as spill no register."""
        is_narrow = max(self.key_size, self.value_size) <= _PANEL
        is_plain = self.mask_dtype is None and not self.has_dropout
        if function == FORWARD:
            return (128, 64) if is_narrow and is_plain else (64, 64)
        return (64, 64) if is_narrow else (64, 32)

    def shared_bytes(self, function: str) -> int:
        """Returns the size of the kernel's struct `Shared`."""
        rows, _ = self.tile(function)
        key, value = (2 * _PANEL * ceil_div(size, _PANEL) for size in (self.key_size, self.value_size))
        own = rows * (key if function == FORWARD else key + value)
        statistics = 3 * 4 * _STEP if function == KEY_GRAD else 0
        return own + _STAGES * (_STEP * (key + value) + _STEP * _STEP // 8 + statistics)


@cache
def attention_kernel(variant: AttentionVariant, function: str) -> Kernel:
    """Returns the kernel for one of `FUNCTIONS`."""
    (rows, columns), shared_bytes = variant.tile(function), variant.shared_bytes(function)
    kernel = load_kernel(
        "attention.cu", function, BFLOAT16,
        KEY_SIZE=variant.key_size, VALUE_SIZE=variant.value_size, IS_CAUSAL=variant.is_causal,
        HAS_MASK=variant.mask_dtype is not None, Mask=variant.mask_dtype or FLOAT32,
        HAS_DROPOUT=variant.has_dropout, Counter=INT64 if variant.has_dropout else FLOAT32,
        TILE_M=rows, TILE_N=columns, SHARED_BYTES=shared_bytes,
    )  # fmt: skip
    return replace(kernel, resources=Resources(_THREADS, 2, shared_bytes, capability=(8, 0)))


class AttentionSizes(NamedTuple):
    """Mirrors the kernels' struct."""

    key_heads: int
    group: int
    queries: int
    keys: int


class MaskStrides(NamedTuple):
    """Mirrors the kernels' struct."""

    sample: int = 0
    head: int = 0
    query: int = 0
    key: int = 0


@dataclass(frozen=True)
class FlashPrimitive(Primitive):
    """Takes each array of heads as bfloat16 [N, length, heads * size], which is how projections leave it."""

    variant: AttentionVariant
    sizes: AttentionSizes
    strides: MaskStrides
    first_draw: int

    def launch(self, plan: Plan, function: str, operands: Sequence[Value], **others: Any) -> None:
        query, key, value, scale, *rest = operands
        # The scale stands in for the arguments that the kernel does not read.
        mask = rest[0] if self.variant.mask_dtype else scale
        seed, step, ordinal, probability = rest[-4:] if self.variant.has_dropout else [scale] * 4
        key_heads, group, queries, keys = self.sizes
        heads, length = (key_heads, keys) if function == KEY_GRAD else (key_heads * group, queries)
        blocks = query.shape[0] * heads * ceil_div(length, self.variant.tile(function)[0])
        plan.launch(
            attention_kernel(self.variant, function), Grid(blocks, (_THREADS, 1, 1)),
            query=query, key=key, value=value, scale=scale, mask=mask, strides=self.strides, sizes=self.sizes,
            seed=seed, step=step, ordinal=ordinal, probability=probability, first_draw=self.first_draw,
            **others,
        )  # fmt: skip


class FlashAttention(FlashPrimitive):
    """Computes `Attention` in one launch."""

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        (samples, length, _), heads = inputs[0].shape, self.sizes.key_heads * self.sizes.group
        statistic = Spec((samples, heads, length, 1), FLOAT32)
        return [Spec((samples, length, heads * self.variant.value_size), BFLOAT16), statistic, statistic]


class FlashAttentionGrad(FlashPrimitive):
    """Computes `AttentionGrad`, but for the mask's gradient, in two launches."""

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        return [x.spec for x in inputs[4:7]]


@schedule.register
def _flash_attention(flash: FlashAttention, plan: Plan, op: Op) -> None:
    output, peak, log_total = op.outputs
    flash.launch(plan, FORWARD, op.inputs, output=output, peak=peak, log_total=log_total)


@schedule.register
def _flash_attention_grad(flash: FlashAttentionGrad, plan: Plan, op: Op) -> None:
    given = dict(zip(("grad", "delta", "peak", "log_total"), op.inputs, strict=False))
    query_grad, key_grad, value_grad = op.outputs
    flash.launch(plan, QUERY_GRAD, op.inputs[4:], **given, query_grad=query_grad)
    flash.launch(plan, KEY_GRAD, op.inputs[4:], **given, key_grad=key_grad, value_grad=value_grad)


def _variant_for(attention: Attention, operands: Sequence[Value]) -> AttentionVariant | None:
    """Returns None for operands that the kernels do not take."""
    query, _, value = operands[:3]
    sizes = query.shape[3], value.shape[3]
    if query.dtype != FLOAT32 or max(sizes) > _LARGEST_HEAD or not all(x.size for x in operands):
        return None
    mask_dtype = operands[4].dtype if attention.has_mask else None
    return AttentionVariant(*sizes, attention.is_causal, mask_dtype, attention.first_draw is not None)


def _by_heads(x: Value, like: Value) -> Value:
    """Turns bfloat16 [N, L, H * E] into float32 [N, H, L, E]."""
    samples, heads, length, size = like.shape
    return casts.widened(
        build.permute(build.reshape(x, (samples, length, heads, size)), _SWAP_HEADS_AND_ROWS)
    )


class _Substitution:
    """Replaces each operation of attention that the kernels take."""

    def __init__(self, program: Program, vetted: Vetting) -> None:
        self._vetted, self._is_narrow = vetted, program.precision == BFLOAT16
        self._narrow: dict[Value, Value] = {}  # The gradient reads the forward pass's copies.
        used = {*program.results, *(x for op in program.ops for x in op.inputs)}
        # A mask's gradient is as large as the scores. Its forward pass decomposes too, to round them alike.
        self._learns_mask = {
            made
            for op in program.ops
            if isinstance(op.primitive, AttentionGrad) and used.intersection(op.outputs[3:])
            for made in (op, op.inputs[2].producer)
        }

    def _narrowed(self, x: Value) -> Value:
        """Rounds `x` before any slicing, so that the formula that makes q, k and v can store bfloat16."""
        if x not in self._narrow:
            op = x.producer
            is_moved = op and isinstance(op.primitive, View | Copy) and len(op.inputs) == 1
            if op and is_moved and op.inputs[0].size <= 3 * x.size:
                self._narrow[x] = op.primitive(self._narrowed(*op.inputs))
            else:
                self._narrow[x] = casts.narrow_source(x, BFLOAT16) or build.cast(x, BFLOAT16)
        return self._narrow[x]

    def _by_rows(self, x: Value) -> Value:
        """Undoes `_by_heads`."""
        samples, heads, length, size = x.shape
        swapped = build.permute(self._narrowed(x), _SWAP_HEADS_AND_ROWS)
        return build.reshape(swapped, (samples, length, heads * size))

    def __call__(self, op: Op, inputs: list[Value]) -> Sequence[Value] | None:
        is_grad = isinstance(op.primitive, AttentionGrad)
        attention, operands = (op.primitive.attention, inputs[4:]) if is_grad else (op.primitive, inputs)
        if not isinstance(attention, Attention) or op in self._learns_mask:
            return None
        variant = _variant_for(attention, operands) if attention.is_bfloat16 or self._is_narrow else None
        if variant is None:
            return None
        query, key, value, scale, *rest = operands
        strides = MaskStrides()
        if attention.has_mask:
            shape = rest[0].shape
            steps = zip(shape, row_major_strides(shape), strict=True)
            strides = MaskStrides(*(stride * (size > 1) for size, stride in steps))
            rest[0] = build.reshape(rest[0], (rest[0].size,))
        if variant.has_dropout:
            rest[-1] = build.cast(rest[-1], FLOAT32)
        sizes = AttentionSizes(key.shape[1], query.shape[1] // key.shape[1], query.shape[2], key.shape[2])
        settings = variant, sizes, strides, attention.first_draw or 0
        if not self._vetted(FlashAttention(*settings)):  # One trial covers both passes.
            return None
        given = [*map(self._by_rows, (query, key, value)), build.cast(scale, FLOAT32), *rest]
        if not is_grad:
            output, *statistics = Op(FlashAttention(*settings), given).outputs
            return [_by_heads(output, op.outputs[0]), *statistics]
        grads = Op(FlashAttentionGrad(*settings), [self._by_rows(inputs[0]), *inputs[1:4], *given]).outputs
        return [*map(_by_heads, grads, op.outputs[:3]), *op.outputs[3:]]  # Nothing reads the mask's.


def with_flash_attention(program: Program, vetted: Vetting) -> Program:
    """Returns the program with fused kernels for its attention in bfloat16, where `vetted` accepts them."""
    if not any(isinstance(op.primitive, Attention | AttentionGrad) for op in program.ops):
        return program
    return replace(rewrite(program, _Substitution(program, vetted)), precision=program.precision)
