"""The source that CuPy would compile for a kernel, and NVRTC's verdict on it.

CuPy offers no public way to get either without a GPU, so the test requirements pin its version.
"""

import io
import re
import tempfile
from functools import cache
from pathlib import Path

import cupy
import numpy as np
from cupy._core import _carray, _kernel, _scalar, core
from cupy.cuda import compiler

from dlcore.backends.cuda.kernel import PART_MARK, Resources

ARCHITECTURES = (75, 80, 90, 120)
CUPY_INCLUDE = Path(core._get_header_dir_path())
VERSIONS = f"CuPy {cupy.__version__}, NVRTC {cupy.cuda.nvrtc.getVersion()}"

_ANY_GPU = Resources()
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


def pieces_of(kernel: cupy.ElementwiseKernel | cupy.RawKernel) -> list[str]:
    """The source, cut into the entry and the parts of a merged kernel."""
    return (
        kernel.code.split(PART_MARK) if isinstance(kernel, cupy.RawKernel) else [elementwise_source(kernel)]
    )


def launchable(part: str) -> str:
    """A part of a merged kernel, with an entry of its own."""
    name = re.search(r"^namespace (dlcore_\w+)", part, re.MULTILINE)[1]
    return f"""{part}
extern "C" __global__ void __launch_bounds__(MAX_THREADS, 2)
alone(const int* words, const Address* further, const __grid_constant__ Page page) {{
  Arguments given = {{words, page, further}};
  {name}::run(blockIdx.x, given);
}}"""


@cache
def _header_folder() -> tempfile.TemporaryDirectory:
    """For NVRTC's precompiled headers, which are valid in one process only."""
    return tempfile.TemporaryDirectory(prefix="dlcore-nvrtc-")


def compile_for_gpu(source: str, architecture: int | str, is_elementwise: bool = False) -> int:
    """With CuPy's options. Returns the registers that a thread takes, and fails if any value is spilled."""
    options = core.add_cupy_include_dirs(
        core.add_runtime_include_dirs(core.assemble_cupy_compiler_options(()))
    )
    options += ("-ftz=true", "--device-as-default-execution-space", "--ptxas-options=-v")
    if is_elementwise:  # Only these get CuPy's headers.
        source = "".join(f"#include <{header}>\n" for header in core._cupy_header_list) + source
        options += ("--pch", f"--pch-dir={_header_folder().name}")
    log = io.StringIO()
    program = compiler._NVRTCProgram(source, "kernel.cu", method="cubin")
    program.compile((*options, f"-arch=sm_{architecture}"), log)
    spills = re.findall(r"(\d+) bytes spill", log.getvalue())
    assert set(spills) == {"0"}, f"registers are spilled on sm_{architecture}:\n{log.getvalue()}"
    assert "Performance Loss" not in log.getvalue(), log.getvalue()  # such as wgmma that is serialised
    return int(re.search(r"Used (\d+) registers", log.getvalue())[1])


def architectures_for(resources: Resources) -> list[str]:
    oldest = int("{}{}".format(*resources.capability))
    return [f"{oldest}a"] if resources.is_specific else [str(a) for a in ARCHITECTURES if a >= oldest]


def compile_for_every_gpu(source: str, is_elementwise: bool = False, resources: Resources = _ANY_GPU) -> None:
    for architecture in architectures_for(resources):
        compile_for_gpu(source, architecture, is_elementwise)
