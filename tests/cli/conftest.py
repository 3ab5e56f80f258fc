import json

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


@pytest.fixture
def result(command):
    """Runs a command that must succeed, and returns its JSON, which must be strict."""

    def run(*arguments: str):
        status, out, err = command(*arguments, "--json")
        assert status == 0, err
        return json.loads(out, parse_constant=pytest.fail)

    return run


@pytest.fixture
def refusal(command):
    """Runs a command that must fail, and returns its message."""

    def run(*arguments: str) -> str:
        status, out, err = command(*arguments)
        assert (status, out) == (1, "") and err.splitlines()[-1].startswith("dlcore: error: ")
        return err.splitlines()[-1]

    return run


@pytest.fixture
def interrupted(command, monkeypatch):
    """Runs `dlcore train --out run`, with a Ctrl-C after the given number of steps."""
    train = dl.Trainer._train

    def run(steps: int, *arguments: str) -> None:
        def until_ctrl_c(trainer, *batch):
            if trainer._steps.count.value == steps:
                raise KeyboardInterrupt
            return train(trainer, *batch)

        with monkeypatch.context() as patch:
            patch.setattr(dl.Trainer, "_train", until_ctrl_c)
            status, _, err = command(*arguments, "--out", "run")
        assert status == 130 and "dlcore resume run" in err

    return run
