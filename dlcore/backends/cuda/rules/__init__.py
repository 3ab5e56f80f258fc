"""Which launches each primitive needs. One module for each family of kernels."""

from dlcore.backends.cuda.merging import merge_launches
from dlcore.backends.cuda.plan import Plan
from dlcore.backends.cuda.rules import (  # noqa: F401  (they register themselves)
    collectives,
    copies,
    direct,
    draws,
    implicit_gemm,
    patches,
    pointwise,
    pooling,
    products,
    recurrent,
    reductions,
    resampling,
    softmax,
    winograd,
)
from dlcore.backends.cuda.rules.inlining import inlined_values
from dlcore.backends.cuda.rules.registry import schedule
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
