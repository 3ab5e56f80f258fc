"""Builds kernels for the host. Results are cached on disk by content, and shared between processes."""

import hashlib
import os
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

from tests.cuda.harness.source import CUPY_INCLUDE, VERSIONS, compile_for_every_gpu, launchable, pieces_of

COMPILER = "g++"
_HERE = Path(__file__).parent
CACHE = _HERE.parents[2] / "build" / "cuda-harness"

# Jumps between stacks look like corruption to the fortified C library and to shadow stacks.
_COMMON = ["-std=c++17", "-fPIC", "-pipe", "-U_FORTIFY_SOURCE", "-fcf-protection=none"]
_KERNEL_FLAGS = [
    *_COMMON,
    f"-I{CUPY_INCLUDE}",
    "-O1",
    "-fvisibility=hidden",
    "-fno-exceptions",
    "-fno-stack-protector",
    "-fno-strict-aliasing",
    "-fsanitize=thread",
    "--param=tsan-instrument-func-entry-exit=0",
]

# The linker marks the library's constants, and its zeroed data, which is the kernel's shared memory.
_ENTRY = """
extern "C" char __ehdr_start[] __attribute__((visibility("hidden"))), __bss_start[], _end[];
extern "C" {{
[[gnu::visibility("default")]] char* landmarks[] = {{__ehdr_start, __bss_start, _end}};
[[gnu::visibility("default")]] void run_thread(void** values) {{ call_kernel({name}, values); }}
}}
"""


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:24]


def run_compiler(*arguments: str | Path, source: str = "") -> str:
    done = subprocess.run([COMPILER, *arguments], input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def _cached(path: Path, make: Callable[[Path], object]) -> Path:
    """A file appears whole or not at all, so processes that race only repeat each other's work."""
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            make(Path(scratch, path.name))
            os.replace(Path(scratch, path.name), path)
    return path


@cache
def _folder() -> Path:
    """Named after everything but the kernel itself that goes into a build."""
    files = [
        _HERE / name for name in ("cuda_on_host.h", "runtime.cpp", "tensor_cores.h", "build.py", "source.py")
    ]
    folder = CACHE / _digest(VERSIONS, str(CACHE), run_compiler("--version"), *map(Path.read_text, files))
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@cache
def runtime_library() -> Path:
    """It also brings in the maths library for the kernels, which link faster without it."""
    flags = [*_COMMON, "-O2", "-shared", _HERE / "runtime.cpp", "-Wl,--no-as-needed", "-lm"]
    return _cached(_folder() / "runtime.so", lambda path: run_compiler(*flags, "-o", path))


@cache
def _precompiled_header() -> Path:
    text = (_HERE / "cuda_on_host.h").read_text()
    header = _cached(_folder() / "cuda_on_host.h", lambda path: path.write_text(text))
    _cached(_folder() / "cuda_on_host.h.gch", lambda path: run_compiler(*_KERNEL_FLAGS, header, "-o", path))
    return header


def _object(for_host: str, for_gpu: str | None, *needs) -> Path:
    """g++ accepts code that NVRTC rejects, so it must pass both. `needs` go to `compile_for_every_gpu`."""

    def make(path: Path) -> None:
        if for_gpu is not None:
            compile_for_every_gpu(for_gpu, *needs)
        flags = [*_KERNEL_FLAGS, "-include", _precompiled_header(), "-x", "c++", "-c"]
        run_compiler(*flags, "-", "-o", path, source=for_host)

    return _cached(_folder() / f"{_digest(for_host)}.o", make)


def kernel_library(kernel, resources) -> Path:
    """A CuPy kernel as a host library. The parts of a merged one are built apart: programs share most."""
    entry, *parts = pieces_of(kernel)
    is_elementwise = not hasattr(kernel, "code")
    objects = [
        _object(entry + _ENTRY.format(name=kernel.name), None if parts else entry, is_elementwise, resources)
    ]
    objects += [_object(part, launchable(part)) for part in parts]
    # CuPy's header defines a few functions in every object.
    linking = ["-shared", "-nostdlib", "-Wl,-Bsymbolic,-z,muldefs", *objects, runtime_library()]
    name = _digest(*(path.name for path in objects))
    return _cached(_folder() / f"{name}.so", lambda path: run_compiler(*linking, "-o", path))
