"""What all tests share: the `device` fixture, the markers, and how missing tools are reported."""

import os
from collections.abc import Iterator

import pytest
from hypothesis import HealthCheck, settings

from tests.cuda.opening import cuda_device

os.environ["DLCORE_OFFLINE"] = "1"  # No test, example or child process downloads a dataset.

# Examples are seeded, so a run repeats. `device` holds no state, so examples may share it.
settings.register_profile(
    "dlcore",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("dlcore")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "cuda: runs CUDA kernels, on the GPU or else on the host harness")
    config.addinivalue_line("markers", "slow: runs only in `make test-full`")


@pytest.fixture(params=["numpy", "cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> str:
    """Runs a test once on each device, which is also the default device meanwhile."""
    monkeypatch.setenv("DLCORE_DEVICE", request.param)
    return request.param


@pytest.fixture(autouse=True)
def _cuda_for_marked_tests(request: pytest.FixtureRequest) -> Iterator[None]:
    """Makes "cuda" a working device in the tests that carry its marker, and only in those."""
    if request.node.get_closest_marker("cuda") is None:
        yield
    else:
        with cuda_device():
            yield
