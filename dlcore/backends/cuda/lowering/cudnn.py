"""Convolution in cuDNN, in bfloat16 and tf32."""

from dataclasses import dataclass
from typing import Any, Literal

from dlcore.backends.cuda.lowering.gemm import Algorithm
from dlcore.backends.cuda.lowering.plan import CudnnCall, Plan, Slot
from dlcore.backends.cuda.lowering.registry import schedule
from dlcore.backends.cuda.target import CudnnConvPass, CudnnEngine
from dlcore.ir import build
from dlcore.ir import primitives as p
from dlcore.ir.dtypes import FLOAT32, UINT8
from dlcore.ir.graph import Op, Value
from dlcore.ir.windows import ConvDim

_RESULTS: dict[type, Literal["x", "w", "y"]] = {p.Conv: "y", p.ConvInputGrad: "x", p.ConvWeightGrad: "w"}


@dataclass(frozen=True)
class CudnnConv(Algorithm):
    """Runs a pass of convolution with one of cuDNN's engines."""

    engine: CudnnEngine

    def applied(self, a: Value, b: Value) -> Value:
        """Widens bfloat16 factors whose result is float32, since cuDNN gives the dtype that it takes.

        tf32 holds every bfloat16, so the weights' gradient is rounded no more than in our own kernels.
        """
        return self(build.cast(a, self.dtype), build.cast(b, self.dtype))


def conv_pass_of(op: Any, precision: str, dtype: str) -> CudnnConvPass | None:
    """Returns what to ask cuDNN for, or None if it must not compute `op`. `dtype` is the result's."""
    if precision == FLOAT32 or not (_is_evenly_padded(op.conv.rows) and _is_evenly_padded(op.conv.columns)):
        return None
    return CudnnConvPass(op.conv, _RESULTS[type(op)], dtype)


def _is_evenly_padded(axis: ConvDim) -> bool:
    """Returns whether the same padding at both ends gives the axis's number of outputs."""
    return axis.pad >= 0 and 0 <= axis.size + 2 * axis.pad - axis.reach < axis.stride


@schedule.register
def _in_cudnn(how: CudnnConv, plan: Plan, op: Op) -> None:
    (a, b), (result,) = op.inputs, op.outputs
    arrays = {"y": (a, b, result), "x": (result, b, a), "w": (a, result, b)}[how.engine.conv_pass.result]
    workspace = Slot(max(1, how.engine.workspace_bytes), UINT8)
    plan.steps.append(CudnnCall(how.engine, [*map(plan.slot, arrays), workspace], plan.origin))
