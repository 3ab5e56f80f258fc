"""Tests of the CUDA backend, and the harness that runs it on a machine with no GPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import pytest


@contextmanager
def cuda_device() -> Iterator[None]:
    pytest.skip("the CUDA backend is not written yet")
    yield
