"""Loads NVRTC, cuBLAS and cuDNN in the major version of CUDA that CuPy was built for.

CuPy asks cuda-pathfinder for its libraries, which takes the newest that is loaded, or else the newest that is
installed. Beside a PyTorch for another CUDA that is the wrong one, so wheels of CuPy's version come first.
"""

import ctypes
import os
import re
from functools import cache
from importlib import metadata
from pathlib import Path

import cupy
from cuda import pathfinder

from dlcore.backends.cuda.runtime.cudnn import MAJOR_VERSION, Cudnn
from dlcore.backends.cuda.runtime.cudnn_api import CudnnError
from dlcore.backends.cuda.runtime.driver import dotted
from dlcore.errors import DeviceError


def cuda_major() -> int:
    """Returns the major version of CUDA that the installed CuPy was built for."""
    return cupy.cuda.driver.get_build_version() // 1000


def _wheel_files(component: str, pattern: str) -> list[Path]:
    """Returns the files of one of NVIDIA's wheels whose names match. With a system toolkit there are none."""
    has_suffix = cuda_major() == 12 or component == "cudnn"
    name = f"nvidia-{component}-cu{cuda_major()}" if has_suffix else f"nvidia-{component}"
    files = [file for wheel in metadata.distributions(name=name) for file in wheel.files or ()]
    return [Path(str(file.locate())) for file in files if re.fullmatch(pattern, file.name)]


def _load(component: str, name: str) -> pathfinder.LoadedDL:
    paths = _wheel_files(component, rf"lib{name}\.so\.{cuda_major()}")
    if not paths:
        return pathfinder.load_nvidia_dynamic_lib(name)
    # NVRTC 13.0 does not find its own builtins unless they are loaded.
    for builtins in _wheel_files(component, rf"lib{name}-builtins\.so\.[\d.]+"):
        ctypes.CDLL(str(builtins))
    return pathfinder.LoadedDL(str(paths[0]), False, ctypes.CDLL(str(paths[0]))._handle, "site-packages")


def check_major(name: str, major: int) -> None:
    if major != cuda_major():
        raise DeviceError(f"{name} {major} was loaded, and CuPy needs version {cuda_major()}")


def load_cublas() -> ctypes.CDLL:
    return ctypes.CDLL(_load("cublas", "cublas").abs_path)


def load_cudnn() -> ctypes.CDLL | None:
    """Returns cuDNN, or None if it is not installed."""
    paths = _wheel_files("cudnn", rf"libcudnn\.so\.{MAJOR_VERSION}")
    try:
        path = paths[0] if paths else Path(pathfinder.load_nvidia_dynamic_lib("cudnn").abs_path)
        # The library only forwards to this part, and aborts the process if it cannot load it.
        ctypes.CDLL(str(path.with_name(path.name.replace("cudnn", "cudnn_graph"))))
        return ctypes.CDLL(str(path))
    except pathfinder.DynamicLibNotFoundError:
        return None
    except (OSError, RuntimeError) as error:
        raise CudnnError(f"cuDNN cannot be loaded ({error})") from error


def open_cudnn() -> Cudnn | None:
    """Returns None if cuDNN is missing or switched off, and raises `CudnnError` if it cannot be used."""
    if os.environ.get("DLCORE_CUDNN") in ("off", "0") or (library := load_cudnn()) is None:
        return None
    cudnn = Cudnn(library)
    if cudnn.cuda_major != cuda_major():
        raise CudnnError(f"the installed cuDNN is for CUDA {cudnn.cuda_major}, and CuPy for {cuda_major()}")
    return cudnn


def describe_cudnn() -> str:
    try:
        cudnn = open_cudnn()
    except CudnnError as error:
        return f"none, because {error}"
    return dotted(cudnn.version) if cudnn else "none"


def load_nvrtc() -> None:
    """Makes CuPy link to the right NVRTC, which it does once, at its first use.

    Loading it is enough for the newest version. CuPy has no setting for an older one, so its lookup is
    answered here, for the length of one call.
    """
    nvrtc, usual = _load("cuda-nvrtc", "nvrtc"), pathfinder.load_nvidia_dynamic_lib
    pathfinder.load_nvidia_dynamic_lib = lambda name: nvrtc if name == "nvrtc" else usual(name)
    try:
        check_major("NVRTC", cupy.cuda.nvrtc.getVersion()[0])
    finally:
        pathfinder.load_nvidia_dynamic_lib = usual


@cache
def include_options() -> tuple[str, ...]:
    """Returns the NVRTC options that put the right CUDA headers before any that CuPy finds."""
    return tuple(f"-I{path.parent}" for path in _wheel_files("cuda-runtime", r"cuda_runtime\.h")[:1])
