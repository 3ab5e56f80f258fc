"""The CPU backend: threaded, explicitly vectorised Numba kernels over NumPy memory.

`lowering` turns each operation into jobs, `runtime` groups jobs into stages, and `kernels` holds the code
that they run. Compiled kernels are kept on disk, so Numba itself is imported only to build a new one.
"""

from importlib.util import find_spec

from dlcore.backends.base import Backend
from dlcore.errors import DeviceError


def open_cpu() -> Backend:
    try:
        if find_spec("numba") is None:
            raise ImportError("it is not installed")
        from dlcore.backends.cpu.backend import CpuBackend

        return CpuBackend()
    except (ImportError, OSError) as error:
        raise DeviceError(f'the "cpu" device needs Numba ({error}): run `pip install -U numba`') from error
