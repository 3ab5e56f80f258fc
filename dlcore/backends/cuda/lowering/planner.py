"""Turns a lowered program into its list of kernel launches."""

from dlcore.backends.cuda.lowering import (
    attention,  # noqa: F401
    collectives,  # noqa: F401
    copies,  # noqa: F401
    direct,  # noqa: F401
    gemm,  # noqa: F401
    im2col,  # noqa: F401
    implicit_gemm,  # noqa: F401
    indexing,  # noqa: F401
    pointwise,  # noqa: F401
    pooling,  # noqa: F401
    random,  # noqa: F401
    recurrent,  # noqa: F401
    reductions,  # noqa: F401
    resampling,  # noqa: F401
    softmax,  # noqa: F401
    winograd,  # noqa: F401
)
from dlcore.backends.cuda.lowering.inlining import inlined_values
from dlcore.backends.cuda.lowering.merging import merge_launches
from dlcore.backends.cuda.lowering.plan import Plan
from dlcore.backends.cuda.lowering.registry import schedule
from dlcore.ir.graph import Program, View

# A shorter program, such as one eager operation, runs kernels that others have compiled already.
_FEWEST_OPS_TO_MERGE = 12


def plan_program(program: Program) -> Plan:
    plan = Plan(program)
    plan.inlined = inlined_values(program)
    ops = [op for op in program.ops if not isinstance(op.primitive, View)]
    for op in ops:
        if any(output.size and output not in plan.inlined for output in op.outputs):
            plan.origin = op.origin
            schedule(op.primitive, plan, op)
    plan.origin = ""
    if len(ops) >= _FEWEST_OPS_TO_MERGE:
        merge_launches(plan)
    return plan
