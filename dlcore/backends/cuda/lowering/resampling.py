"""Resampling."""

from math import prod

from dlcore.backends.cuda.kernel import load_kernel
from dlcore.backends.cuda.lowering.plan import Plan
from dlcore.backends.cuda.lowering.registry import schedule
from dlcore.ir.graph import Op
from dlcore.ir.resampling import Resample


@schedule.register
def _resample(primitive: Resample, plan: Plan, op: Op) -> None:
    (images, rows, columns, fill), (result,) = op.inputs, op.outputs
    _, channels, height, width = images.shape
    arrays = {"images": images, "rows": rows, "columns": columns, "fill": fill, "result": result}
    sizes = {"channels": channels, "height": height, "width": width, "pixels": prod(result.shape[2:])}
    plan.launch(load_kernel("resample.cu", "resample"), result.size, **arrays, **sizes)
