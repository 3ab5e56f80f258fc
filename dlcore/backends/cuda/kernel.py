"""A kernel's source and signature, and how both are read from the files in `kernels/`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from dlcore.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT8

C_TYPES = {
    BOOL: "bool",
    UINT8: "unsigned char",
    INT32: "int",
    INT64: "long long",
    FLOAT32: "float",
    FLOAT64: "double",
}
_DTYPES = {c_type: dtype for dtype, c_type in C_TYPES.items()} | {"int64": INT64}

# Installed, the folder lies inside the package. In a checkout it lies beside it.
_PACKAGE = Path(__file__).resolve().parents[2]
KERNEL_FOLDER = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_SIGNATURE = re.compile(r"^(ELEMENTWISE|COOPERATIVE) void (\w+)\(([^)]*)\)", re.MULTILINE)
_DECLARATION = re.compile(r"\s*(const )?(\w+)(\*)? (\w+)\s*")
_INT_STRUCT = re.compile(r"^struct (\w+) \{\s*int ([\w, ]+);\s*\};", re.MULTILINE)


class Parameter(NamedTuple):
    """An argument of a kernel. A struct is passed as one scalar for each `field`."""

    argument: str
    dtype: str
    role: Literal["input", "scalar", "output"]
    field: str = ""

    @property
    def name(self) -> str:
        return f"{self.argument}_{self.field}" if self.field else self.argument


@dataclass(frozen=True, eq=False)
class Kernel:
    """`body` runs once for each `i`, or once in each thread of a cooperative kernel. Outputs come last."""

    name: str
    parameters: tuple[Parameter, ...]
    preamble: str
    body: str
    cooperative: bool


@cache
def make_kernel(
    name: str, parameters: tuple[Parameter, ...], preamble: str, body: str, cooperative: bool
) -> Kernel:
    """One object for each source, so that a launch finds its compiled kernel by identity."""
    return Kernel(f"dlcore_{name}", parameters, preamble, body, cooperative)


def read_file(name: str) -> str:
    return (KERNEL_FOLDER / name).read_text(encoding="ascii")


@cache
def file_source(name: str, dtype: str) -> str:
    """A file with its element type chosen, and its headers pasted in so that CuPy's cache sees them."""

    def expanded(name: str) -> str:
        return _INCLUDE.sub(lambda include: expanded(include[1]), read_file(name))

    return f"typedef {C_TYPES[dtype]} T;\n{expanded(name)}"


def struct_parameters(source: str, struct: str, argument: str) -> tuple[list[Parameter], str]:
    """The scalars that stand for a struct, and the expression that puts it together again."""
    fields = dict(_INT_STRUCT.findall(source))[struct].split(", ")
    parameters = [Parameter(argument, INT32, "scalar", field) for field in fields]
    return parameters, f"{struct}{{{', '.join(parameter.name for parameter in parameters)}}}"


def _arguments(source: str, declarations: list[str], dtype: str) -> Iterator[tuple[list[Parameter], str]]:
    """For each parameter of a function: what the kernel receives, and what it passes to the function."""
    dtypes = _DTYPES | {"T": dtype}
    for declaration in declarations:
        match = _DECLARATION.fullmatch(declaration)
        assert match, f"cannot read the kernel parameter {declaration!r}"
        const, c_type, pointer, name = match.groups()
        if pointer and c_type in dtypes:
            yield [Parameter(name, dtypes[c_type], "input" if const else "output")], f"&{name}[0]"
        elif pointer:
            yield [Parameter(name, INT32, "input")], f"reinterpret_cast<const {c_type}*>(&{name}[0])"
        elif c_type in dtypes:
            yield [Parameter(name, dtypes[c_type], "scalar")], name
        else:
            yield struct_parameters(source, c_type, name)


def functions_in(source: str) -> dict[str, tuple[bool, list[str]]]:
    """The functions that are kernels: whether each is cooperative, and its parameters' declarations."""
    return {name: (kind == "COOPERATIVE", text.split(",")) for kind, name, text in _SIGNATURE.findall(source)}


@cache
def load_kernel(file: str, function: str, dtype: str = FLOAT32) -> Kernel:
    """The kernel that calls `function` of a file in `kernels/`."""
    source = file_source(file, dtype)
    cooperative, declarations = functions_in(source)[function]
    parameters: list[Parameter] = []
    passed = [] if cooperative else ["int(i)"]
    for received, expression in _arguments(source, declarations[len(passed) :], dtype):
        parameters += received
        passed.append(expression)
    return make_kernel(function, tuple(parameters), source, f"{function}({', '.join(passed)});", cooperative)
