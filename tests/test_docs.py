"""The documentation's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

import dlcore as dl

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/devices-and-parity.md",
        "docs/checkpoints.md",
        "docs/data.md",
        "docs/saving.md",
        "docs/command-line.md",
        "docs/from-pytorch.md",
        "docs/training.md",
    ],
)
def test_python_examples_run(page, tmp_path, monkeypatch):
    small = tuple(part.split(0.02)[1] for part in dl.data.load("fashion-mini"))
    monkeypatch.setattr(dl.data, "load", {"fashion-mini": small}.__getitem__)
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    exec(compile("\n".join(examples), page, "exec"), {"__name__": "example"})


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
