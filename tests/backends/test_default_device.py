"""The default device is set for a block, and not through the environment."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from dlcore.backends import default_device, get_backend
from dlcore.errors import DeviceError


@pytest.fixture(autouse=True)
def no_usable_default(monkeypatch):
    monkeypatch.setenv("DLCORE_DEVICE", "nowhere")


def test_the_main_threads_default_reaches_workers_and_ends_with_its_block():
    with ThreadPoolExecutor(1) as pool:
        with default_device("numpy"):
            assert get_backend().name == pool.submit(get_backend).result().name == "numpy"
            assert os.environ["DLCORE_DEVICE"] == "nowhere"
        for find in (get_backend, pool.submit(get_backend).result):
            with pytest.raises(DeviceError, match="nowhere"):
                find()


def test_a_workers_default_is_its_own():
    block = default_device("numpy")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(block.__enter__).result()
        assert pool.submit(get_backend).result().name == "numpy"
        with pytest.raises(DeviceError, match="nowhere"):
            get_backend()
        pool.submit(block.__exit__, None, None, None).result()
