"""Finds and loads pretrained weights, with the preprocessing that they were trained with."""

import json
from collections.abc import Mapping
from dataclasses import replace
from importlib import resources
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dlcore import nn
from dlcore.data.preparation import Preparation
from dlcore.errors import FileError, UsageError
from dlcore.models import hub
from dlcore.nn.arguments import check
from dlcore.ops.rules import expect
from dlcore.storage import container

type Pretrained = bool | str | PathLike[str] | None

# In the terms of timm's config.json. The default weights have these, and so has a file that does not say.
_IMAGENET = {
    "input_size": (3, 224, 224),
    "interpolation": "bicubic",
    "crop_pct": 0.95,
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
}
_IMAGENET_CLASSES = 1000
_KNOWN_KEY = "layer1.0.conv1.weight"
_PICKLES = (".pt", ".pth", ".bin", ".ckpt", ".pkl")


class Weights(NamedTuple):
    """A pretrained `state_dict`, where it came from, and its preprocessing."""

    source: str
    arrays: dict[str, np.ndarray]  # under torchvision's keys, with `standardize.mean` and `standardize.std`
    preparation: Preparation

    @property
    def num_classes(self) -> int | None:
        """The head's number of outputs, or None for a backbone that was saved without one."""
        return len(np.atleast_1d(self.arrays["fc.weight"])) if "fc.weight" in self.arrays else None


def find_weights(model: str, pretrained: Pretrained) -> Weights:
    """Reads the weights that `pretrained=` names: the default ones, a hub name, a file or a folder."""
    expected = "True, a name on the Hugging Face hub, or a safetensors file"
    is_valid = pretrained is True or (isinstance(pretrained, str | PathLike) and pretrained != "")
    check(model, "pretrained", pretrained, is_valid, expected)
    source = f"timm/{model}.a1_in1k" if pretrained is True else str(pretrained)
    try:
        if not isinstance(pretrained, PathLike) and _is_hub_name(source):
            # The small file comes first, so that weights of another network are not downloaded.
            config = _read_config(model, hub.fetch(source, hub.CONFIG))
            if (path := hub.fetch(source, hub.WEIGHTS)) is None:
                raise UsageError(f"it has no {hub.WEIGHTS}")
        else:
            path = Path(source).expanduser()
            path = path / hub.WEIGHTS if path.is_dir() else path
            config = _read_config(model, path.with_name(hub.CONFIG)) if path.name == hub.WEIGHTS else {}
        return _read_weights(source, path, config)
    except UsageError as error:
        raise FileError(f"cannot use {source} for {model}: {error}") from None


def _is_hub_name(source: str) -> bool:
    """Returns whether `source` names a model on the hub. A mistyped path must not be sent there."""
    path = Path(source)
    is_shaped = source.count("/") == 1 and source[0].isalnum() and source[-1] != "/"
    return is_shaped and path.suffix not in (".safetensors", *_PICKLES) and not path.exists()


def _read_config(model: str, path: Path | None) -> dict[str, Any]:
    if path is None or not path.is_file():
        return {}
    try:
        whole = json.loads(path.read_bytes())
        config = {**whole.get("pretrained_cfg", {}), **whole}
    except (ValueError, RecursionError, AttributeError, TypeError):
        raise UsageError(f"its {path.name} is malformed") from None
    # Some relatives have the same keys and compute something else.
    usual = {"architecture": model, "model_args": {}, "global_pool": "avg", "crop_mode": "center"}
    for name, value in usual.items():
        expect(config.get(name, value) == value, f"{value!r} as its {name}", f"{config.get(name)!r:.80}")
    return config


