"""A table of learned vectors."""

from typing import Any, Self

from dlcore.nn import init
from dlcore.nn.arguments import check, whole
from dlcore.nn.module import Module
from dlcore.nn.parameter import Parameter
from dlcore.nn.sequence_functions import check_embedding, embedding
from dlcore.ops.autograd import no_grad
from dlcore.ops.core import Device
from dlcore.ops.functions import as_tensor, zeros
from dlcore.ops.tensor import Tensor


class Embedding(Module):
    """From indices of any shape to their vectors, (..., embedding_dim).

    The vector of `padding_idx` starts as zeros and gets no gradient.
    """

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
        rows = self.num_embeddings = whole("Embedding", "num_embeddings", num_embeddings)
        self.embedding_dim = whole("Embedding", "embedding_dim", embedding_dim)
        check_embedding("Embedding", padding_idx, max_norm, scale_grad_by_freq, sparse)
        fits = padding_idx is None or -rows <= padding_idx < rows
        check("Embedding", "padding_idx", padding_idx, fits, f"from {-rows} to {rows - 1}")
        self.padding_idx = None if padding_idx is None else int(padding_idx) % rows
        shape = rows, self.embedding_dim
        table = zeros(shape, device=device, dtype=dtype) if _weight is None else _weight
        check("Embedding", "the weight's shape", table.shape, table.shape == shape, str(shape))
        self.weight = Parameter(table, requires_grad=not _freeze)
        if _weight is None:
            self.reset_parameters()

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
        """A layer with a copy of a tensor or an array as its table."""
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
        return embedding(input, self.weight, self.padding_idx)
