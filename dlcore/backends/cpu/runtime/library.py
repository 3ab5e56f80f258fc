"""Loads each kernel's machine code: from memory, else from the user's cache folder, else from Numba.

Numba's own cache cannot hold kernels that are made from formulas, and loading from it means importing
Numba, which takes longer than all the rest of starting up.
"""

import contextlib
import hashlib
import os
import sys
import tempfile
import threading
from collections.abc import Iterable
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from dlcore.backends.cache import cache_root
from dlcore.backends.cpu import target
from dlcore.backends.cpu.lowering.jobs import KernelRef

_KERNELS_WORTH_A_MESSAGE = 6
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_IR_IN_KERNELS = "dtypes", "formula", "philox", "recurrent", "winograd"  # the modules that kernels import

_loaded: dict[KernelRef, int] = {}
_lock = threading.Lock()


def addresses(kernels: Iterable[KernelRef]) -> dict[KernelRef, int]:
    """Returns each kernel's entry point, and compiles those that are not cached."""
    wanted = list(dict.fromkeys(kernels))
    with _lock:
        symbols = {
            k: "k" + hashlib.sha256(repr(k).encode()).hexdigest()[:32] for k in wanted if k not in _loaded
        }
        codes = {kernel: _read(cache_folder() / symbol) for kernel, symbol in symbols.items()}
        for kernel in _with_progress([kernel for kernel, code in codes.items() if code is None]):
            from dlcore.backends.cpu.kernels.building import build

            code = codes[kernel] = build(kernel, symbols[kernel])
            _write(cache_folder() / symbols[kernel], code)
        for kernel, symbol in symbols.items():
            _engine().add_object_file(llvm.ObjectFileRef.from_data(codes[kernel]))
            _engine().finalize_object()
            _loaded[kernel] = _engine().get_function_address(symbol)
    return {kernel: _loaded[kernel] for kernel in wanted}


def _with_progress(missing: list[KernelRef]) -> Iterable[KernelRef]:
    if len(missing) < _KERNELS_WORTH_A_MESSAGE or sys.stderr is None:
        return missing
    from tqdm import tqdm

    print(
        f"dlcore: compiling {len(missing)} CPU kernels, which later runs reuse", file=sys.stderr, flush=True
    )
    return tqdm(missing, unit="kernel", leave=False, disable=None)


@cache
def _engine() -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine())


@cache
def cache_folder() -> Path:
    """Returns the cache folder for this processor, Numba, llvmlite and the kernels' sources."""
    processor = target.TRIPLE, target.NAME, target.FEATURES, target.LANES, target.TILES
    digest = hashlib.sha256(repr((processor, llvmlite.__version__)).encode())
    # Importing Numba for its version, or even importlib.metadata, would slow every start.
    numba = find_spec("numba")
    assert numba and numba.origin, "open_cpu has found it"
    backend, numba_version = Path(__file__).parents[1], Path(numba.origin).with_name("_version.py")
    formulas = (backend.parents[1] / "ir" / f"{name}.py" for name in _IR_IN_KERNELS)
    for source in [numba_version, *sorted(backend.rglob("*.py")), *formulas]:
        digest.update(source.read_bytes())
    return cache_root() / f"cpu-{digest.hexdigest()[:16]}"


def _read(path: Path) -> bytes | None:
    """Returns cached code, or None if the file is missing or fails its checksum."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return code if hashlib.sha256(code).digest() == checksum else None


def _write(path: Path, code: bytes) -> None:
    with contextlib.suppress(OSError):  # With nowhere to write, each process compiles for itself.
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        os.replace(file.name, path)


def _unlock_after_fork() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_after_fork)
