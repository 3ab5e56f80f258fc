"""Scaled dot-product attention."""

from math import prod
from numbers import Real
from typing import Any

from dlcore.context import context
from dlcore.ir import build, casts
from dlcore.ir.attention import Attention
from dlcore.ir.dtypes import BFLOAT16, BOOL, FLOAT32, NARROW_FLOATS, promote
from dlcore.ir.graph import Op, Value
from dlcore.ir.layout import Shape
from dlcore.nn.arguments import check, fraction
from dlcore.ops import random
from dlcore.ops.core import apply
from dlcore.ops.rules import PythonScalar, Result, expect, expect_floats, sampling
from dlcore.ops.tensor import Tensor


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Computes `softmax(query @ key.mT * scale + attn_mask) @ value`, of shape (..., L, V).

    Args:
        query: Of shape (..., L, E). The leading dimensions of the three inputs broadcast.
        key: Of shape (..., S, E).
        value: Of shape (..., S, V).
        attn_mask: Broadcasts to (..., L, S). A float mask is added to the scores, and a bool mask is true
            where a query may attend. A query that may attend to nothing gives zeros.
        dropout_p: The probability of dropping a weight. It applies in evaluation mode too.
        is_causal: Lets query `i` attend only to the keys up to `i`.
        scale: Defaults to `1 / sqrt(E)`.
        enable_gqa: Lets `key` and `value` have fewer heads, in dimension -3, than `query`. Each then serves a
            run of consecutive heads.
    """
    owner = "scaled_dot_product_attention"
    p = fraction(owner, "dropout_p", dropout_p)
    check(owner, "scale", scale, scale is None or isinstance(scale, Real), "a number or None")
    if isinstance(attn_mask, Tensor) and attn_mask.dtype == FLOAT32 and context.autocast is None:
        narrow = {x.dtype.name if isinstance(x, Tensor) else None for x in (query, key, value)}
        if len(narrow) == 1 and narrow <= set(NARROW_FLOATS):  # PyTorch does not round such a mask.
            wide = query.float(), key.float(), value.float(), attn_mask, p, is_causal
            return scaled_dot_product_attention(*wide, scale=scale, enable_gqa=enable_gqa).to(
                dtype=query.dtype
            )
    dropout = (*random.next_draw(), p) if p else (None,) * 4
    operands = query, key, value, None if scale is None else float(scale), attn_mask, *dropout
    return apply(_attention, operands, (bool(is_causal), bool(enable_gqa)))


def _attention(
    query: Value, key: Value, value: Value, scale: Value | None, mask: Value | None, *rest: Any
) -> Result:
    *dropout, is_causal, enable_gqa = rest
    batch = _batch_shape(query, key, value, enable_gqa)
    # With one leading dimension it counts samples, unless it is known to count heads.
    has_heads = len(batch) > 1 or enable_gqa
    lead, heads = (batch[:-1], batch[-1]) if has_heads else (batch, 1)

    def ranked(x: Value) -> Value:
        shape = (1,) * (len(batch) + 2 - x.ndim) + x.shape
        return build.reshape(x, shape if has_heads else (*shape[:-2], 1, *shape[-2:]))

    def in_four_dimensions(x: Value, heads: int) -> Value:
        *own, own_heads, rows, columns = x.shape
        if own_heads not in (1, heads):  # Each head is repeated.
            x = build.reshape(x, (*own, own_heads, 1, rows, columns))
            x = build.expand(x, (*lead, own_heads, heads // own_heads, rows, columns))
        else:
            x = build.expand(x, (*lead, heads, rows, columns))
        return build.reshape(x, (prod(lead), heads, rows, columns))

    q, k, v = map(ranked, (query, key, value))
    shared = k.shape[-3] if k.shape[-3] == v.shape[-3] else heads
    operands = [in_four_dimensions(q, heads), in_four_dimensions(k, shared), in_four_dimensions(v, shared)]
    operands.append(scale or build.scalar(max(query.shape[-1], 1) ** -0.5, promote(query.dtype, FLOAT32)))
    if mask is not None:
        _check_mask(mask, (*batch, query.shape[-2], key.shape[-2]), query.dtype)
        m = ranked(mask)
        is_shared = prod(m.shape[:-3]) == 1
        operands.append(
            build.reshape(m, (1, *m.shape[-3:])) if is_shared else in_four_dimensions(m, m.shape[-3])
        )
    first_draw = None
    if dropout[0] is not None:  # A rank's draws start at its first sample.
        weights = prod(lead), heads * query.shape[-2] * key.shape[-2]
        first_draw = sampling.draw(weights, *dropout[:3]).producer.primitive.first  # type: ignore[union-attr]
        operands += dropout
    is_bfloat16 = all(casts.narrow_source(x, BFLOAT16) for x in (query, key, value))
    output, _, _ = Op(Attention(is_causal, mask is not None, first_draw, is_bfloat16), operands).outputs
    return Result(build.reshape(output, (*batch, *output.shape[2:])))


def _batch_shape(query: Value, key: Value, value: Value, enable_gqa: bool) -> Shape:
    """Checks the three inputs, and returns the leading dimensions of the result."""
    expect(key is not None and value is not None, "a key and a value", None)
    expect_floats(query=query, key=key, value=value)
    got, least = f"shapes {query.shape}, {key.shape} and {value.shape}", 2 + enable_gqa
    expect(min(query.ndim, key.ndim, value.ndim) >= least, f"inputs with at least {least} dimensions", got)
    expect(query.shape[-1] == key.shape[-1], "a query and a key with the same last dimension", got)
    expect(key.shape[-2] == value.shape[-2], "as many values as keys", got)
    if not enable_gqa:
        return build.broadcast_shape(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    heads = query.shape[-3]
    divides = all(x.shape[-3] and heads % x.shape[-3] == 0 for x in (key, value))
    expect(divides, "numbers of key and value heads that divide the query's", got)
    return (*build.broadcast_shape(query.shape[:-3], key.shape[:-3], value.shape[:-3]), heads)


def _check_mask(mask: Value, scores: Shape, dtype: str) -> None:
    expect(not isinstance(mask, PythonScalar), "a tensor as attn_mask", "a number")
    expect(mask.dtype in (BOOL, FLOAT32, dtype), f"an attn_mask of bool or {dtype}", mask.dtype)
    sizes = zip(reversed(mask.shape), reversed(scores), strict=False)
    fits = mask.ndim <= len(scores) and all(size in (1, full) for size, full in sizes)
    expect(fits, f"an attn_mask that broadcasts to {scores}", f"shape {mask.shape}")
