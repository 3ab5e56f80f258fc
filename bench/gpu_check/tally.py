"""A pytest plugin for a machine that nobody has prepared, and for a run that may be cut short.

It notes each result at once in the file `--tally`, skips what needs a package that is not there, and keeps
one kernel's fault from failing all later tests.
"""

import json
import os
import re
import sys
from collections.abc import Generator
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import pytest

from dlcore.backends import get_backend
from dlcore.errors import DeviceError

_ESSENTIAL = ("bench", "cuda", "cupy", "dlcore", "numpy", "tests", "torch")
_NO_MODULE = re.compile(r"No module named '(\w+)'")


def _stand_in_for_hypothesis() -> None:
    """Files mix its tests with plain ones, which can still run."""
    stand_in = MagicMock(given=lambda *_, **__: pytest.mark.skip("it needs hypothesis"))
    stand_in.settings.return_value = stand_in.example.return_value = lambda test: test
    for name in ("hypothesis", "hypothesis.extra", "hypothesis.extra.numpy", "hypothesis.strategies"):
        sys.modules[name] = stand_in


if find_spec("hypothesis") is None:
    _stand_in_for_hypothesis()


def _skipping_the_absent(report: Any) -> Any:
    if report.failed:
        named = _NO_MODULE.findall(report.longreprtext + report.capstderr)
        if absent := [name for name in named if name not in _ESSENTIAL and find_spec(name) is None]:
            report.outcome, report.longrepr = "skipped", (report.nodeid, 0, f"Skipped: it needs {absent[0]}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, Any, Any]:
    return _skipping_the_absent((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, Any, Any]:
    return _skipping_the_absent((yield))


class _Tally:
    def __init__(self, path: Path) -> None:
        self._path = path

    def _note(self, **line: Any) -> None:
        with open(self._path, "a", encoding="utf-8") as file:
            print(json.dumps(line), file=file)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._note(collected=[item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._note(collected=ids)

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self.pytest_runtest_logreport(report)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.skipped and isinstance(report.longrepr, tuple):
            self._note(
                test=report.nodeid, outcome="skipped", why=report.longrepr[2].removeprefix("Skipped: ")
            )
        elif report.failed:
            self._note(test=report.nodeid, outcome="failed")
            print(f"---- {report.nodeid}\n{report.longreprtext}", file=sys.__stderr__, flush=True)
        elif report.when == "call":
            self._note(test=report.nodeid, outcome="passed")


class _Lifeguard:
    """After a bad access, every call to the GPU fails. xdist replaces a worker that has gone."""

    def __init__(self) -> None:
        self._has_failed = False

    def pytest_runtest_logreport(self, report: Any) -> None:
        self._has_failed |= report.failed

    def pytest_runtest_logfinish(self) -> None:
        has_failed, self._has_failed = self._has_failed, False
        if has_failed:
            try:
                get_backend("cuda").synchronize()
            except DeviceError:
                os._exit(1)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--tally", type=Path, help="a file for a line of JSON on each result")


def pytest_configure(config: pytest.Config) -> None:
    is_worker = hasattr(config, "workerinput")
    config.pluginmanager.register(_Lifeguard() if is_worker else _Tally(config.getoption("--tally")))
