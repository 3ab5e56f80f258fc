import pytest

import dlcore as dl


@pytest.fixture(autouse=True)
def _reference_device(request, monkeypatch):
    """Recording is the same on every device, so most tests need only one."""
    if "device" not in request.fixturenames:
        monkeypatch.setenv("DLCORE_DEVICE", "numpy")
    dl.manual_seed(0)
