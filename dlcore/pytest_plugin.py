"""A pytest plugin that runs a test on every device present.

To use it, put `pytest_plugins = ["dlcore.pytest_plugin"]` in your top `conftest.py`. It is no entry point,
so that installing dlcore changes nothing for other test suites.
"""

import pytest

from dlcore.backends import available_devices, get_backend
from dlcore.errors import DeviceError


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--dlcore-require",
        action="append",
        default=[],
        metavar="DEVICE",
        help="fail if this dlcore device is missing, where its tests would otherwise be left out",
    )


def _required(config: pytest.Config) -> list[str]:
    try:
        return [get_backend(device).name for device in config.getoption("--dlcore-require")]
    except DeviceError as error:
        raise pytest.UsageError(f"--dlcore-require: {error}") from None


def pytest_sessionstart(session: pytest.Session) -> None:
    _required(session.config)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "dlcore_device" in metafunc.fixturenames:
        devices = dict.fromkeys([*available_devices(), *_required(metafunc.config)])
        metafunc.parametrize("dlcore_device", list(devices), indirect=True)


@pytest.fixture
def dlcore_device(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> str:
    """The name of each device in turn, which is also the default device meanwhile."""
    monkeypatch.setenv("DLCORE_DEVICE", request.param)
    return request.param
