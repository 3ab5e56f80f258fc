"""The documentation's examples run, and its links lead somewhere."""

import re
import textwrap
from pathlib import Path

import pytest

import dlcore as dl

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples_in(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if examples_in(page)], ids=lambda p: p.name)
def test_python_examples_run(page, tmp_path, monkeypatch):
    small = tuple(part.split(0.02)[1] for part in dl.data.load("fashion-mini"))
    load = dl.data.load
    monkeypatch.setattr(
        dl.data, "load", lambda name, **k: small if name == "fashion-mini" else load(name, **k)
    )
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(examples_in(page)), page, "exec"), {"__name__": "example"})


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_to_sections_find_them(page):
    for file, section in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text(encoding="utf-8")):
        titles = re.findall(r"^#+ (.*)", (page.parent / (file or page.name)).read_text("utf-8"), re.MULTILINE)
        assert section in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_reference_has_every_public_name():
    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs/reference.md").read_text(encoding="utf-8")))
    layers = [name for name in dl.nn.__all__ if name[0].isupper()]
    names = {*dl.__all__, *layers, *dl.optim.__all__, *dl.data.__all__, *dl.models.__all__, *dl.ranks.__all__}
    assert names - listed == {"nn"}


def test_the_architecture_page_prints_what_it_shows(capsys, monkeypatch):
    page = ROOT / "docs/architecture.md"
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")
    exec(examples_in(page)[0], {})
    assert textwrap.indent(capsys.readouterr().out, "   ") in page.read_text(encoding="utf-8")
