import pytest

import dlcore as dl


@pytest.fixture(autouse=True)
def _fresh_start(monkeypatch):
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")
    dl.manual_seed(0)
    yield
    dl.manual_seed(0)
