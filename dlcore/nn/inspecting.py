"""For tools that run a model only to look at it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dlcore.compiler.storage import RuntimeScalar
from dlcore.context import context
from dlcore.nn.tree import Module
from dlcore.ops import random
from dlcore.ops.rebinding import checkpoint
from dlcore.ops.tensor import Tensor


@contextmanager
def leaving_unchanged(model: Module) -> Iterator[None]:
    """Puts back the attributes and tensors that `forward` sets. Its draws leave the global counter alone."""
    before = [(vars(module), dict(vars(module))) for module in model.modules()]
    values = [value for _, held in before for value in held.values()]
    containers = [(value, value.copy()) for value in values if type(value) in (list, dict)]
    checkpoints = [checkpoint(value) for value in values if isinstance(value, Tensor)]
    try:
        with context.using(
            random_stream=random.Stream(RuntimeScalar(random.initial_seed()), RuntimeScalar(0))
        ):
            yield
    finally:
        for restore in checkpoints:
            restore()
        for now, old in (*before, *containers):
            if _identities(now) != _identities(old):
                now.clear()
                (now.update if isinstance(now, dict) else now.extend)(old)


def _identities(container: Any) -> list[int]:
    return [*map(id, container), *(map(id, container.values()) if isinstance(container, dict) else ())]
