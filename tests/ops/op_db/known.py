"""The only ways in which dlcore may depart from PyTorch on a sample. Any other fails the test."""

import re
from collections.abc import Callable
from typing import NamedTuple

from tests.ops.op_db.outcomes import Outcome, Verdict
from tests.ops.op_db.samples import Sample
from tests.pytorch import torch


class Departure(NamedTuple):
    names: str  # a pattern for the last part of the function's name
    detail: str  # a pattern to find in the outcome's detail
    applies: Callable[[Sample], bool] = lambda sample: True

    def covers(self, name: str, sample: Sample, outcome: Outcome) -> bool:
        is_named = re.fullmatch(self.names, name.rpartition(".")[2])
        return bool(is_named and re.search(self.detail, outcome.detail) and self.applies(sample))


def _is_scalar(sample: Sample) -> bool:
    return not sample.args[0].ndim


def _is_not_finite(sample: Sample) -> bool:
    return not torch.isfinite(sample.args[0]).all()


def _has_extreme_integer(sample: Sample) -> bool:
    return sample.source == "extreme" and not sample.args[0].is_floating_point()


def _repeats_an_index(sample: Sample) -> bool:
    x, index, _ = sample.args
    places = torch.arange(x.numel()).view(x.shape)[index]
    return places.unique().numel() < places.numel()


def _leaves_ties_open(sample: Sample) -> bool:
    """Without `stable`, PyTorch does not say in which order equal elements come."""
    return not sample.kwargs.get("stable") and sample.args[0].unique().numel() < sample.args[0].numel()


# Other results, each in "Deliberate differences" of docs/from-pytorch.md.
DIFFERENCES = [
    Departure("silu|gelu|softsign", r"not \[nan\], at \[array\(\[(\s*-?inf,?)+\]"),
    Departure("softsign", r"^output 0 has \[-?(1\.|0\.996)", _has_extreme_integer),
    Departure("elu", r"^gradient 0 has \[nan\], .* at \[array\(\[nan\]"),
    Departure("var", r"^gradient 0 has \[nan\], not \[(\s*-?inf)+\]", _is_not_finite),
    Departure("batch_norm", r"^argument 1 has \[nan\], not \[-?inf\]", _is_not_finite),
    Departure("__setitem__", r"^gradient \d has \[0\.\]", _repeats_an_index),
    Departure("binary_cross_entropy_with_logits", r"^output 0 has \[-?inf\], not \[nan\]", _is_not_finite),
    Departure("argsort", r"^output 0 has", _leaves_ties_open),
    Departure("sort|topk", r"^output 1 has", _leaves_ties_open),
    Departure("cumprod", r"^gradient 0 has .*, not \[.*nan\]", _is_not_finite),
    Departure("scaled_dot_product_attention", r"^gradient \d has \[nan\]", _is_not_finite),
]

# Calls that PyTorch refuses, and that have one plain meaning. The pattern is for PyTorch's error.
EXTENSIONS = [
    Departure("max|min|maximum|minimum|pow", r"must be Tensor, not (int|float|bool)|arguments - got \(int, "),
    Departure("numpy", "requires grad"),
    Departure(r"conv\dd", "padding=.same. is not supported for strided"),
    Departure("binary_cross_entropy", "input should be between 0 and 1", lambda s: s.args[0].isnan().any()),
    Departure("__rmod__", "derivative for aten::remainder is not implemented"),
    Departure("clamp", "doesn't match the broadcast shape"),
    Departure("masked_fill", "only supports a 0-dimensional value"),
    Departure("normal_", "must be float, not Tensor"),
    Departure("type", "dtype must be a type", lambda sample: isinstance(sample.args[1], torch.Tensor)),
    Departure("dropout1d", "Expected 2D or 3D input", lambda s: not (s.kwargs["p"] and s.kwargs["training"])),
]

# What dlcore does not support. The pattern is for its own error.
REFUSALS = [
    Departure("cat|gather|index_select", "keyword argument 'out'"),
    Departure("div_?", "keyword argument 'rounding_mode'"),
    Departure("round", "keyword argument 'decimals'"),
    Departure("(log_)?softmax", "keyword argument 'dtype'"),
    Departure(r"\w+_like", "keyword argument '(dtype|device)'"),
    Departure("linspace", "a finite number", _is_not_finite),
    Departure("(log_)?softmax|max|min", "at least one dimension", _is_scalar),
    Departure(r"__i?(and|or)__|__invert__", "expected bool operands .* got u?int"),
    Departure(
        r"b?mm|(__r?)?matmul(__)?|linear|(conv|avg_pool|max_pool)\dd", "a floating-point .*, got u?int"
    ),
    Departure(r"(__[ir]?)?pow(__)?", "integer powers of at most 63"),
    Departure("arange", "whole numbers for a range of u?int"),
    Departure("linspace", r"that u?int\d+ can hold", _has_extreme_integer),
    Departure("norm", "got 'nuc'"),
    Departure("full|index_add_?", "that uint8 can hold, .* got -"),
    Departure("avg_pool[23]d", "divisor_override .* got -"),
    Departure("batch_norm", r"momentum .* got -|got shape \(0,\)"),
    Departure("(group|layer)_norm", "eps .* got -"),
    Departure("embedding", "expected (max_norm|scale_grad_by_freq|sparse) to be"),
]

_ALLOWED = {
    Verdict.DIFFERS: DIFFERENCES,
    Verdict.ACCEPTS: EXTENSIONS,
    Verdict.REFUSES: REFUSALS,
    Verdict.CRASHES: [],
}


def is_expected(name: str, sample: Sample, outcome: Outcome) -> bool:
    if outcome.verdict not in _ALLOWED:
        return True
    return any(departure.covers(name, sample, outcome) for departure in _ALLOWED[outcome.verdict])
