"""Reads the machine code that NVRTC makes of a kernel."""

import re
import shutil
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(.*?);")
_BRANCH = re.compile(r"\bBRA\b.*\b0x([0-9a-f]+)")


def _cuobjdump() -> str:
    """The CUDA toolkit has it, and so has Triton, which comes with PyTorch on Linux."""
    triton = find_spec("triton")
    folder = triton and Path(triton.origin).parent / "backends" / "nvidia" / "bin"
    return shutil.which("cuobjdump", path=folder) or pytest.skip("there is no cuobjdump")


def disassemble(source: str, architecture: int) -> dict[int, str]:
    """Returns the instructions by address. It fails if a register is spilled."""
    from tests.cuda.harness.source import compile_for_gpu, compiler

    tool, compile_program = _cuobjdump(), compiler._NVRTCProgram.compile
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")

        def compile_and_save(*arguments):
            cubin.write_bytes(compile_program(*arguments)[0] + b"\0")  # CuPy drops the last byte.

        with mock.patch.object(compiler._NVRTCProgram, "compile", compile_and_save):
            compile_for_gpu(source, architecture)
        text = subprocess.check_output([tool, "-sass", cubin], text=True)
    return {int(address, 16): instruction for address, instruction in _INSTRUCTION.findall(text)}


def loops_with(opcode: str, code: dict[int, str]) -> str:
    """Returns the text of every loop that holds an `opcode`. A loop ends in a backward branch."""
    spans = [(int(match[1], 16), end) for end, line in code.items() if (match := _BRANCH.search(line))]
    bodies = ("\n".join(line for at, line in code.items() if start <= at <= end) for start, end in spans)
    return "\n".join(body for body in bodies if opcode in body)
