"""A test without the `network` marker cannot reach the hub or the user's cache, so a slip fails at once."""

import subprocess
import sys

import pytest

import dlcore as dl
from dlcore.errors import FileError
from tests.tools import require_module

hub = require_module("huggingface_hub")


def test_in_this_process(monkeypatch, tmp_path_factory):
    assert hub.constants.HF_HUB_OFFLINE
    assert hub.constants.HF_HUB_CACHE.startswith(str(tmp_path_factory.getbasetemp()))
    monkeypatch.delenv("DLCORE_OFFLINE")
    with pytest.raises(FileError, match=r"not in the cache.*HF_HUB_OFFLINE"):
        dl.models.resnet18(pretrained=True)


def test_in_a_child_process():
    program = "from huggingface_hub import constants as c; print(c.HF_HUB_OFFLINE, c.HF_HUB_CACHE)"
    found = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert found.strip() == f"True {hub.constants.HF_HUB_CACHE}"
