import json

import numpy as np

from dlcore.backends import get_backend
from dlcore.backends.numpy import NumpyBackend
from dlcore.cli import doctor
from dlcore.errors import DeviceError


def only(device: str):
    """A `get_backend` for a machine that has one device."""

    def get(name: str = device):
        if name != device:
            raise DeviceError(f"install {name}")
        return get_backend(name)

    return get


def test_every_device_passes_its_self_test(command, device, monkeypatch):
    monkeypatch.setattr(doctor, "get_backend", only(device))
    status, out, _ = command("doctor", "--json")
    found = json.loads(out)["devices"][device]
    assert found["self_test"]["passed"], found
    assert found["versions"] == get_backend(device).describe()
    assert status == 0


def test_a_missing_device_is_explained_and_is_no_failure(command, monkeypatch):
    monkeypatch.setattr(doctor, "get_backend", only("numpy"))
    status, out, _ = command("doctor")
    assert status == 0
    assert "cuda: not available\n  install cuda" in out


def test_a_wrong_result_fails_the_self_test(command, monkeypatch):
    def slightly_wrong(self, buffer, spec):
        return buffer * np.float32(1.001) if buffer.dtype == np.float32 else buffer.copy()

    monkeypatch.setattr(doctor, "get_backend", only("numpy"))
    monkeypatch.setattr(NumpyBackend, "download", slightly_wrong)
    status, out, _ = command("doctor")
    assert status == 1
    assert "numpy: self-test FAILED (relative error" in out
