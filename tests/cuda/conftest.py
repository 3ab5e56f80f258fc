"""A CUDA backend that notes everything it asks of its device."""

from typing import NamedTuple

import pytest

from dlcore import backends
from dlcore.backends.cuda.backend import CudaBackend


class Request(NamedTuple):
    method: str
    arguments: tuple


class Recorder:
    def __init__(self, device) -> None:
        self._device, self.index, self.capability = device, device.index, device.capability
        self.requests: list[Request] = []

    def __getattr__(self, method: str):
        def record(*arguments):
            # Holding an output would keep its memory from being used again.
            self.requests.append(Request(method, () if method in ("copy", "read") else arguments))
            return getattr(self._device, method)(*arguments)

        return record

    def count(self, method: str) -> int:
        return sum(request.method == method for request in self.requests)

    @property
    def kernels(self) -> list:
        return [request.arguments[0] for request in self.requests if request.method == "launch"]


@pytest.fixture
def recorder(_cuda_for_marked_tests, monkeypatch: pytest.MonkeyPatch):
    """Stands between the default device and the GPU or harness. The backend is new, so nothing is cached."""
    recorder = Recorder(backends.get_backend("cuda").device)
    monkeypatch.setenv("DLCORE_DEVICE", "cuda")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(backends._opened, "cuda", CudaBackend(recorder))
        yield recorder
