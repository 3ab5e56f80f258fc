"""Stands in for the cuBLAS library, behind the same C prototypes: column-major, from raw addresses."""

from ctypes import CFUNCTYPE, POINTER, c_float, c_int, c_longlong, c_size_t, c_void_p

import numpy as np
from numpy.lib.stride_tricks import as_strided

_SUCCESS, _INVALID_VALUE = 0, 7
_HANDLE = 0xB1A5
_REAL_32F, _REAL_16BF = 0, 14
_COMPUTE_32F, _COMPUTE_32F_FAST_TF32, _DEFAULT_ALGORITHM = 68, 77, -1
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
_STORED_AS = {_REAL_32F: np.float32, _REAL_16BF: np.uint16}
# The types of A, B and C, and the compute type: those rows of the manual's table that we use.
_SUPPORTED = {
    (_REAL_32F, _REAL_32F, _REAL_32F, _COMPUTE_32F),
    (_REAL_32F, _REAL_32F, _REAL_32F, _COMPUTE_32F_FAST_TF32),
    (_REAL_16BF, _REAL_16BF, _REAL_32F, _COMPUTE_32F),
    (_REAL_16BF, _REAL_16BF, _REAL_16BF, _COMPUTE_32F),
}

# As cublas_api.h declares them. Enumerations are ints.
_GEMM = CFUNCTYPE(
    c_int, c_void_p, c_int, c_int, c_int, c_int, c_int,
    POINTER(c_float), c_void_p, c_int, c_int, c_void_p, c_int, c_int,
    POINTER(c_float), c_void_p, c_int, c_int, c_int, c_int,
)  # fmt: skip
_BATCHED_GEMM = CFUNCTYPE(
    c_int, c_void_p, c_int, c_int, c_int, c_int, c_int,
    POINTER(c_float), c_void_p, c_int, c_int, c_longlong, c_void_p, c_int, c_int, c_longlong,
    POINTER(c_float), c_void_p, c_int, c_int, c_longlong, c_int, c_int, c_int,
)  # fmt: skip


class HostCublas:
    """`arrays` are the A, B and C that the next product must stay inside. `problem` says why one failed."""

    def __init__(self) -> None:
        self.arrays: tuple[np.ndarray, ...] = ()
        self.problem: Exception | None = None
        self.stream = self.workspace = None
        self.math_mode, self.version = 0, 130100
        self.cublasCreate_v2 = self._export(CFUNCTYPE(c_int, POINTER(c_void_p)), self._create)
        self.cublasGetVersion_v2 = self._export(CFUNCTYPE(c_int, c_void_p, POINTER(c_int)), self._get_version)
        self.cublasSetMathMode = self._export(CFUNCTYPE(c_int, c_void_p, c_int), self._set_math_mode)
        self.cublasSetStream_v2 = self._export(CFUNCTYPE(c_int, c_void_p, c_void_p), self._set_stream)
        self.cublasSetWorkspace_v2 = self._export(
            CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t), self._set_workspace
        )
        self.cublasGemmEx = self._export(_GEMM, self._gemm)
        self.cublasGemmStridedBatchedEx = self._export(_BATCHED_GEMM, self._batched_gemm)

    def _export(self, prototype, function):
        def report_status(*arguments):
            try:
                function(*arguments)
            except Exception as problem:  # It cannot pass through C.
                self.problem = problem
                return _INVALID_VALUE
            return _SUCCESS

        return prototype(report_status)

    def _create(self, handle):
        handle[0] = _HANDLE

    def _get_version(self, handle, version):
        version[0] = self.version

    def _set_math_mode(self, handle, mode):
        self.math_mode = mode

    def _set_stream(self, handle, stream):
        self.stream, self.workspace = stream, None

    def _set_workspace(self, handle, address, nbytes):
        assert address % 256 == 0, "the workspace must be aligned"
        self.workspace = address, nbytes

    def _gemm(self, *arguments):
        a, b, c = (*arguments[7:10], 0), (*arguments[10:13], 0), (*arguments[14:17], 0)
        self._multiply(*arguments[:7], a, b, arguments[13], c, 1, *arguments[17:])

    def _batched_gemm(self, *arguments):
        a, b, c = arguments[7:11], arguments[11:15], arguments[16:20]
        self._multiply(*arguments[:7], a, b, arguments[15], c, *arguments[20:])

    def _multiply(self, handle, transa, transb, m, n, k, alpha, a, b, beta, c, count, compute, algorithm):
        assert (handle, algorithm) == (_HANDLE, _DEFAULT_ALGORITHM)
        assert (a[1], b[1], c[1], compute) in _SUPPORTED
        assert self.math_mode == _DISALLOW_REDUCED_PRECISION_REDUCTION, "cuBLAS may sum in bfloat16"
        assert {transa, transb} <= {0, 1} and min(m, n, k, count) > 0
        left = _matrices(self.arrays[0], count, (k, m) if transa else (m, k), *a)
        right = _matrices(self.arrays[1], count, (n, k) if transb else (k, n), *b)
        target = _matrices(self.arrays[2], count, (m, n), *c)
        assert not np.may_share_memory(target, left) and not np.may_share_memory(target, right)
        left, right = (widened(x) for x in (left, right))
        if compute == _COMPUTE_32F_FAST_TF32:
            left, right = (rounded(x, dropped_bits=13) for x in (left, right))
        with np.errstate(all="ignore"):
            product = np.float32(alpha[0]) * ((left.mT if transa else left) @ (right.mT if transb else right))
            # With a beta of 0, C is not read: it may hold NaNs.
            result = product + np.float32(beta[0]) * widened(target) if beta[0] else product
        target[...] = result if c[1] == _REAL_32F else rounded(result, dropped_bits=16).view(np.uint32) >> 16


def widened(stored: np.ndarray) -> np.ndarray:
    return stored if stored.dtype == np.float32 else (stored.astype(np.uint32) << 16).view(np.float32)


def rounded(x: np.ndarray, dropped_bits: int) -> np.ndarray:
    """To the nearest float with a shorter fraction, and ties to even."""
    bits = np.array(x).view(np.uint32)
    kept = (bits + ((1 << dropped_bits - 1) - 1) + (bits >> dropped_bits & 1)) >> dropped_bits
    return np.where(np.isnan(x), np.float32("nan"), (kept << dropped_bits).view(np.float32))


def _matrices(array, count, shape, address, dtype, leading, stride) -> np.ndarray:
    rows, columns = shape
    assert array.dtype == _STORED_AS[dtype]
    assert leading >= rows, "the leading dimension is less than the number of rows"
    first, misalignment = divmod(address - array.ctypes.data, array.itemsize)
    last = first + (count - 1) * stride + (columns - 1) * leading + rows - 1
    assert not misalignment and 0 <= first <= last < array.size, "a matrix lies outside its array"
    return as_strided(
        array[first:], (count, rows, columns), [step * array.itemsize for step in (stride, 1, leading)]
    )
