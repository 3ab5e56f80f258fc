"""Fuses the formula that reads a convolution's input gradient into the kernel that computes the gradient.

That is an activation's gradient, the addition of a residual branch's, and the sums of batch norm's.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any

from dlcore.backends.cuda.kernel import Kernel, KernelParameter, expanded
from dlcore.backends.cuda.lowering.implicit_gemm import (
    ImplicitGemmConv,
    _ConvExtent,
    _rows,
    _with_resources,
    kernel_of,
    problem_of,
)
from dlcore.backends.cuda.lowering.inlining import can_return
from dlcore.backends.cuda.lowering.lines import MOST_EACH
from dlcore.backends.cuda.lowering.plan import Plan, Slot
from dlcore.backends.cuda.lowering.printing import Held, Printed, Stored
from dlcore.backends.cuda.lowering.reductions import sum_stored
from dlcore.backends.cuda.lowering.registry import schedule
from dlcore.backends.cuda.lowering.sweeps import BFLOAT16_LANES
from dlcore.backends.cuda.target import Grid
from dlcore.backends.memory import ceil_div
from dlcore.ir import primitives as p
from dlcore.ir.dtypes import BFLOAT16, FLOAT32, ITEMSIZE
from dlcore.ir.formula import Expr, Formula
from dlcore.ir.graph import Op, Primitive, Program, Spec, Value
from dlcore.ir.layout import Shape
from dlcore.ir.rewrite import copy_ops

# Returns a primitive, or None if it fails its first-use check.
type Vetter = Callable[[Any], Any]

_MOST_SUMS = 2  # that shared memory has room for
# The epilogue has only the registers that the main loop has freed. These limits keep it from spilling.
_MOST_STEPS, _MOST_PER_CHANNEL, _MOST_BYTES_IN_FLIGHT = 32, 4, 16


@dataclass(frozen=True)
class InputGradWithEpilogue(Primitive):
    """Applies `formula` to a convolution's input gradient, in `kernels/epilogue.cu`.

    It takes the two operands of `how`, and then the formula's inputs after the first, which have `shapes`.
    The first `sums` results are summed over the pixels, for each row of tiles, and the others are stored.
    """

    how: ImplicitGemmConv
    formula: Formula
    shapes: tuple[Shape, ...]
    sums: int

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        shape, dtypes = self.how.op.conv.input, self.formula.result_dtypes
        return [Spec(_per_channel(shape) if k < self.sums else shape, t) for k, t in enumerate(dtypes)]

    @property
    def bytes_in_a_turn(self) -> int:
        """What the epilogue loads and stores for each element."""
        shape, formula = self.how.op.conv.input, self.formula
        loaded = [t for t, own in zip(formula.input_dtypes[1:], self.shapes, strict=True) if own == shape]
        return sum(ITEMSIZE[dtype] for dtype in (*loaded, *formula.result_dtypes[self.sums :]))

    def printed(self, arrays: Sequence[Any]) -> Printed:
        inputs: list[Held | Stored] = [Held("gradient"), *map(Stored, arrays, self.shapes)]
        return Printed(self.formula, self.how.op.conv.input, BFLOAT16_LANES, inputs, is_sized=True)

    @property
    def kernel(self) -> Kernel:
        """The kernel for one layer and one formula, at any size of batch and image."""
        plain, tile, printed = kernel_of(self.how), self.how.tile, self.printed(self.shapes)
        turns = tile.m * tile.n // (tile.threads * BFLOAT16_LANES)
        group = min(turns, 4, 1 << (_MOST_BYTES_IN_FLIGHT // self.bytes_in_a_turn).bit_length() - 1)
        stored = range(self.sums, len(printed.outputs))
        fields = "".join(f"decltype(load<CHUNK>(out{k}, 0)) y{k}; " for k in stored)
        totals = ", ".join([*(f"out{k}" for k in range(self.sums)), "nullptr"])
        call = plain.body.replace("conv_input_grad", "stage_input_grad").replace(", &x_grad[0]", "")
        lines = [
            f"const Pixels pixels = {call}",
            "const int channel = own_channel() < CHANNELS ? own_channel() : 0;",
            printed.setup,
            f"struct Results {{ {fields}}};",
            "const auto compute = [&](int element, Chunk gradient, Terms* terms) {",
            printed.code,
            *(f"terms[{k}] = y{k};" for k in range(self.sums)),
            f"return Results{{{', '.join(f'y{k}' for k in stored)}}};\n}};",
            "const auto keep = [&](int element, const Results& results) {",
            *(f"store(out{k}, element, results.y{k});" for k in stored),
            f"}};\nfloat* const totals[] = {{{totals}}};",
            f"apply_epilogue<{self.sums}, {group}>(pixels, channel, totals, compute, keep);",
        ]
        source = plain.preamble.replace(expanded("implicit_gemm.cu"), expanded("epilogue.cu"))
        parameters: list[KernelParameter] = [*plain.parameters[:-1], *printed.outputs]
        kernel = printed.kernel("conv_input_grad_with_epilogue", source, parameters, "\n".join(lines), True)
        return _with_resources(kernel, plain.resources)


def _per_channel(shape: Shape) -> Shape:
    return 1, shape[1], 1, 1


@schedule.register
def _launch(fused: InputGradWithEpilogue, plan: Plan, op: Op) -> None:
    (grad, weights, *others), how, conv = op.inputs, fused.how, fused.how.op.conv
    problem, totals = problem_of(how.op, how.precision), op.outputs[: fused.sums]
    lines = _rows(problem.stack * ceil_div(problem.m, how.tile.m), problem.n)
    partial = [Slot(lines.size, FLOAT32) for _ in totals]
    plan.launch(
        fused.kernel,
        Grid(how.tile.count(problem), (how.tile.threads, 1, 1)),
        **fused.printed(others).arguments_with([*partial, *op.outputs[fused.sums :]]),
        grad=grad, weights=weights, batch=conv.batch, height=conv.rows.size, width=conv.columns.size,
        rows=_ConvExtent.of(how.op, conv.rows), columns=_ConvExtent.of(how.op, conv.columns),
    )  # fmt: skip
    if totals:
        sum_stored(plan, lines.split(MOST_EACH), partial, totals)


def _is_formula(op: Op, shape: Shape) -> bool:
    """Whether `op` is a formula over `shape` whose inputs are whole, per-channel or scalar, and in memory."""
    return (
        isinstance(op.primitive, p.Elementwise)
        and op.primitive.shape == shape
        and all(x.shape in (shape, _per_channel(shape)) or x.size == 1 for x in op.inputs)
        and not any(x.producer and can_return(x.producer.primitive, x.producer) for x in op.inputs)
    )


def _is_channel_sum(op: Op, shape: Shape) -> bool:
    totals = [Spec(_per_channel(shape), FLOAT32)] * min(len(op.outputs), _MOST_SUMS)
    return _is_formula(op, shape) and bool(op.primitive.sum_axes) and [y.spec for y in op.outputs] == totals


class _Chain:
    """Holds an input gradient's operation, and those after it that could be its epilogue."""

    def __init__(self, conv: Op, users: dict[Value, list[Op]], results: set[Value]) -> None:
        self.ops, shape = [conv], conv.outputs[0].shape
        self.sums: Sequence[Value] = ()
        readers = users[conv.outputs[0]]
        if len(readers) == 1 and _is_formula(readers[0], shape) and not readers[0].primitive.sum_axes:
            if len(readers[0].outputs) > 1:
                return
            self.ops.append(readers[0])
            readers = users[readers[0].outputs[0]]
        if readers and _is_channel_sum(readers[0], shape):
            self.ops.append(readers[0])
            self.sums = readers[0].outputs
        made = [op.outputs[0] for op in self.ops if op.outputs != self.sums]
        self.stored = [y for y in made if y in results or set(users[y]) - set(self.ops)]
        self.others = list(dict.fromkeys(x for op in self.ops[1:] for x in op.inputs if x not in made))
        # Until the last operation has run, none other may read what the chain makes.
        self.is_whole = all(
            reader in self.ops or reader.serial > self.ops[-1].serial for y in made for reader in users[y]
        )

    def primitive(self) -> InputGradWithEpilogue | None:
        """Returns the chain as one primitive, unless it has no epilogue or too large a one."""
        conv, *formulas = self.ops
        if not (self.others or self.sums) or not self.is_whole:  # A mere cast is not worth a kernel.
            return None
        inputs = [conv.outputs[0], *self.others]

        def composed(*operands: Expr) -> list[Expr]:
            known = dict(zip(inputs, operands, strict=True))
            for op in formulas:
                known.update(zip(op.outputs, op.primitive.formula(*map(known.get, op.inputs)), strict=True))
            return [known[y] for y in (*self.sums, *self.stored)]

        formula = Formula.trace(composed, [x.dtype for x in inputs])
        shapes = tuple(x.shape for x in self.others)
        fused = InputGradWithEpilogue(conv.primitive, formula, shapes, len(self.sums))
        per_channel = sum(1 < x.size < inputs[0].size for x in self.others)
        is_floats = all(x.dtype in (BFLOAT16, FLOAT32) for x in (*self.others, *self.stored))
        is_small = formula.cost <= _MOST_STEPS and per_channel <= _MOST_PER_CHANNEL
        return (
            fused if is_floats and is_small and 0 < fused.bytes_in_a_turn <= _MOST_BYTES_IN_FLIGHT else None
        )


