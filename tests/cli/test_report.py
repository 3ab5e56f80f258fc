import base64
import shutil
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.report import write_report
from tests.cli.files import write_houses, write_photos, write_rows

ODD = '<b id="x">$\\a_$ & 猫'


class Page(HTMLParser):
    """What a browser would make of a report."""

    def __init__(self, path="run/report.html"):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append((self.lasttag, text))

    def words(self, tag):
        return [text for found, text in self.texts if found == tag and text.strip()]

    def images(self, media_type):
        sources = [attributes["src"] for _, attributes in self.elements if "src" in attributes]
        assert all(source.startswith("data:image/") for source in sources)
        return [base64.b64decode(source.partition(",")[2]) for source in sources if media_type in source[:20]]

    def chart_words(self):
        return [text for svg in self.images("svg") for text in ElementTree.fromstring(svg).itertext()]


def test_a_report_on_photos_also_once_they_have_moved(command, result):
    write_photos("photos/train", each=4, colours={"red": (200, 0, 0), "<i>$x$": (0, 0, 200)})
    write_photos("photos/test", each=2, colours={"red": (200, 0, 0), "<i>$x$": (200, 0, 0)}, seed=1)
    result("train", "--data", "photos", "--size", "8", "--epochs", "30", "--out", "run")
    assert Path(result("report", "run")["report"]) == Path("run/report.html")
    page, first = Page(), Path("run/report.html").read_bytes()
    assert page.words("h2") == [
        *("Scores", "Learning curves", "Confusion matrix", "Each class"),
        *("Worst mistakes", "First-layer filters", "Gradient flow"),
    ]
    assert page.words("b") == ["<i>$x$"] * 2 and len(page.images("png")) == 2 + 32
    assert not {"i", "script", "link"} & {tag for tag, _ in page.elements}
    shutil.move("photos", "moved")
    status, _, err = command("report", "run")
    assert status == 0 and "--data" in err
    assert set(page.words("h2")) - set(Page().words("h2")) == {"Worst mistakes", "Gradient flow"}
    result("report", "run", "--data", "moved")
    assert Path("run/report.html").read_bytes() == first


def test_a_regression_report_keeps_names_as_text(result):
    rows = write_houses("houses.csv")
    write_rows("houses.csv", ["area", "town", ODD + "1", ODD], [[a, ODD + b, c, d] for a, b, c, d in rows])
    trained = result("train", "--data", "houses.csv", "--target", ODD, "--epochs", "30", "--out", "run")
    shutil.move("houses.csv", "moved.csv")
    result("report", "run", "--data", "moved.csv")
    page = Page()
    assert "Predicted and actual" in page.words("h2") and ODD + "1" in page.words("th")
    assert {ODD, f"{ODD}1", "RMSE"} <= set(page.chart_words())
    assert page.words("strong")[0] == f"{trained['rmse']:,.2f}"  # of the held-out rows alone
    assert not [attributes for _, attributes in page.elements if "id" in attributes]


@pytest.mark.parametrize("classes", [40, 300])
def test_many_classes_keep_the_page_small(result, classes):
    np.savez(
        "data.npz", x=np.random.default_rng(0).random((classes * 5, 4)), y=np.arange(classes * 5) % classes
    )
    result("train", "--data", "data.npz", "--task", "classify", "--epochs", "1", "--out", "run")
    result("report", "run")
    assert "Most often mistaken" in Page().words("th") and Path("run/report.html").stat().st_size < 300_000


def test_a_scripts_run_and_an_unfinished_one(result):
    x = np.random.default_rng(0).random((20, 4))
    model = nn.Sequential(nn.Linear(4, 2))
    trainer = dl.Trainer(model, nn.CrossEntropyLoss(), dl.optim.Adam(model.parameters()))
    trainer.fit((x, np.arange(20) % 2), epochs=2, validation=0.2, run_dir="run")
    assert write_report("run") == Path("run/report.html")
    assert {"Loss", "Accuracy", "validation"} <= set(Page().chart_words())
    Path("run/model.safetensors").unlink()
    result("report", "run")
    assert Page().words("h2") == ["Learning curves"]


def test_without_matplotlib_the_message_has_the_install_command(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert 'pip install ".[report]"' in refusal("report", ".")
