"""Greedy layer-wise pre-training: from the first to the last, each hidden layer learns as an autoencoder."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from math import prod
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from dlcore import nn
from dlcore.data.batches import Arrays, Indices, Source, open_source
from dlcore.data.matching import for_model
from dlcore.data.preparation import attach, preparation_of
from dlcore.data.streams import fits_in_memory
from dlcore.nn import functional as F
from dlcore.nn.arguments import check, fraction, positive, whole
from dlcore.nn.blocks import ResNet
from dlcore.nn.inspecting import leaving_unchanged
from dlcore.nn.runner import check_batch_size, evaluating
from dlcore.nn.tree import placement_of
from dlcore.ops.functions import tensor, zeros
from dlcore.ops.rules import expect
from dlcore.ops.tensor import Tensor
from dlcore.optim import Adam, Cosine
from dlcore.train.progress import announce
from dlcore.train.standardizing import fit_statistics
from dlcore.train.trainer import Trainer

Weighted = nn.Linear | nn.Conv1d | nn.Conv2d
type History = list[dict[str, float]]


class _Inputs(Source):
    """The first array of each sample, with a target that nothing reads."""

    input_count, target_is_tuple = 1, False

    def __init__(self, source: Source) -> None:
        self.source = source

    def __len__(self) -> int:
        return len(self.source)

    def as_source(self) -> Source:
        return self

    @property
    def targets(self) -> np.ndarray:
        return np.zeros(len(self), np.float32)

    def batch(self, indices: Indices) -> list[np.ndarray]:
        return _padded(self.source.batch(indices))

    def batches(self, indices: Iterable[Indices]) -> Generator[list[np.ndarray], None, None]:
        with closing(self.source.batches(indices)) as batches:
            yield from map(_padded, batches)

    def seeded(self, seed: int, epoch: int) -> Source:
        return _Inputs(self.source.seeded(seed, epoch))


def _padded(batch: list[np.ndarray]) -> list[np.ndarray]:
    return [batch[0], np.zeros(len(batch[0]), np.float32)]


class _Autoencoder(nn.Module):
    """Rebuilds what `encoder` saw, through the transpose of its first layer's weight.

    With a decoder of its own, the encoder could pass on a faint signal and leave it to be amplified there.
    What a sigmoid made is rebuilt as probabilities, or the signal would halve in every layer.
    A convolution is a dense layer on each patch, and so it is the patch that each position rebuilds.
    """

    pickers: Tensor  # filters that each pick one cell of a patch

    def __init__(self, before: nn.Module, encoder: Sequence[Any], noise: float, after_sigmoid: bool) -> None:
        self.loss = nn.BCEWithLogitsLoss() if after_sigmoid else nn.MSELoss()
        self.before, self.noise, self.encoder = before, nn.Dropout(noise), nn.Sequential(*encoder)
        layer = encoder[0]
        backend, floats = placement_of(layer)
        _, inputs, *kernel = layer.weight.shape
        channels = inputs * getattr(layer, "groups", 1)
        self.bias = nn.Parameter(zeros(channels * prod(kernel), dtype=floats, device=backend))
        if kernel:
            pickers = np.tile(np.eye(prod(kernel)), (channels, 1)).reshape(-1, 1, *kernel)
            self.register_buffer("pickers", tensor(pickers, floats, backend))

    def forward(self, input: Tensor) -> Tensor:
        with evaluating():
            input = self.before(input)
        layer, code = self.encoder[0], self.encoder(self.noise(input))
        if isinstance(layer, nn.Linear):
            return self.loss(code @ layer.weight + self.bias, input)
        convolve: Any = F.conv1d if isinstance(layer, nn.Conv1d) else F.conv2d
        patches = convolve(
            input, self.pickers, None, layer.stride, layer.padding, layer.dilation, input.size(1)
        )
        by_group = layer.weight.reshape(layer.groups, -1, layer.weight[0].numel()).transpose(1, 2)
        decoder = by_group.reshape(len(self.bias), -1, *(1 for _ in layer.kernel_size))
        return self.loss(convolve(code, decoder, self.bias, groups=layer.groups), patches)


class _OwnLoss(nn.Module):
    def forward(self, loss: Tensor, unused: Tensor) -> Tensor:
        return loss


def _in_order(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    has_own_forward = type(module).forward not in (nn.Sequential.forward, ResNet.forward)
    if not isinstance(module, nn.Sequential) or has_own_forward or "forward" in vars(module):
        yield path, module
        return
    for name, child in module._dlcore_named_members():
        yield from _in_order(child, f"{path}.{name}" if path else name)


def _ends_in_sigmoid(modules: Sequence[nn.Module]) -> bool:
    """In evaluation mode, and but for layers that only pick or move values."""
    moving = nn.Dropout | nn.Dropout1d | nn.Dropout2d | nn.Flatten | nn.MaxPool1d | nn.MaxPool2d
    return isinstance(next((m for m in reversed(modules) if not isinstance(m, moving)), None), nn.Sigmoid)


def _is_trainable(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _stages(layers: list[tuple[str, nn.Module]], sample: np.ndarray) -> list[slice]:
    """Each trainable hidden layer, with the norms and activations that follow it and keep its shape."""
    weighted = [place for place, (_, layer) in enumerate(layers) if isinstance(layer, Weighted)]
    stages: list[slice] = []
    with evaluating():
        x = nn.Sequential(*(layer for _, layer in layers))._dlcore_from_array(sample)
        for place, (name, layer) in enumerate(layers[: max(weighted, default=0)]):
            shape, x = x.shape, layer(x)
            follows = stages and stages[-1].stop == place and x.shape == shape
            if isinstance(layer, Weighted):
                stages += [slice(place, place + 1)] * _is_trainable(layer)
            elif follows and all(parameter.ndim <= 1 for parameter in layer.parameters()):
                stages[-1] = slice(stages[-1].start, place + 1)
            else:
                expected = "Linear and convolution layers, each with its norm and activation, or frozen ones"
                expect(not _is_trainable(layer), expected, f"the trainable {type(layer).__name__} '{name}'")
    expect(stages, "a Sequential with a trainable Linear or convolution before its last one", "none")
    return stages


def pretrain(
    model: nn.Module,
    data: Any,
    *,
    epochs: int,
    batch_size: int = 128,
    lr: float = 0.01,
    noise: float = 0.0,
    run_dir: str | PathLike[str] | None = None,
    resume: bool = False,
) -> dict[str, History]:
    """Trains each hidden layer of a `Sequential` in turn to rebuild its own input. Returns their histories.

    The last layer is left to fine-tuning, which is an ordinary `Trainer.fit`. `data` is an array, or what
    `fit` takes; its targets are not used. Each layer gets `epochs` of Adam, at a rate that falls from `lr`.
    `noise` is the share of a layer's inputs that are dropped, for a denoising autoencoder.
    """
    check("pretrain", "model", type(model), isinstance(model, nn.Sequential), "a dlcore.nn.Sequential")
    check("pretrain", "noise", noise, fraction("pretrain", "noise", noise) < 1, "below 1")
    check("pretrain", "run_dir", run_dir, isinstance(run_dir, str | PathLike | None), "a path")
    check("pretrain", "run_dir", run_dir, run_dir is not None or not resume, "a folder to resume from")
    epochs, lr = whole("pretrain", "epochs", epochs), positive("pretrain", "lr", lr)
    check_batch_size(batch_size)
    given = for_model(model, open_source(data, labelled=False), labelled=False)
    expect(len(given), "data with at least one sample", "none")
    source, layers = _Inputs(given), list(_in_order(model))
    with leaving_unchanged(model):
        fit_statistics(model, _Inputs(Arrays(sample := source.batch(slice(0, 2))[0])))
        stages = _stages(layers, sample)
    fit_statistics(model, source)
    if given.preparation is not None and preparation_of(model) is None:
        attach(model, given.preparation.inputs_only())
    modules, histories = [layer for _, layer in layers], {}
    samples: Any = source
    passed = 0  # How many of the modules `samples` have been through.
    for number, stage in enumerate(stages, 1):
        before = nn.Sequential(*modules[passed : stage.start])
        if (codes := _outputs_if_they_fit(before, samples, model)) is not None:
            samples, passed, before = (codes, source.targets), stage.start, nn.Sequential()
        after_sigmoid = _ends_in_sigmoid(modules[: stage.start])
        name, autoencoder = layers[stage.start][0], _Autoencoder(before, modules[stage], noise, after_sigmoid)
        autoencoder.training = model.training
        trained = [p for p in (*autoencoder.encoder.parameters(), autoencoder.bias) if p.requires_grad]
        announce(f"pre-training layer {name}")
        trainer = Trainer(autoencoder, _OwnLoss(), Adam(trained, lr), schedule=Cosine())
        trainer._index = 0  # Its draws must not depend on whether `before` holds the layers trained so far.
        histories[name] = trainer.fit(
            samples,
            epochs=epochs,
            batch_size=batch_size,
            run_dir=None if run_dir is None else Path(run_dir, f"layer-{number}"),
            resume=resume,
        )
    return histories


def _outputs_if_they_fit(network: nn.Module, samples: Any, model: nn.Module) -> np.ndarray | None:
    """With these in memory, no step has to run the earlier layers again."""
    source = samples if isinstance(samples, Source) else _Inputs(Arrays(*samples))
    network.to(*placement_of(model))
    size = network.predict(source.inputs(slice(0, 1))[0]).nbytes * len(source)
    return network.predict(source) if fits_in_memory(size) else None
