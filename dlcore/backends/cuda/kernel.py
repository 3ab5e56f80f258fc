"""A kernel's source and signature, and how both are read from the files in `kernels/`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from dlcore.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, UINT8

C_TYPES = {
    BOOL: "bool",
    UINT8: "unsigned char",
    INT32: "int",
    INT64: "long long",
    BFLOAT16: "unsigned short",
    FLOAT16: "short",
    FLOAT32: "float",
    FLOAT64: "double",
}
_DTYPES = {c_type: dtype for dtype, c_type in C_TYPES.items()} | {"int64": INT64}

# A kernel's arguments may take 4 KB in all. This many addresses leave room for a few others.
PAGE_ADDRESSES = 496
_PAGE = np.dtype([("addresses", np.uint64, PAGE_ADDRESSES)])

# Each part of a kernel starts with this, and would also compile alone.
PART_MARK = "// The next part.\n"

KERNEL_FOLDER = Path(__file__).with_name("kernels")

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_SIGNATURE = re.compile(r"^(ELEMENTWISE|COOPERATIVE) (void|Floats) (\w+)\(([^)]*)\)", re.MULTILINE)
_DECLARATION = re.compile(r"\s*(const )?(\w+)(\*)? (\w+)\s*")
_INT_STRUCT = re.compile(r"^struct (\w+) \{\s*int ([\w, ]+);\s*\};", re.MULTILINE)
_C_FORMS = {"input": "const {}*", "scalar": "{}", "output": "{}*"}
# Parameters that Python does not pass.
_GIVEN = {"int this_block": "blockIdx.x", "const Page& page": "page"}


class KernelParameter(NamedTuple):
    """An argument of a kernel. A struct is passed as one scalar for each `field`."""

    argument: str
    dtype: str
    role: Literal["input", "scalar", "output"]
    field: str = ""

    @property
    def name(self) -> str:
        return f"{self.argument}_{self.field}" if self.field else self.argument

    @property
    def c_type(self) -> str:
        return _C_FORMS[self.role].format(C_TYPES[self.dtype])


class Resources(NamedTuple):
    """What a cooperative kernel asks of a multiprocessor, which must have room for `blocks` blocks at once.

    It needs the compute `capability` or a later one, or exactly that one if it `is_specific`.
    """

    threads: int = 256
    blocks: int = 2  # Told that two will do, the compiler spills nothing to make room for more.
    shared_bytes: int = 0  # dynamic shared memory
    capability: tuple[int, int] = (7, 0)
    is_specific: bool = False

    @property
    def options(self) -> tuple[str, ...]:
        """NVRTC 12.9 and later take this target over the plain one that CuPy adds. 12.1 refuses two."""
        return ("-arch=sm_{}{}a".format(*self.capability),) if self.is_specific else ()


@dataclass(frozen=True, eq=False)
class Kernel:
    """`body` runs once for each `i`, or once in each thread of a cooperative kernel. Outputs come last.

    One that `takes_page` is launched with any number of further arrays, of which the first
    `PAGE_ADDRESSES` reach it as a `page_of` their addresses. `parts` define functions that it declares.
    If all that it does is store a pack for each `i`, in its last parameter, `value` is that pack.
    """

    name: str
    parameters: tuple[KernelParameter, ...]
    preamble: str
    body: str
    cooperative: bool
    takes_page: bool = False
    parts: tuple[str, ...] = ()
    value: str = ""
    resources: Resources = Resources()  # noqa: RUF009

    @property
    def entry(self) -> str:
        """A cooperative kernel's source, without its parts."""
        declarations = [f"{parameter.c_type} {parameter.name}" for parameter in self.parameters]
        declarations += ["const __grid_constant__ Page page"] * self.takes_page
        bounds = f"__launch_bounds__({self.resources.threads}, {self.resources.blocks})"
        head = f'extern "C" __global__ void {bounds} {self.name}'
        return f"{self.preamble}\n{head}({', '.join(declarations)}) {{\n{self.body}\n}}\n"


def page_of(addresses: Sequence[int]) -> np.ndarray:
    """CuPy passes an array of one struct by value."""
    page = np.zeros(1, _PAGE)
    page["addresses"][0, : len(addresses)] = addresses[:PAGE_ADDRESSES]
    return page


