"""Helpers for hand-written loops and for sequences, where `torch.nn.utils` has them."""

from dlcore.nn.utils import rnn
from dlcore.nn.utils.clipping import clip_grad_norm_, clip_grad_value_

__all__ = ["clip_grad_norm_", "clip_grad_value_", "rnn"]
