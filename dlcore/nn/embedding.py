"""A table of learned vectors."""

from typing import Any, ClassVar, Self

import numpy as np

from dlcore.nn import init
from dlcore.nn.arguments import check, is_number
from dlcore.nn.layer import Layer, count, satisfying
from dlcore.nn.parameter import Parameter
from dlcore.ops.core import Device, apply
from dlcore.ops.functions import as_tensor, zeros
from dlcore.ops.grad_mode import no_grad
from dlcore.ops.rules import embedding as lookup
from dlcore.ops.tensor import Tensor


def check_embedding(
    owner: str, padding_idx: Any, max_norm: Any, scale_grad_by_freq: bool, sparse: bool
) -> None:
    is_index = isinstance(padding_idx, int | np.integer | None) and not isinstance(padding_idx, bool)
    check(owner, "padding_idx", padding_idx, is_index, "an integer or None")
    check(owner, "max_norm", max_norm, max_norm is None, "None, since renormalising is not supported")
    check(owner, "scale_grad_by_freq", scale_grad_by_freq, not scale_grad_by_freq, "False")
    check(owner, "sparse", sparse, not sparse, "False, since gradients are dense")


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The row of `weight` for each index. Row `padding_idx` gets no gradient."""
    check_embedding("embedding", padding_idx, max_norm, scale_grad_by_freq, sparse)
    return apply(lookup.embedding, (input, weight), (padding_idx,))


def _lookup_option(owner: str, name: str, value: Any) -> Any:
    """Checks one option as `functional.embedding` does, with the others at their defaults."""
    defaults: dict[str, Any] = dict.fromkeys(("padding_idx", "max_norm", "scale_grad_by_freq", "sparse"))
    check_embedding(owner, **defaults | {name: value})
    return value


class Embedding(Layer):
    """From indices of any shape to their vectors, (..., embedding_dim).

    The vector of `padding_idx` starts as zeros and gets no gradient.
    """

    _validators: ClassVar = {
        "num_embeddings": count,
        "embedding_dim": count,
        "padding_idx": _lookup_option,
        "max_norm": _lookup_option,
        "norm_type": satisfying(is_number, "a number"),
        "scale_grad_by_freq": _lookup_option,
        "sparse": _lookup_option,
    }
    _tensor_names = ("weight",)
    num_embeddings: int
    embedding_dim: int
    padding_idx: int | None
    # Only these values have any effect here, so instances and saved files need not hold them.
    max_norm, norm_type, scale_grad_by_freq, sparse = None, 2.0, False, False

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Device = None,
        dtype: Any = None,
    ) -> None:
        self._init_settings(
            num_embeddings=num_embeddings, embedding_dim=embedding_dim, padding_idx=padding_idx
        )
        check_embedding("Embedding", padding_idx, max_norm, scale_grad_by_freq, sparse)
        rows = self.num_embeddings
        self._check_padding_idx(rows)
        self.padding_idx = None if padding_idx is None else int(padding_idx) % rows
        shape = rows, self.embedding_dim
        table = zeros(shape, device=device, dtype=dtype) if _weight is None else _weight
        check("Embedding", "the weight's shape", table.shape, table.shape == shape, str(shape))
        self.weight = Parameter(table, requires_grad=not _freeze)
        if _weight is None:
            self.reset_parameters()

    def _check_padding_idx(self, rows: int) -> None:
        index = self.padding_idx
        self._expect_setting(
            "padding_idx", index, index is None or -rows <= index < rows, f"from {-rows} to {rows - 1}"
        )

    def _check_tensors(self) -> None:
        rows, _ = self._expect_floats("weight", (None, None))
        self._check_padding_idx(rows)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Any,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Self:
        """A layer whose table is an alias of a tensor, or a copy of an array."""
        table = as_tensor(embeddings)
        got = f"{table.dtype} of shape {table.shape}"
        check(
            "Embedding", "embeddings", got, table.ndim == 2 and table.dtype.kind == "f", "a matrix of floats"
        )
        rows, width = table.shape
        return cls(rows, width, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse, table, freeze)

    @no_grad()
    def reset_parameters(self) -> None:
        """Standard normal, as in PyTorch."""
        init.normal_(self.weight)
        if self.padding_idx is not None:
            self.weight[self.padding_idx] = 0

    def forward(self, input: Tensor) -> Tensor:
        options = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        return embedding(input, self._required_tensor("weight"), self.padding_idx, *options)
