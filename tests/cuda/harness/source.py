"""The source that CuPy would compile for a kernel, and NVRTC's verdict on it.

CuPy offers no public way to get either without a GPU, so the test requirements pin its version.
"""

import tempfile
from functools import cache
from pathlib import Path

import cupy
import numpy as np
from cupy._core import _carray, _kernel, _scalar, core
from cupy.cuda import compiler

ARCHITECTURES = (75, 80, 90, 120)
CUPY_INCLUDE = Path(core._get_header_dir_path())
VERSIONS = f"CuPy {cupy.__version__}, NVRTC {cupy.cuda.nvrtc.getVersion()}"

_ARRAY, _INDEXER, _SCALAR = 1, 2, 3  # CuPy's kinds of argument


def elementwise_source(kernel: cupy.ElementwiseKernel) -> str:
    """For flat, contiguous arrays. The last of `params` is CuPy's own indexer."""
    described = [
        (_ARRAY, cupy.ndarray, np.dtype(param.dtype), 1)
        if param.raw
        else (_SCALAR, _scalar.CScalar, param.dtype, 0)
        for param in kernel.params[:-1]
    ]
    infos = tuple(
        _kernel._ArgInfo(*fields, True, True) for fields in [*described, (_INDEXER, _carray.Indexer, None, 1)]
    )
    return _kernel._get_elementwise_kernel_code(
        infos, _kernel._TypeMap(()), kernel.params, kernel.operation, kernel.name, kernel.preamble
    )


def source_of(kernel: cupy.ElementwiseKernel | cupy.RawKernel) -> str:
    return kernel.code if isinstance(kernel, cupy.RawKernel) else elementwise_source(kernel)


@cache
def _header_folder() -> tempfile.TemporaryDirectory:
    """For NVRTC's precompiled headers, which are valid in one process only."""
    return tempfile.TemporaryDirectory(prefix="dlcore-nvrtc-")


def compile_for_every_gpu(kernel: cupy.ElementwiseKernel | cupy.RawKernel) -> None:
    """With CuPy's options. Only an `ElementwiseKernel` gets CuPy's headers."""
    source = source_of(kernel)
    options = core.add_cupy_include_dirs(
        core.add_runtime_include_dirs(core.assemble_cupy_compiler_options(()))
    )
    options += ("-ftz=true", "--device-as-default-execution-space")
    if isinstance(kernel, cupy.ElementwiseKernel):
        source = "".join(f"#include <{header}>\n" for header in core._cupy_header_list) + source
        options += ("--pch", f"--pch-dir={_header_folder().name}")
    for architecture in ARCHITECTURES:
        program = compiler._NVRTCProgram(source, "kernel.cu", method="cubin")
        cubin, _ = program.compile((*options, f"-arch=sm_{architecture}"))
        assert kernel.name.encode() in cubin
