"""Modules that hold others, or only pass their input on."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self

from dlcore.errors import IndexingError
from dlcore.nn.arguments import check, integer
from dlcore.nn.layer import Layer
from dlcore.nn.module import Module
from dlcore.ops.rules import expect
from dlcore.ops.tensor import Tensor


class _Ordered(Module):
    def _dlcore_members(self) -> list[Module]:
        return [value for value in vars(self).values() if isinstance(value, Module)]

    def _dlcore_named_members(self) -> list[tuple[str, Module]]:
        return list(self.named_children())

    def __member_at(self, index: int) -> tuple[str, Module]:
        members = self._dlcore_named_members()
        if not -len(members) <= index < len(members):
            raise IndexingError(f"index {index} is out of range for {len(members)} modules")
        return members[index]

    def __renumber(self, modules: list[Module]) -> None:
        for name, _ in self.named_children():
            delattr(self, name)
        self.extend(modules)

    def __len__(self) -> int:
        return len(self._dlcore_members())

    def __iter__(self) -> Iterator[Module]:
        return iter(self._dlcore_members())

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return self.__member_at(index)[1]
        children = self._dlcore_named_members()[index]
        return (
            Sequential(dict(children)) if isinstance(self, Sequential) else ModuleList(c for _, c in children)
        )

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(self.__member_at(index)[0], module)

    def __delitem__(self, index: int | slice) -> None:
        members = self._dlcore_members()
        del members[index]
        self.__renumber(members)

    def append(self, module: Module) -> Self:
        number = len(self)
        while str(number) in vars(self):  # A slice keeps the numbers that its modules had.
            number += 1
        self.add_module(str(number), module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        for module in list(modules):
            self.append(module)
        return self

    def __iadd__(self, modules: Iterable[Module]) -> Self:
        return self.extend(modules)

    def insert(self, index: int, module: Module) -> Self:
        expect(isinstance(module, Module), "a module to insert", repr(module))
        members = self._dlcore_members()
        members.insert(index, module)
        self.__renumber(members)
        return self


class ModuleList(_Ordered):
    """A list whose modules count as children. It has no `forward`."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(modules or ())


class Sequential(_Ordered):
    """Calls its modules in order. Give them one by one, or as one mapping from names."""

    _dlcore_takes_any_input = True

    def __init__(self, *modules: Any) -> None:
        named = (
            modules[0] if len(modules) == 1 and isinstance(modules[0], Mapping) else dict(enumerate(modules))
        )
        for name, module in named.items():
            check("Sequential", f"member {name}", module, isinstance(module, Module), "a module")
            self.add_module(str(name), module)

    def forward(self, input: Any) -> Any:
        for module in self._dlcore_members():
            input = module(input)
        return input


class Identity(Module):
    """Returns its input. As in PyTorch it takes any arguments, so that it can stand in for another layer."""

    _dlcore_takes_any_input = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, input: Any) -> Any:
        return input


class Flatten(Layer):
    """Joins dimensions, in logical order: by default, (N, C, H, W) to (N, C * H * W)."""

    _validators: ClassVar = {"start_dim": integer, "end_dim": integer}
    start_dim: int
    end_dim: int

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self._init_settings(start_dim=start_dim, end_dim=end_dim)

    def forward(self, input: Tensor) -> Tensor:
        return input.flatten(self.start_dim, self.end_dim)
