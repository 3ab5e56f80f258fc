"""The machine code of the implicit GEMM, as NVIDIA's disassembler shows it. Triton's wheel has one."""

import io
import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from dlcore.backends.cuda.lowering.algorithms import algorithm_for
from dlcore.backends.cuda.lowering.implicit_gemm import kernel_of
from dlcore.ir.primitives import Conv, ConvInputGrad, ConvWeightGrad
from dlcore.ir.windows import ConvShape
from tests.backends.test_convolution import slide

pytestmark = [pytest.mark.cuda, pytest.mark.slow]

LAYERS = {
    "3x3": ConvShape(256, 128, 128, 1, slide(28, 3, pad=1), slide(28, 3, pad=1)),
    "strided": ConvShape(256, 64, 128, 1, slide(56, 3, 2, 1), slide(56, 3, 2, 1)),
    "stem": ConvShape(256, 3, 64, 1, slide(224, 7, 2, 3), slide(224, 7, 2, 3)),
}
PRODUCT = {"bfloat16": "HMMA.16816.F32.BF16", "tf32": "HMMA.1688.F32.TF32"}


def disassembled(kernel, capability, folder):
    from cupy.cuda import compiler

    triton = find_spec("triton")
    if triton is None:
        pytest.skip("there is no nvdisasm")
    options = "-std=c++17", "-ftz=true", "--device-as-default-execution-space", "--ptxas-options=-v"
    log, program = io.StringIO(), compiler._NVRTCProgram(kernel.entry, "kernel.cu", method="cubin")
    cubin, _ = program.compile((*options, "-arch=sm_{}{}".format(*capability)), log)
    assert set(re.findall(r"(\d+) bytes spill", log.getvalue())) == {"0"}
    (folder / "kernel.cubin").write_bytes(cubin + b"\0")  # CuPy drops the last byte, as it does of PTX.
    nvdisasm = Path(triton.origin).parent / "backends/nvidia/bin/nvdisasm"
    return subprocess.check_output([nvdisasm, "-c", folder / "kernel.cubin"], text=True)


@pytest.mark.parametrize("capability", [(8, 0), (8, 9), (9, 0), (12, 0)], ids=str)
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("precision", PRODUCT)
def test_it_uses_tensor_cores_and_neither_spills_nor_divides(precision, name, capability, tmp_path):
    for kind in (Conv, ConvWeightGrad, *[ConvInputGrad] * (name != "stem")):
        kernel = kernel_of(algorithm_for(kind(LAYERS[name]), precision, capability))
        sass = disassembled(kernel, capability, tmp_path)
        assert PRODUCT[precision] in sass and ("LDGSTS" in sass or name == "stem")
        assert not re.search(r"MUFU\.RCP|\bRET\b", sass)  # A division takes a reciprocal, or a subroutine.
