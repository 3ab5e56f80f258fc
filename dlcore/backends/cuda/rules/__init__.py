"""Which launches each primitive needs. One module for each family of kernels."""

from dlcore.backends.cuda.plan import Plan
from dlcore.backends.cuda.rules import (  # noqa: F401  (they register themselves)
    copies,
    draws,
    pointwise,
    pooling,
    products,
    reductions,
    resampling,
    softmax,
)
from dlcore.backends.cuda.rules.registry import schedule
from dlcore.ir.graph import Program, View


def plan_program(program: Program) -> Plan:
    plan = Plan(program)
    for op in program.ops:
        if not isinstance(op.primitive, View) and any(output.size for output in op.outputs):
            schedule(op.primitive, plan, op)
    return plan
