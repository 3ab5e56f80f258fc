"""Prints pointwise formulas as CUDA. The source depends on how operands broadcast, and on sizes if large."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dlcore.backends.cuda.kernel import C_TYPES, Kernel, KernelParameter, expanded, file_source, make_kernel
from dlcore.backends.cuda.lowering.lines import fastest_axis
from dlcore.backends.cuda.lowering.sweeps import Sweep
from dlcore.ir import layout
from dlcore.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT32, INT64, UINT8
from dlcore.ir.formula import COMPARISONS, Formula, Instruction
from dlcore.ir.layout import Shape

_FORMS = {
    "add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "div": "{} / {}", "neg": "-{}", "abs": "fabsf({})",
    "pow": "powf({}, {})", "sqrt": "sqrtf({})", "exp": "expf({})", "expm1": "expm1f({})", "log": "logf({})",
    "tanh": "tanhf({})", "cos": "cosf({})", "floor": "floorf({})", "rem": "fmodf({}, {})",
    "quot": "{} / {}",
    "lt": "{} < {}", "le": "{} <= {}", "eq": "{} == {}", "ne": "{} != {}",
    "and": "{} && {}", "or": "{} || {}", "not": "!{}", "where": "{} ? {} : {}", "cast": "{}",
}  # fmt: skip

# The compiler never joins this product to a sum, so a formula rounds alike whatever it is fused with.
_STRICT_FORMS = _FORMS | {"mul": "__fmul_rn({}, {})"}

# Signed overflow is undefined, so integers wrap round as unsigned ones. The compiler drops the unused bits.
_INTEGER_FORMS = _FORMS | {
    "add": "0ull + {} + {}", "sub": "0ull + {} - {}", "mul": "1ull * {} * {}", "neg": "0ull - {}",
    "abs": "{0} > 0 ? {0} : 0ull - {0}",
}  # fmt: skip

# A GPU would clamp a float to the range of a byte. Other devices wrap round.
_CASTS = {UINT8: "int({})", BFLOAT16: "rounded({})", FLOAT16: "to_half({})"}

# In registers, a bfloat16 number is the float of the same value.
_REGISTER_TYPES = C_TYPES | {BFLOAT16: "float"}

# Patterns of three loops are given a fourth, so that few distinct kernels are compiled.
_DEEP_NEST = 4


class _Indexing(NamedTuple):
    """Holds the code that locates a formula's inputs for `element`, and the int arguments that it needs."""

    lines: list[str]
    places: list[str]
    sizes: dict[str, int]


def _broadcast_indexing(shape: Shape, input_shapes: Sequence[Shape]) -> _Indexing:
    whole = layout.broadcast_strides(shape, len(shape))
    strides = [layout.broadcast_strides(input_shape, len(shape)) for input_shape in input_shapes]
    partial = list(dict.fromkeys(steps for steps in strides if steps != whole and any(steps)))
    places = [
        "element" if steps == whole else f"place{partial.index(steps)}" if any(steps) else "0"
        for steps in strides
    ]
    if not partial:
        return _Indexing([], places, {})

    extents, (_, *partial) = layout.collapse(shape, [whole, *partial])
    depth = len(extents) if len(extents) <= 2 else max(len(extents), _DEEP_NEST)
    padding = depth - len(extents)
    lines, sizes = ["int rest = element;"], {}
    for level in range(depth - 1, 0, -1):
        sizes[f"size{level}"] = ((1,) * padding + extents)[level]
        lines += [f"const int at{level} = rest % size{level};", f"rest /= size{level};"]
    lines.append("const int at0 = rest;")
    for k, steps in enumerate(partial):
        sizes |= {f"stride{k}_{level}": step for level, step in enumerate((0,) * padding + steps)}
        terms = " + ".join(f"at{level} * stride{k}_{level}" for level in range(depth))
        lines.append(f"const int place{k} = {terms};")
    return _Indexing(lines, places, sizes)


