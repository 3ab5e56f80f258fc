"""Every script in examples/ runs with `--quick`, and shows what it says."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dlcore as dl
from tests.tools import require_module

EXAMPLES = sorted(Path(__file__).parent.parent.glob("examples/*.py"))
PRINTED = {
    "xor": r"AND: 4 of 4.*\nPerceptron, XOR: [0-3] of 4.*\nOne hidden layer, XOR: 4 of 4",
    "deep_sigmoid": r"Sigmoid: [4-8] layers vanish.*\n.*batch norm: 0 layers.*\n.*\nReLU.*: 0 layers",
    "own_loop": r"test accuracy 0\.[89]",
}


@pytest.mark.parametrize("script", EXAMPLES, ids=lambda path: path.stem)
def test_example(script, tmp_path, monkeypatch, capsys):
    source = script.read_text(encoding="utf-8")
    for name in re.findall(r"from (matplotlib|skimage)\b", source):
        require_module(name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DLCORE_DEVICE", "cpu")
    monkeypatch.setattr(sys, "argv", [str(script), "--quick"])
    dl.manual_seed(0)
    runpy.run_path(str(script), run_name="__main__")
    assert re.search(PRINTED.get(script.stem, r"\d"), capsys.readouterr().out)
    if '"--out"' in source:
        (picture,) = tmp_path.glob("*.png")
        with Image.open(picture) as opened:
            assert np.std(opened.convert("L")) > 10
