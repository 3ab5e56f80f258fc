import csv
import io
import itertools
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.context import context
from dlcore.storage.run_dir import RunDir
from dlcore.storage.spreadsheet import write_csv
from dlcore.text import number, printable
from dlcore.train import progress

DATA = np.random.default_rng(0).standard_normal((24, 3), np.float32), np.arange(24) % 2


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


def trainer():
    model = nn.Linear(3, 2, device="numpy")
    return dl.Trainer(model, nn.CrossEntropyLoss(), dl.optim.SGD(model.parameters(), lr=0.1))


def shown(monkeypatch, stream, seconds_a_look, **options):
    """What a fit writes, with a clock that moves on whenever progress looks at it."""
    clock = itertools.count(0, seconds_a_look)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    monkeypatch.setattr(sys, "stderr", stream)
    trainer().fit(DATA, batch_size=2, **options)
    return stream.getvalue()


@pytest.mark.parametrize("stream", [Terminal, Notebook])
def test_a_terminal_and_a_notebook_get_a_bar_that_leaves_one_line(monkeypatch, stream):
    text = shown(monkeypatch, stream(), 1, epochs=1)
    assert "2/12" in text and text.count("\n") == 1
    assert text.split("\r")[-1].startswith("epoch 1/1  loss")


def test_a_log_gets_a_plain_line_now_and_then_in_a_long_epoch(monkeypatch):
    text = shown(monkeypatch, io.StringIO(), 10, epochs=1)
    assert "\r" not in text and text.count("\n") == 5
    assert text.startswith("epoch 1/1  batch 3/12  loss") and text.splitlines()[0].endswith("  90 s left")


def test_many_quick_epochs_do_not_flood_the_screen(monkeypatch):
    lines = shown(monkeypatch, Terminal(), 0, epochs=45).splitlines()
    assert [line.split()[1] for line in lines] == [f"{n}/45" for n in (1, *range(4, 45, 4), 45)]


def test_quiet(monkeypatch):
    with context.using(is_quiet=True):
        assert shown(monkeypatch, Terminal(), 1, epochs=1) == ""


def test_the_history_is_a_csv_even_where_epochs_differ(tmp_path):
    subject = trainer()
    subject.fit(DATA, epochs=1)
    history = subject.fit(DATA, epochs=2, validation=0.25)
    RunDir(tmp_path).write_history(history)
    assert RunDir(tmp_path).read_history() == [{"epoch": n, **row} for n, row in enumerate(history, 1)]
    assert (tmp_path / "history.csv").read_bytes().startswith(b"epoch,loss,accuracy,")


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    cells = ["=1+1", " @SUM(A1)", "-2+3", "a;=1", "\t=1", "-1", "größe", 'a,"b"', -0.5]
    write_csv(tmp_path / "out.csv", [cells])
    text = (tmp_path / "out.csv").read_text("utf-8")
    expected = ["'=1+1", "' @SUM(A1)", "'-2+3", "a;'=1", "\\t=1", "-1", "größe", 'a,"b"', "-0.5"]
    assert text[0] == "\ufeff" and list(csv.reader([text[1:]])) == [expected]


def test_names_and_numbers_for_people():
    assert printable("é\x1b[2J\n\x9b\u202e\udcff猫") == "é\\x1b[2J\\n\\x9b\\u202e\\udcff猫"
    values = [0.0, 0.91234, -1234567.891, 3.21e-7, None]
    assert list(map(number, values)) == ["0.0000", "0.9123", "-1,234,567.89", "3.21e-07", "-"]
