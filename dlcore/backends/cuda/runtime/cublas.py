"""Calls GEMM through cuBLAS's C interface. CuPy's own wrapper cannot be captured in a CUDA graph."""

from ctypes import POINTER, byref, c_float, c_int, c_longlong, c_size_t, c_void_p
from typing import Any

from dlcore.backends.cuda.target import Gemm, Matrix
from dlcore.errors import DeviceError

# With this much, cuBLAS allocates nothing while it runs. It is what NVIDIA recommends for the largest GPUs.
WORKSPACE_BYTES = 32 << 20

_REAL_32F, _REAL_16BF = 0, 14
_COMPUTE_32F, _COMPUTE_32F_FAST_TF32, _DEFAULT_ALGORITHM = 68, 77, -1
# CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION. Without it, partial sums may be rounded to bfloat16.
_FULL_PRECISION_REDUCTION = 16
_STATUSES = {
    1: "it could not start",
    3: "it is out of memory",
    7: "an argument is invalid",
    15: "this GPU does not support the precision",
}

# An address, an element type, a leading dimension and, in a batch, the distance to the next matrix.
_MATRIX = [c_void_p, c_int, c_int]
_MATRICES = [*_MATRIX, c_longlong]
_START = [c_void_p, c_int, c_int, c_int, c_int, c_int, POINTER(c_float)]
_PROTOTYPES: dict[str, list[Any]] = {
    "cublasCreate_v2": [POINTER(c_void_p)],
    "cublasGetVersion_v2": [c_void_p, POINTER(c_int)],
    "cublasSetMathMode": [c_void_p, c_int],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    "cublasGemmEx": [*_START, *_MATRIX, *_MATRIX, POINTER(c_float), *_MATRIX, c_int, c_int],
    "cublasGemmStridedBatchedEx": [
        *_START, *_MATRICES, *_MATRICES, POINTER(c_float), *_MATRICES, c_int, c_int, c_int,
    ],
}  # fmt: skip


class Cublas:
    """A handle on the current device, which queues its work on one stream."""

    def __init__(self, library: Any, stream: int, workspace: int) -> None:
        self._functions = {name: getattr(library, name) for name in _PROTOTYPES}
        for name, function in self._functions.items():
            function.argtypes = _PROTOTYPES[name]
        self._handle = c_void_p()
        self._call("cublasCreate_v2", byref(self._handle))
        self._call("cublasSetMathMode", self._handle, _FULL_PRECISION_REDUCTION)
        # In this order, because setting the stream resets the workspace.
        self._call("cublasSetStream_v2", self._handle, stream)
        self._call("cublasSetWorkspace_v2", self._handle, workspace, WORKSPACE_BYTES)

    def _call(self, name: str, *arguments: Any) -> None:
        if status := self._functions[name](*arguments):
            raise DeviceError(f"cuBLAS failed in {name}: {_STATUSES.get(status, f'its status is {status}')}")

    def version(self) -> tuple[int, int, int]:
        version = c_int()
        self._call("cublasGetVersion_v2", self._handle, byref(version))
        return version.value // 10000, version.value // 100 % 100, version.value % 100

    def gemm(self, gemm: Gemm, a: int, b: int, c: int) -> None:
        """Queues a GEMM on device addresses. cuBLAS is column-major, so it computes `c.T = b.T @ a.T`."""
        stacked, has_narrow_factors = gemm.stack > 1, gemm.precision == "bfloat16"

        def located(address: int, matrix: Matrix, is_narrow: bool) -> tuple[int, ...]:
            kind, itemsize = (_REAL_16BF, 2) if is_narrow else (_REAL_32F, 4)
            index = (address + matrix.offset * itemsize, kind, matrix.row_stride)
            return (*index, matrix.stack_stride) if stacked else index

        self._call(
            "cublasGemmStridedBatchedEx" if stacked else "cublasGemmEx",
            self._handle,
            int(gemm.b.transposed),
            int(gemm.a.transposed),
            gemm.columns,
            gemm.rows,
            gemm.k,
            byref(c_float(1)),
            *located(b, gemm.b, has_narrow_factors),
            *located(a, gemm.a, has_narrow_factors),
            byref(c_float(gemm.accumulate)),
            *located(c, gemm.c, gemm.is_narrow),
            *([gemm.stack] if stacked else []),
            _COMPUTE_32F_FAST_TF32 if gemm.precision == "tf32" else _COMPUTE_32F,
            _DEFAULT_ALGORITHM,
        )
