"""Registers and removes hooks, for tensors and modules."""

import itertools
from collections.abc import Callable
from typing import Any, Self

_next_id = itertools.count().__next__


class RemovableHandle:
    """Removes a hook, by `remove()` or at the end of a `with` block."""

    def __init__(self, hooks: dict[int, Any], hook: Any, prepend: bool = False) -> None:
        self.id, self._hooks = _next_id(), hooks
        hooks[self.id] = hook
        for earlier in list(hooks)[:-1] if prepend else ():
            hooks[earlier] = hooks.pop(earlier)

    def remove(self) -> None:
        self._hooks.pop(self.id, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


class AfterAccumulation:
    """Wraps a post-accumulate hook, which takes the leaf and not its gradient."""

    def __init__(self, hook: Callable[[Any], None]) -> None:
        self.hook = hook
