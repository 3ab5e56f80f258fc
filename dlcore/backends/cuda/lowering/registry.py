"""The function that every rule extends."""

from functools import singledispatch

from dlcore.backends.cuda.lowering.plan import Plan
from dlcore.ir.graph import Op, Primitive


@singledispatch
def schedule(primitive: Primitive, plan: Plan, op: Op) -> None:
    """Appends the launches that compute `op`. Its outputs are not empty, though its inputs may be."""
    raise NotImplementedError(type(primitive).__name__)