@cache
def make_kernel(
    name: str,
    parameters: tuple[KernelParameter, ...],
    preamble: str,
    body: str,
    cooperative: bool,
    takes_page: bool = False,
    parts: tuple[str, ...] = (),
    value: str = "",
) -> Kernel:
    """One object for each source, so that a launch finds its compiled kernel by identity."""
    return Kernel(f"dlcore_{name}", parameters, preamble, body, cooperative, takes_page, parts, value)


def read_file(name: str) -> str:
    return (KERNEL_FOLDER / name).read_text(encoding="ascii")


@cache
def expanded(name: str) -> str:
    """A file with its headers pasted in, so that CuPy's cache sees them."""
    return _INCLUDE.sub(lambda include: expanded(include[1]), read_file(name))


def file_source(name: str, dtype: str, **choices: int | str) -> str:
    """A file with its element type `T` chosen, and any other types and constants that it leaves open."""
    lines = [
        f"typedef {C_TYPES[chosen]} {alias};"
        if isinstance(chosen, str)
        else f"constexpr int {alias} = {chosen:d};"
        for alias, chosen in {"T": dtype, **choices}.items()
    ]
    return "\n".join([*lines, expanded(name)])


def _struct_parameters(source: str, struct: str, argument: str) -> tuple[list[KernelParameter], str]:
    """The scalars that stand for a struct, and the expression that puts it together again."""
    fields = dict(_INT_STRUCT.findall(source))[struct].split(", ")
    parameters = [KernelParameter(argument, INT32, "scalar", field) for field in fields]
    return parameters, f"{struct}{{{', '.join(parameter.name for parameter in parameters)}}}"


def _arguments(
    source: str, declarations: Sequence[str], dtypes: dict[str, str]
) -> Iterator[tuple[list[KernelParameter], str]]:
    """For each parameter of a function: what the kernel receives, and what it passes to the function."""
    for declaration in declarations:
        if declaration.strip() in _GIVEN:
            yield [], _GIVEN[declaration.strip()]
            continue
        match = _DECLARATION.fullmatch(declaration)
        assert match, f"cannot read the kernel parameter {declaration!r}"
        const, c_type, pointer, name = match.groups()
        if pointer and c_type in dtypes:
            yield [KernelParameter(name, dtypes[c_type], "input" if const else "output")], f"&{name}[0]"
        elif pointer:
            yield [KernelParameter(name, INT32, "input")], f"reinterpret_cast<const {c_type}*>(&{name}[0])"
        elif c_type in dtypes:
            yield [KernelParameter(name, dtypes[c_type], "scalar")], name
        else:
            yield _struct_parameters(source, c_type, name)


def arguments_for(
    source: str, declarations: Sequence[str], dtypes: dict[str, str] | None = None
) -> tuple[list[KernelParameter], list[str]]:
    """What a kernel must receive in order to pass these parameters on, and the expressions that do so."""
    found = list(_arguments(source, declarations, _DTYPES | (dtypes or {})))
    return [parameter for received, _ in found for parameter in received], [passed for _, passed in found]


class Signature(NamedTuple):
    cooperative: bool
    returns: bool
    declarations: list[str]


def functions_in(source: str) -> dict[str, Signature]:
    """The functions that are kernels."""
    return {
        name: Signature(kind == "COOPERATIVE", result != "void", text.split(","))
        for kind, result, name, text in _SIGNATURE.findall(source)
    }


@cache
def load_kernel(
    file: str, function: str, dtype: str = FLOAT32, prelude: str = "", **choices: int | str
) -> Kernel:
    """The kernel that calls `function` of a file in `kernels/`. What it returns is stored in `out`."""
    source = prelude + file_source(file, dtype, **choices)
    cooperative, returns, declarations = functions_in(source)[function]
    dtypes = {alias: chosen for alias, chosen in {"T": dtype, **choices}.items() if isinstance(chosen, str)}
    index = [] if cooperative else ["int(i)"]
    parameters, passed = arguments_for(source, declarations[len(index) :], dtypes)
    call = f"{function}({', '.join(index + passed)})"
    if returns:
        parameters.append(KernelParameter("out", FLOAT32, "output"))
        body = f"store(&out[0], int(i) * LANES, {call});"
        return make_kernel(function, tuple(parameters), source, body, cooperative, value=call)
    return make_kernel(function, tuple(parameters), source, f"{call};", cooperative, "page" in passed)
