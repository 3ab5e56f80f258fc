import pytest

import dlcore as dl
from dlcore.cli import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `dlcore` in an empty folder. Returns the exit status, standard output and standard error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # Restores what loading a model's file adds.
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")

    def run(*arguments: str) -> tuple[int, str, str]:
        try:
            status = main(arguments)
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    yield run
    dl.manual_seed(0)