def _literal(number: float, dtype: str) -> str:
    with np.errstate(over="ignore"):
        stored = np.array(number).astype(dtype)
    if dtype != FLOAT32:
        # C has no literal for the lowest integer.
        return f"{int(stored) + 1}ll - 1" if stored == np.iinfo(INT64).min else f"{int(stored)}ll"
    return f"{float(stored)!r}f" if math.isfinite(stored) else f"__int_as_float({stored.view(INT32)})"


def _is_zero(step: Instruction) -> bool:
    return step.op == "constant" and step.value == 0


def _fits_bfloat16(formula: Formula, k: int) -> bool:
    """Whether rounding would leave step `k` as it is."""
    step = formula.steps[k]
    if step.op == "where":
        return all(_fits_bfloat16(formula, arg) for arg in step.args[1:])
    return _is_zero(step) or (step.op == "cast" and formula.steps[step.args[0]].dtype == BFLOAT16)


def _unrounded(formula: Formula, k: int) -> int:
    """Returns the float32 step that step `k` is a rounding of, or else `k` itself."""
    step = formula.steps[k]
    if step.op == "cast" and BFLOAT16 in (step.dtype, formula.steps[step.args[0]].dtype):
        return _unrounded(formula, step.args[0]) if step.dtype == FLOAT32 else step.args[0]
    return k


def _compared(formula: Formula, step: Instruction) -> tuple[int, ...]:
    """Returns the cheapest operands that give a comparison its result, such as that of a ReLU's gradient."""
    if not any(_is_zero(formula.steps[k]) for k in step.args):
        return step.args
    left, right = (_unrounded(formula, k) for k in step.args)  # Bfloat16 has the range of a float.
    choice = formula.steps[left]
    if step.op == "le" and choice.op == "where" and choice.args[1] == right:
        test, _, x = choice.args
        if formula.steps[test] == Instruction("lt", BOOL, (x, right), None):
            return x, right
    return left, right


def _statements(formula: Formula, inputs: Sequence[str], target: str, forms: dict[str, str]) -> list[str]:
    """Prints a formula's steps.

    A bfloat16 result is left unrounded, so that the caller can narrow two at a time.
    """

    def expression(step: Instruction) -> str:
        if step.op == "input":
            return inputs[step.value]
        if step.op == "constant":
            return _literal(step.value, step.dtype)
        form = (forms if step.dtype == FLOAT32 else _INTEGER_FORMS)[step.op]
        args = step.args
        if step.op == "cast" and formula.steps[args[0]].dtype == FLOAT16:
            form = "from_half({})"
        elif step.op == "cast" and not (step.dtype == BFLOAT16 and _fits_bfloat16(formula, *args)):
            form = _CASTS.get(step.dtype, form)
        elif step.op in COMPARISONS:
            args = _compared(formula, step)
        return form.format(*(f"v{k}" for k in args))

    steps = (
        f"const {_REGISTER_TYPES[step.dtype]} v{k} = {expression(step)};"
        for k, step in enumerate(formula.steps)
    )
    results = (_unrounded(formula, k) if formula.steps[k].dtype == BFLOAT16 else k for k in formula.results)
    return [*steps, *(f"{target.format(k)} = v{result};" for k, result in enumerate(results))]


def function_source(name: str, formula: Formula) -> str:
    """Returns a function from one array of floats to another. It may use fused multiply-adds."""
    lines = _statements(formula, [f"in[{k}]" for k in range(len(formula.input_dtypes))], "out[{}]", _FORMS)
    return "\n".join([f"__device__ inline void {name}(const float* in, float* out) {{", *lines, "}\n"])


class Stored(NamedTuple):
    """Names an input that lies in memory, as a value or a slot."""

    array: Any
    shape: Shape


