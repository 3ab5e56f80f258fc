"""What all tests share: the `device` fixture, the markers, and isolation from the network."""

import os
from collections.abc import Iterator
from importlib.util import find_spec
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

from dlcore.backends.cuda.runtime.first_use import Verdicts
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
    config.addinivalue_line("markers", "network: downloads from the model hub; only in `make test-full`")


def _configure_hub(monkeypatch: pytest.MonkeyPatch, settings: dict[str, object]) -> None:
    """The client reads its environment only once, and child processes read it anew."""
    for name, value in settings.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setenv(name, str(value))


@pytest.fixture(scope="session", autouse=True)
def _without_the_hub(tmp_path_factory: pytest.TempPathFactory) -> Iterator[dict[str, object]]:
    """Cuts off the Hugging Face hub and the user's cache of it. Gives the user's own settings."""
    if find_spec("huggingface_hub") is None:
        yield {}
        return
    from huggingface_hub import constants

    isolated = {"HF_HUB_OFFLINE": True, "HF_HUB_CACHE": str(tmp_path_factory.mktemp("empty-hub-cache"))}
    own = {name: getattr(constants, name) for name in isolated}
    with pytest.MonkeyPatch.context() as monkeypatch:
        _configure_hub(monkeypatch, isolated)
        yield own


@pytest.fixture(autouse=True)
def _hub_for_marked_tests(
    request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch, _without_the_hub: dict[str, object]
) -> None:
    if request.node.get_closest_marker("network"):
        _configure_hub(monkeypatch, _without_the_hub)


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
        # A wrong kernel must fail its tests, and not be replaced by the general path.
        with cuda_device(), mock.patch.object(Verdicts, "vetted", lambda self, how: how):
            yield
