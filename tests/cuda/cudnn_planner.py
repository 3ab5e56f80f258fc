"""Builds plans in the real cuDNN for GPUs that are not there. It runs in a process of its own."""

import ctypes
import json
import pickle
import subprocess
import sys
from pathlib import Path

from dlcore.backends.cuda import has_nvidia_driver
from dlcore.backends.cuda.runtime.cudnn import Cudnn
from dlcore.backends.cuda.runtime.cudnn_api import CudnnError, DescriptorType

_COMMON = {
    "warpSize": 32, "regsPerBlock": 65536, "maxRegistersPerSM": 65536, "maxThreadsPerBlock": 1024,
    "maxGridSize": [2**31 - 1, 65535, 65535], "maxBlockSize": [1024, 1024, 64],
    "maxSharedMemoryPerBlock": 48 << 10, "reservedSharedMemoryPerBlock": 1024,
    "oversizedSharedMemoryPerBlock": 0, "smCountOrigin": 0, "supportCoopLaunch": 1,
    "cudaDeviceId": 0, "pciDeviceId": 0, "isTccDriver": 0, "driverVer": 13020,
}  # fmt: skip
GPUS = {
    "H100": _COMMON | {
        "deviceName": "NVIDIA H100 80GB HBM3", "deviceVer": 900, "multiProcessorCount": 132,
        "maxSharedMemoryPerBlockOptin": 227 << 10, "maxCtasPerSM": 32, "maxThreadsPerSM": 2048,
        "smClockRateKHz": 1980000, "memClockRateKHz": 2619000, "memoryBusWidth": 5120,
        "l2CacheSize": 50 << 20, "totalGlobalMem": 80 << 30,
    },
    "RTX 4090": _COMMON | {
        "deviceName": "NVIDIA GeForce RTX 4090", "deviceVer": 890, "multiProcessorCount": 128,
        "maxSharedMemoryPerBlockOptin": 99 << 10, "maxCtasPerSM": 24, "maxThreadsPerSM": 1536,
        "smClockRateKHz": 2520000, "memClockRateKHz": 10501000, "memoryBusWidth": 384,
        "l2CacheSize": 72 << 20, "totalGlobalMem": 24 << 30,
    },
}  # fmt: skip
# One of cuDNN's parts links to these functions of the driver, and without that part nothing is planned.
_DRIVER_FUNCTIONS = (
    "cuGetErrorString", "cuModuleGetFunction", "cuModuleLoadData", "cuModuleUnload",
    "cuTensorMapEncodeIm2col", "cuTensorMapEncodeTiled",
)  # fmt: skip
_NO_DEVICE = 100


def planned(passes, scratch: Path) -> dict:
    """Returns, by GPU and pass, the engine and its plan's numerical notes. With no engine, both are None."""
    from tests.cuda.harness.build import run_compiler
    from tests.cuda.harness.cudnn_header import cudnn_file

    libraries = [cudnn_file("libcudnn.so.9")]
    if not has_nvidia_driver():
        libraries.insert(0, scratch / "libcuda.so.1")
        source = "".join(f'extern "C" int {name}() {{ return {_NO_DEVICE}; }}' for name in _DRIVER_FUNCTIONS)
        options = "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc++", "-", "-o", libraries[0]
        run_compiler(*options, source=source)
    done = subprocess.run(
        [sys.executable, "-m", __name__, *libraries],
        input=pickle.dumps(list(passes)),
        cwd=Path(__file__).parents[2],
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)


def _plan(cudnn: Cudnn, conv_pass):
    engine = cudnn.engine_for(conv_pass)
    if engine is None:
        return None, None
    try:
        cudnn.convolve(engine, 256, 512, 768, 1024)
    except CudnnError as error:  # The addresses are packed, and only the want of a handle stops the call.
        assert "cudnnBackendExecute" in str(error), error
    (config,) = cudnn._plans[engine].children("EXECUTION_PLAN_ENGINE_CONFIG", DescriptorType.ENGINECFG, 1)
    (chosen,) = config.children("ENGINECFG_ENGINE", DescriptorType.ENGINE, 1)
    return engine, chosen.numbers("ENGINE_NUMERICAL_NOTE")


def _main() -> None:
    *_, library = map(ctypes.CDLL, sys.argv[1:])
    passes, results = pickle.load(sys.stdin.buffer), {}
    for gpu, properties in GPUS.items():
        cudnn = Cudnn(library)
        cudnn.assume_device(json.dumps(properties))
        results |= {(gpu, conv_pass): _plan(cudnn, conv_pass) for conv_pass in passes}
    pickle.dump(results, sys.stdout.buffer)


if __name__ == "__main__":
    _main()