class Computed(NamedTuple):
    """Names an input that never reaches memory: a kernel that returns its pack, and that kernel's arguments.

    In a sweep, the kernel may ask for `member`, which is the pixel's place in its group.
    """

    kernel: Kernel
    arguments: dict[str, Any]


class Held(NamedTuple):
    """Names an input whose pack is already in a variable of the kernel."""

    variable: str


class Printed:
    """Prints a formula for the `lanes` elements from `element` on. Its `code` leaves the packs y0, y1, ...

    It stores nothing, so a result may then replace an input. If it `is_sized`, as in a `sweep`, sizes are
    constants. Then `setup` must come first, which loads the scalars and the operands at `channel`.
    """

    def __init__(
        self,
        formula: Formula,
        shape: Shape,
        lanes: int,
        inputs: Sequence[Stored | Computed | Held],
        sweep: Sweep | None = None,
        is_sized: bool = False,
    ) -> None:
        self.formula, self.lanes, self.sweep, self._is_sized = formula, lanes, sweep, is_sized or bool(sweep)
        shapes = [x.shape if isinstance(x, Stored) else shape for x in inputs]
        indexing, axis = _broadcast_indexing(shape, shapes), fastest_axis(shape)
        self.arguments: dict[str, Any] = {}
        self._parameters: list[KernelParameter] = []
        sizes = [KernelParameter(name, INT32, "scalar") for name in indexing.sizes]
        setup = self.declare(sizes, indexing.sizes)
        self._functions = [expanded("half.cuh")] * any(step.dtype == FLOAT16 for step in formula.steps)
        # The arrays that are read at a new place for each neighbour in memory, and those that are not.
        self.varying: list[Any] = []
        self.others: list[Any] = []
        self.loads = 0  # that `code` makes for each pack
        self.calls = any(isinstance(x, Computed) for x in inputs)

        lines, elements = list(indexing.lines), []
        for k, (x, dtype, place) in enumerate(
            zip(inputs, formula.input_dtypes, indexing.places, strict=True)
        ):
            varies = axis is not None and bool(shapes[k]) and shapes[k][axis] > 1
            is_per_channel = varies and math.prod(shapes[k]) == shape[axis or 0] < math.prod(shape)
            is_hoisted = self._is_sized and isinstance(x, Stored) and (is_per_channel or place == "0")
            if isinstance(x, Computed):
                read = self._call(f"in{k}", x)
            elif isinstance(x, Held):
                read = x.variable
            else:
                place = "channel" if is_hoisted and varies else place
                self._parameters.append(KernelParameter(f"in{k}", dtype, "input"))
                self.arguments[f"in{k}"] = x.array
                (self.varying if varies else self.others).append(x.array)
                read = f"load<{lanes}>(&in{k}[0], {place})" if varies and lanes > 1 else f"in{k}[{place}]"
            read = f"widened({read})" if dtype == BFLOAT16 else read
            self.loads += not is_hoisted and place != "0"
            (setup if is_hoisted else lines).append(f"const auto x{k} = {read};")
            is_pack = not isinstance(x, Stored) or (varies and lanes > 1)
            elements.append(f"x{k}.at[lane]" if is_pack else f"x{k}")
        results = list(enumerate(formula.result_dtypes))
        lines += [f"Pack<{_REGISTER_TYPES[dtype]}, {lanes}> r{k};" for k, dtype in results]
        lines += [
            f"FOR_EACH(lane, {lanes}) {{",
            *_statements(formula, elements, "r{}.at[lane]", _STRICT_FORMS),
            "}",
        ]
        for k, dtype in results:
            lines.append(f"const auto y{k} = {f'narrowed<Bfloat>(r{k})' if dtype == BFLOAT16 else f'r{k}'};")
        self.setup, self.code = "\n".join(setup), "\n".join(lines)

    def declare(self, parameters: Sequence[KernelParameter], arguments: dict[str, Any]) -> list[str]:
        """Adds parameters to the kernel. Returns the definitions of those that are compiled in instead."""
        definitions = []
        for parameter in parameters:
            given = arguments[parameter.argument]
            if self._is_sized and parameter.role == "scalar":
                number = getattr(given, parameter.field) if parameter.field else given
                definitions.append(f"constexpr int {parameter.name} = {number};")
            else:
                self._parameters.append(parameter)
                self.arguments[parameter.argument] = given
        return definitions

    @property
    def function(self) -> str:
        """A lambda from an element to the pack of the first result."""
        return f"[&](int element) {{\n{self.code}\nreturn y0;\n}}"

    def storing(self, first: int = 0, then: str = "") -> str:
        """Returns code that stores the results from `first` on, for pack `i` or its whole group.

        `then` runs after the formula, and may use all its results.
        """
        stored = list(enumerate(self.formula.result_dtypes))[first:]
        if self.sweep is None:
            stores = (f"store(&out{k}[0], element, y{k});" for k, _ in stored)
            return "\n".join([f"const int element = int(i) * {self.lanes};", self.code, then, *stores])
        each = "FOR_EACH(member, GROUP)"
        return "\n".join(
            [
                *(f"Pack<{C_TYPES[dtype]}, LANES> held{k}[GROUP];" for k, dtype in stored),
                f"{each} {{\nconst int element = element_of(i, member);\n{self.code}\n{then}",
                *(f"held{k}[member] = y{k};" for k, _ in stored),
                "}",
                *(f"{each} store(&out{k}[0], element_of(i, member), held{k}[member]);" for k, _ in stored),
            ]
        )

    def _call(self, name: str, x: Computed) -> str:
        """Prints a call to an inlined kernel, whose file gets a namespace of its own."""
        own = [parameter for parameter in x.kernel.parameters[:-1] if parameter.name != "member"]
        member = ["member"] * (len(own) < len(x.kernel.parameters) - 1)
        declarations = ", ".join(
            [*(f"int {k}" for k in ("i", *member)), *(f"{p.c_type} {p.name}" for p in own)]
        )
        function = f"__device__ inline Floats pack({declarations}) {{ return {x.kernel.value}; }}"
        self._functions.append(f"namespace {name} {{\n{x.kernel.preamble}\n{function}\n}}\n")
        renamed = [parameter._replace(argument=f"{name}_{parameter.argument}") for parameter in own]
        self._functions += self.declare(
            renamed, {f"{name}_{key}": given for key, given in x.arguments.items()}
        )
        self.others += [x.arguments[p.argument] for p in own if p.role == "input"]
        passed = ", ".join([*member, *(p.name if p.role == "scalar" else f"&{p.name}[0]" for p in renamed)])
        return f"{name}::pack(element / {self.lanes}, {passed})"

    def kernel(
        self, name: str, source: str, others: Sequence[KernelParameter], body: str, cooperative: bool = False
    ) -> Kernel:
        """Returns the kernel whose `body` holds this code, given its file and further parameters."""
        preamble = "".join([source, *self._functions])
        return make_kernel(name, (*self._parameters, *others), preamble, body, cooperative)

    @property
    def outputs(self) -> list[KernelParameter]:
        """An array for each result."""
        return [
            KernelParameter(f"out{k}", dtype, "output") for k, dtype in enumerate(self.formula.result_dtypes)
        ]

    def arguments_with(self, outputs: Sequence[Any]) -> dict[str, Any]:
        return self.arguments | {f"out{k}": y for k, y in enumerate(outputs)}


def map_kernel(printed: Printed) -> Kernel:
    """Stores the formula's results at every element."""
    if printed.sweep is None:
        return printed.kernel("map", expanded("common.cuh"), printed.outputs, printed.storing())
    source = file_source("sweep.cuh", FLOAT32, **printed.sweep.constants)
    body = f"const int channel = unsigned(i) * LANES % CHANNELS;\n{printed.setup}\n{printed.storing()}"
    return printed.kernel("map", source, printed.outputs, body)
