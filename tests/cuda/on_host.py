"""`python -m tests.cuda.on_host MODULE ARGUMENTS` runs a module with the harness as the device "cuda"."""

import runpy
import sys

from tests.cuda.opening import cuda_device

if __name__ == "__main__":
    del sys.argv[0]
    with cuda_device():
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
