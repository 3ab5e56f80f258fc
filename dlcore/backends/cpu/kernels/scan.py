"""Running sums, products, maxima and linear recurrences."""

from collections.abc import Callable

from numba import types

from dlcore.backends.cpu.kernels.building import inlined
from dlcore.backends.cpu.kernels.vectors import pointer_cast, stack_array
from dlcore.backends.cpu.lowering.indexing import SCAN_COLUMNS, ScanLines
from dlcore.backends.cpu.lowering.jobs import Span
from dlcore.ir.dtypes import INT64

_STEPS = {
    "sum": inlined(lambda y, x, factor: y + x),
    "product": inlined(lambda y, x, factor: y * x),
    "max": inlined(lambda y, x, factor: y if y > x or y != y else x),
    "linear": inlined(lambda y, x, factor: x + factor * y),
}


def scan(kind: str, dtype: str) -> Callable[[Span, ScanLines], None]:
    """A unit is a strip of neighbouring lines, which advance together."""
    typed, step = pointer_cast(getattr(types, dtype)), _STEPS[kind]
    new_totals = stack_array(types.int64 if dtype == INT64 else types.float64, SCAN_COLUMNS)

    def kernel(span: Span, job: ScanLines) -> None:
        totals, strips = new_totals(), (job.inner + SCAN_COLUMNS - 1) // SCAN_COLUMNS
        stride = -job.inner if job.reverse else job.inner
        for unit in range(span.first, span.last):
            outer, strip = divmod(unit, strips)
            columns = min(SCAN_COLUMNS, job.inner - strip * SCAN_COLUMNS)
            start = (outer * job.length + job.reverse * (job.length - 1)) * job.inner + strip * SCAN_COLUMNS
            x, factors, y = typed(job.input) + start, typed(job.factors) + start, typed(job.result) + start
            for j in range(columns):
                totals[j] = y[j] = x[j]
            if columns == 1:  # The total stays in a register.
                total = totals[0]
                for i in range(1, job.length):
                    y[i * stride] = total = step(total, x[i * stride], factors[i * stride])
            else:
                for _ in range(1, job.length):
                    x, factors, y = x + stride, factors + stride, y + stride
                    for j in range(columns):
                        y[j] = totals[j] = step(totals[j], x[j], factors[j])

    return kernel
