"""Weights that are missing or wrong. The hub here is a server of the test's own, on loopback."""

import hashlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save

import dlcore as dl
from dlcore.errors import FileError, MissingExtraError, UsageError
from dlcore.models.pretrained import find_weights
from tests.pytorch import cases
from tests.tools import require_module

client = require_module("huggingface_hub")
TINY = save({"layer1.0.conv1.weight": np.ones(1), "fc.weight": np.ones((2, 1))})


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, file = self.server.hub, self.path.rpartition("/")[2]
        hub.asked.append(file)
        status, code = hub.refusal or ((200, "") if file in hub.files else (404, "EntryNotFound"))
        content = hub.files[file] if status == 200 else b""
        self.send_response(status)
        headers = {"X-Error-Code": code, "X-Repo-Commit": "0" * 40, "Content-Length": len(content)}
        for name, value in (headers | {"ETag": hashlib.sha256(content).hexdigest()}).items():
            self.send_header(name, value)
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hub = SimpleNamespace(files={"model.safetensors": TINY}, refusal=None, asked=[])
        address = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": 10,
            "HF_HUB_DOWNLOAD_TIMEOUT": 10,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(client.constants, name, value)
        monkeypatch.delenv("DLCORE_OFFLINE")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        client.close_session()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.hub
        server.shutdown()
        client.close_session()


@pytest.mark.parametrize("has_config", [False, True])
def test_weights_come_once_and_then_work_offline(has_config, hub, monkeypatch):
    if has_config:
        hub.files["config.json"] = b'{"label_names": ["a", "b"]}'
    first = find_weights("resnet18", "someone/net")
    assert first.preparation.classes == (("a", "b") if has_config else ())
    hub.asked.clear()
    monkeypatch.setenv("DLCORE_OFFLINE", "1")
    assert find_weights("resnet18", "someone/net").preparation == first.preparation and not hub.asked


@pytest.mark.parametrize("switch", ["DLCORE_OFFLINE", "HF_HUB_OFFLINE"])
def test_offline_the_message_says_what_to_fetch(switch, hub, monkeypatch):
    monkeypatch.setenv(switch, "1")
    monkeypatch.setattr(client.constants, "HF_HUB_OFFLINE", switch == "HF_HUB_OFFLINE")
    with pytest.raises(FileError, match=rf"{switch}.* fetch model.safetensors .*/timm/resnet50.a1_in1k, and"):
        dl.models.resnet50(pretrained=True)
    assert not hub.asked


@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        ((404, "RepoNotFound"), "the hub has no such model"),
        ((404, "RevisionNotFound"), "the hub has no such model"),
        ((403, "GatedRepo"), "grant access"),
        ((403, ""), "the download failed .*403"),
        ((404, "EntryNotFound"), "it has no model.safetensors"),
    ],
)
def test_the_hubs_refusals(refusal, message, hub):
    hub.refusal = refusal
    with pytest.raises(FileError, match=message):
        dl.models.resnet18(pretrained="someone/net")


CONFIGS = {
    "a relative": ({"architecture": "resnetblur18"}, "'resnet18' as its architecture"),
    "other layers": ({"model_args": {"act_layer": "silu"}}, "as its model_args"),
    "another crop": ({"pretrained_cfg": {"crop_mode": "squash"}}, "'center' as its crop_mode"),
    "a list": ([], "config.json is malformed"),
    "too many names": ({"label_names": list("abc")}, "2 label_names"),
    "text for a mean": ({"pretrained_cfg": {"mean": "grey"}}, "malformed"),
    "huge images": ({"pretrained_cfg": {"input_size": [3, 10**6, 10**6]}}, "sides up to"),
}


@pytest.mark.parametrize(**cases(CONFIGS))
def test_a_config_that_cannot_be_followed(case, hub):
    hub.files["config.json"] = json.dumps(case[0]).encode()
    with pytest.raises(FileError, match=f"cannot use someone/net for resnet18: .*{case[1]}"):
        dl.models.resnet18(pretrained="someone/net")
    assert "architecture" not in case[0] or "model.safetensors" not in hub.asked


FILES = {
    "a typo": ("weights/net.safetensors", None, "there is no file"),
    "a path": (Path("weights/net"), None, "there is no file"),
    "no owner": ("resnet18.a1_in1k", None, "the form owner/name"),
    "an empty folder": (".", None, "there is no file model.safetensors"),
    "a pickle": ("net.pth", b"PK", "it is a pickle"),
    "cut short": ("net.safetensors", TINY[:-3], "damaged"),
    "other keys": ("net.safetensors", save({"resnet.embedder": np.ones(1)}), "torchvision's keys.*embedder"),
    "no keys": ("net.safetensors", save({}), "torchvision's keys"),
    "a part": ("net.safetensors", TINY, "lack 'conv1.weight'"),
}


@pytest.mark.parametrize(**cases(FILES))
def test_wrong_files_are_named_and_the_hub_is_not_asked(case, hub):
    path, content, message = case
    if content is not None:
        Path(path).write_bytes(content)
    with pytest.raises(FileError, match=message):
        dl.models.resnet18(pretrained=path)
    assert not hub.asked


@pytest.mark.parametrize("value", ["", 1, ["a/b"]])
def test_other_values_are_refused(value):
    with pytest.raises(UsageError, match="expected pretrained to be True, a name"):
        dl.models.resnet18(pretrained=value)


def test_only_the_hub_needs_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    Path("net.safetensors").write_bytes(TINY)
    assert find_weights("resnet18", "net.safetensors").num_classes == 2
    with pytest.raises(MissingExtraError, match=r"\.\[hub\]"):
        dl.models.resnet18(pretrained=True)