def _can_have_epilogue(op: Op) -> bool:
    how = op.primitive
    if not (isinstance(how, ImplicitGemmConv) and isinstance(how.op, p.ConvInputGrad)):
        return False
    is_one_pixel = op.outputs[0].size == how.op.conv.in_channels
    return how.dtype == BFLOAT16 and problem_of(how.op, how.precision).is_aligned and not is_one_pixel


def fuse_epilogues(program: Program, vetted: Vetter) -> Program:
    """Returns a fused program with each chain as one operation, in the place of the chain's last."""
    convs = list(filter(_can_have_epilogue, program.ops))
    if not convs:
        return program
    users, results, written = program.users(), set(program.results), set(program.writes.values())
    overwritten = {target: new.producer.serial for target, new in program.writes.items() if new.producer}
    hosts: dict[Op, tuple[_Chain, InputGradWithEpilogue]] = {}
    taken: set[Op] = set()
    for conv in reversed(convs):  # Of two gradients that are added, the later takes the formula.
        chain = _Chain(conv, users, results)
        last = chain.ops[-1]
        is_safe = all(
            written.isdisjoint(op.outputs)
            and all(overwritten.get(x.root, inf) > last.serial for x in op.inputs)
            for op in chain.ops
        )
        if is_safe and taken.isdisjoint(chain.ops) and (fused := chain.primitive()) and vetted(fused):
            hosts[last] = chain, fused
            taken.update(chain.ops)

    mapping: dict[Value, Value] = {}
    for op in program.ops:
        if op in hosts:
            chain, fused = hosts[op]
            new = Op(fused, [mapping.get(x, x) for x in (*chain.ops[0].inputs, *chain.others)])
            new.origin = chain.ops[0].origin
            mapping.update(zip((*chain.sums, *chain.stored), new.outputs, strict=True))
        elif op not in taken:
            copy_ops([op], mapping)
    writes = {target: mapping[new] for target, new in program.writes.items()}
    return Program(program.inputs, program.scalars, [mapping[y] for y in program.outputs], writes)
