import signal

import pytest

import dlcore as dl


@pytest.fixture
def reference_device(monkeypatch):
    """For behaviour that no backend has a part in."""
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")
    yield
    dl.manual_seed(0)


@pytest.fixture
def ctrl_c():
    """A process that was started in the background ignores SIGINT, and so would its children."""
    outer = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, outer)
