"""The long short-term memory layer."""

import warnings
from dataclasses import dataclass
from math import sqrt
from typing import Any, ClassVar, NoReturn

import numpy as np

from dlcore.errors import UsageError
from dlcore.ir.recurrent import GATES
from dlcore.nn import functional as F
from dlcore.nn import init
from dlcore.nn.arguments import fraction
from dlcore.nn.layer import Layer, count, flag, satisfying
from dlcore.nn.module import as_input
from dlcore.nn.parameter import Parameter
from dlcore.ops.core import Device, apply
from dlcore.ops.functions import cat, zeros
from dlcore.ops.rules import expect, recurrent
from dlcore.ops.tensor import Tensor

_PARAMETERS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


@dataclass(frozen=True, eq=False)
class PackedSequence:
    """Sequences with their lengths. They stay padded, as (N, T, ...), so a step's shapes do not vary."""

    padded: Tensor
    lengths: Tensor

    @property
    def data(self) -> NoReturn:
        raise UsageError("a PackedSequence has no packed data: call pad_packed_sequence, and use its result")

    batch_sizes = data


class LSTM(Layer):
    """From (T, N, input_size) to `output, (h_n, c_n)`, or from (N, T, input_size) with `batch_first`.

    The output is (T, N, directions * hidden_size), or (N, T, ...), and each state is
    (num_layers * directions, N, hidden_size). A lone sequence has no N anywhere.
    """

    _dlcore_takes_any_input = True  # The state is a pair.
    _validators: ClassVar = {
        "input_size": count,
        "hidden_size": count,
        "num_layers": count,
        "bias": flag,
        "batch_first": flag,
        "dropout": fraction,
        "bidirectional": flag,
        "proj_size": satisfying(lambda size: size == 0, "0, since projections are not supported"),
    }
    input_size: int
    hidden_size: int
    num_layers: int
    bias: bool
    batch_first: bool
    dropout: float
    bidirectional: bool
    proj_size: int

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Device = None,
        dtype: Any = None,
    ) -> None:
        self._init_settings(
            input_size=input_size,
            hidden_size=hidden_size,
            num_layers=num_layers,
            bias=bool(bias),
            batch_first=bool(batch_first),
            dropout=dropout,
            bidirectional=bool(bidirectional),
            proj_size=proj_size,
        )
        if self.dropout and self.num_layers == 1:
            warnings.warn("an LSTM's dropout acts between layers, so one layer has none", stacklevel=2)
        for layer in range(self.num_layers):
            for name, shape in self._shapes(layer).items():
                if self._has(name):
                    setattr(self, name, Parameter(zeros(shape, device=device, dtype=dtype)))
        self.reset_parameters()

    @property
    def _directions(self) -> int:
        return 2 if self.bidirectional else 1

    def _shapes(self, layer: int) -> dict[str, tuple[int, ...]]:
        """The name and shape of each parameter that a layer has if it has biases."""
        rows = GATES * self.hidden_size
        width = self._directions * self.hidden_size if layer else self.input_size
        shapes = (rows, width), (rows, self.hidden_size), (rows,), (rows,)
        return {
            f"{name}_l{layer}{end}": shape
            for end in ("", "_reverse")[: self._directions]
            for name, shape in zip(_PARAMETERS, shapes, strict=True)
        }

    def _has(self, name: str) -> bool:
        return self.bias or name.startswith("weight")

    def _parameters_of(self, layer: int) -> list[Tensor | None]:
        """A layer's parameters, which settings that were changed after construction may no longer fit."""
        found: list[Any] = []
        for name, shape in self._shapes(layer).items():
            value: Any = vars(self).get(name)
            if isinstance(value, Tensor):
                fits, got = self._has(name) and value.shape == shape, value.shape
            else:  # A bias may be set to None.
                fits = value is None and name.startswith("bias") and (name in vars(self) or not self.bias)
                got = value
            if not fits:
                expected = f"of shape {shape}" if self._has(name) else "absent"
                self._expect_setting(name, got, False, f"{expected} for these settings")
            found.append(value)
        return found

    def _check_tensors(self) -> None:
        for layer in range(self.num_layers):
            self._parameters_of(layer)
            for name, shape in self._shapes(layer).items():
                self._expect_floats(name, shape, required=False)

    def reset_parameters(self) -> None:
        """Uniform within 1 / sqrt(hidden_size), as in PyTorch."""
        bound = 1 / sqrt(self.hidden_size)
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)

    def flatten_parameters(self) -> None:
        """PyTorch scripts call this to lay the weights out for cuDNN. Here there is nothing to do."""

    def forward(
        self, input: Tensor | PackedSequence, hx: tuple[Tensor, Tensor] | None = None, *, lengths: Any = None
    ) -> tuple[Any, tuple[Tensor, Tensor]]:
        """With `lengths`, each sequence has its own end: after it, input is ignored and output is 0."""
        if isinstance(input, PackedSequence):
            expect(lengths is None, "a PackedSequence or lengths=", "both")
            x = self._as_batch(input.padded, batch_first=True)
            expect(input.padded.ndim == 3, "packed sequences of vectors", f"shape {input.padded.shape}")
            x, state = self._layers(x, hx, input.lengths, is_batch=True)
            return PackedSequence(x, input.lengths), state
        x, is_batch = self._as_batch(input, self.batch_first), input.ndim == 3
        if lengths is not None:
            lengths = self._tensor(
                np.asarray(lengths) if isinstance(lengths, list | tuple | int) else lengths
            )
            lengths = lengths if is_batch else lengths.reshape(-1)
        x, (h, c) = self._layers(x, hx, lengths, is_batch)
        if not is_batch:
            return x.squeeze(0), (h.squeeze(1), c.squeeze(1))
        x._is_permuted = True  # PyTorch's output has the steps along its slowest axis.
        return x if self.batch_first else x.permute(1, 0, 2)._contiguous_copy(), (h, c)

    def _layers(
        self, x: Tensor, hx: Any, lengths: Tensor | None, is_batch: bool
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        first = None if hx is None else self._first_state(hx, x.shape[:is_batch])
        sides, last = self._directions, []
        for layer in range(self.num_layers):
            x = F.dropout(x, self.dropout, self.training) if layer else x
            state = (None, None) if first is None else [s[layer * sides : (layer + 1) * sides] for s in first]
            x, *ending = apply(recurrent.lstm, (x, lengths, *state, *self._parameters_of(layer)))
            last.append(ending)
        h, c = last[0] if len(last) == 1 else map(cat, zip(*last, strict=True))
        h._is_permuted = c._is_permuted = False
        return x, (h, c)

    def _tensor(self, value: Any) -> Tensor:
        value = as_input(self, value)
        expect(isinstance(value, Tensor), "a dlcore tensor or a NumPy array", f"a {type(value).__name__}")
        return value

    def _as_batch(self, input: Tensor, batch_first: bool) -> Tensor:
        """Samples lie along dimension 0 inside, as dropout's draws and the kernels need."""
        shape, size = self._tensor(input).shape, self.input_size
        fits = len(shape) in (2, 3) and shape[-1] == size and shape[-2 if batch_first else 0] > 0
        axes = "N, T" if batch_first else "T, N"
        expect(
            fits, f"an input of shape ({axes}, {size}) or (T, {size}), with T at least 1", f"shape {shape}"
        )
        return input.unsqueeze(0) if len(shape) == 2 else input if batch_first else input.permute(1, 0, 2)

    def _first_state(self, hx: Any, batch: tuple[int, ...]) -> list[Tensor]:
        is_pair = isinstance(hx, tuple | list) and len(hx) == 2
        expect(
            is_pair, "the state as a pair (h_0, c_0), and any lengths as lengths=", f"a {type(hx).__name__}"
        )
        shape, states = (self.num_layers * self._directions, *batch, self.hidden_size), map(self._tensor, hx)
        found = []
        for name, state in zip(("h_0", "c_0"), states, strict=True):
            expect(state.shape == shape, f"{name} of shape {shape}", f"shape {state.shape}")
            found.append(state if batch else state.unsqueeze(1))
        return found