def _read_weights(source: str, path: Path, config: Mapping[str, Any]) -> Weights:

    if path.suffix in _PICKLES:
        raise UsageError(
            "it is a pickle, which can run code. Save it with safetensors.torch.save_file(state_dict, path)"
        )
    if not path.exists():
        raise UsageError(f"there is no file {path}, and a name on the hub has the form owner/name")
    found, description = container.read(path)
    arrays = _unwrapped(found)
    config = {**_IMAGENET, **config}
    try:
        if description is None:
            statistics = [255 * np.array(config[name], np.float64) for name in ("mean", "std")]
        else:  # dlcore saved it: without a `Standardize`, it took its input as it came.
            statistics = [np.zeros(1), np.ones(1)]
        arrays = dict(zip(("standardize.mean", "standardize.std"), statistics, strict=True)) | arrays
        weights = Weights(source, arrays, _preparation(config, len(arrays.get("fc.weight", ()))))
        if description is not None and description.get("preparation"):
            saved = Preparation.from_json(description["preparation"])
            weights = weights._replace(preparation=replace(saved, origin=None))
    except (TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"its description of the input or the classes is malformed ({error})") from None
    return weights


def _unwrapped(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Strips the prefix that `DataParallel`, or `Sequential(Standardize(), network)`, gives the keys."""
    prefixes = [key.removesuffix(_KNOWN_KEY) for key in arrays if key.endswith(_KNOWN_KEY)]
    found = f"{len(prefixes)} networks" if prefixes else f"keys such as {min(arrays, default='')!r:.80}"
    expect(len(prefixes) == 1, f"one network with torchvision's keys, such as {_KNOWN_KEY!r}", found)
    renamed = {"0.mean": "standardize.mean", "0.std": "standardize.std"} if prefixes == ["1."] else {}
    return {renamed.get(key, key.removeprefix(prefixes[0])): array for key, array in arrays.items()}


def _preparation(config: Mapping[str, Any], outputs: int) -> Preparation:
    classes = config.get("label_names") or (_imagenet_classes() if outputs == _IMAGENET_CLASSES else ())
    expect(len(classes) in (0, outputs) or not outputs, f"{outputs} label_names", len(classes))
    inputs = Preparation(
        "image", config["input_size"], interpolation=config["interpolation"], crop=config["crop_pct"]
    )
    return replace(inputs, task="classify", classes=tuple(classes)) if classes and outputs else inputs


def _imagenet_classes() -> list[str]:
    text = resources.files(__package__).joinpath("imagenet_classes.txt").read_text("utf-8")
    return [line for line in text.splitlines() if not line.startswith("#")]


def with_weights(name: str, network: nn.Sequential, weights: Weights, shape: list[int]) -> nn.Sequential:
    """Loads `weights`, and puts their `Standardize` first. A head of another size stays random."""
    model = type(network)({"standardize": nn.Standardize(), **dict(network.named_children())})
    arrays, preparation, head = dict(weights.arrays), weights.preparation, network[-1]
    if weights.num_classes != head.out_features:
        arrays |= {f"fc.{key}": array for key, array in head.state_dict().items()}
        preparation = preparation.inputs_only()
    try:
        statistics = nn.Standardize(arrays["standardize.mean"], arrays["standardize.std"]).state_dict()
        arrays |= {f"standardize.{key}": array for key, array in statistics.items()}
        if shape[0] == 1 and np.shape(arrays.get("conv1.weight", ()))[1:] == (3, 7, 7):
            arrays |= _for_grey(arrays["conv1.weight"], **statistics)
        model.load_state_dict(arrays)
        model.preparation = replace(preparation, input_shape=tuple(shape))
    except UsageError as error:
        raise FileError(f"cannot use {weights.source} for {name}: {error}") from None
    return model


def _for_grey(filters: np.ndarray, mean: np.ndarray, std: np.ndarray) -> dict[str, np.ndarray]:
    """Folds an RGB first layer into one channel. It is exact but for the gaps between the three means."""
    return {
        "conv1.weight": (filters * (std.mean() / std)[:, None, None]).sum(1, keepdims=True),
        "standardize.mean": mean.mean(keepdims=True),
        "standardize.std": std.mean(keepdims=True),
    }
