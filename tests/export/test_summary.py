import json
from unittest import mock

import numpy as np
import pytest

import dlcore as dl
from bench.random_networks import random_names, workload_named
from dlcore import nn
from dlcore.compiler.bind import Compiled
from dlcore.errors import UsageError
from dlcore.ops import random
from tests.export.models import Function, Tagger, gated_net
from tests.pytorch import assert_identical, torch


def pytorch_flops(model, shape):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        model.eval()(torch.zeros(1, *shape))
    return counter.get_total_flops()


def rows(summary):
    return [(row.name, row.output_shape, row.parameters, row.flops, row.calls) for row in summary.layers]


def test_a_3_4_3_2_network_has_39_parameters(device):
    model = nn.Sequential(nn.Linear(3, 4), nn.Sigmoid(), nn.Linear(4, 3), nn.Linear(3, 2))
    model[0].freeze()
    with mock.patch.object(Compiled, "__call__", side_effect=AssertionError("a kernel ran")):
        summary = dl.summary(model, (3,))
    assert str(summary) == repr(summary)
    assert str(summary).splitlines() == [
        "Layer  Kind     Output shape  Parameters  FLOPs",
        "-----------------------------------------------",
        "0      Linear   (N, 4)                16     24",
        "1      Sigmoid  (N, 4)                 0      0",
        "2      Linear   (N, 3)                15     24",
        "3      Linear   (N, 2)                 8     12",
        "-----------------------------------------------",
        "Total                                 39     60",
        "23 parameters are trainable. FLOPs are for one sample.",
    ]
    assert json.loads(json.dumps(summary.as_dict()))["layers"][0]["output_shape"] == [None, 4]


@pytest.mark.parametrize("name", ["mlp", "lenet", "cnn", "resnet18", *random_names(0)[:4]])
def test_counts_are_pytorchs(name):
    workload = workload_named(name)
    summary, peer = dl.summary(workload.build(nn), workload.input_shape), workload.build(torch.nn)
    assert summary.flops == pytorch_flops(peer, workload.input_shape)
    assert summary.parameters == sum(parameter.numel() for parameter in peer.parameters())


def test_a_subclass_with_a_shared_layer_and_work_of_its_own():
    summary = dl.summary(gated_net(dl), (3, 5, 6))
    assert summary.flops == pytorch_flops(gated_net(torch), (3, 5, 6))
    assert ("shared", (None, 8, 5, 6), 8 * 2 * 9 + 8, 2 * 2 * 240 * 18, 2) in rows(summary)
    assert rows(summary)[-1][:3] == ("", (None, 4), 150)


def test_tied_weights_count_once_and_unused_layers_are_named():
    model = Function(lambda m, x: m.b(m.a(x)), a=nn.Linear(3, 3), b=nn.Linear(3, 3), spare=nn.Linear(1, 1))
    model.b.weight = model.a.weight
    summary = dl.summary(model, (3,))
    assert rows(summary) == [
        ("a", (None, 3), 12, 18, 1),
        ("b", (None, 3), 3, 18, 1),
        ("spare", None, 2, 0, 0),
    ]
    assert "not called" in str(summary)


def test_sequences_and_their_lengths():
    summary = dl.summary(Tagger(num_layers=2, bidirectional=True), [(9,), ()])
    assert summary.layers[1].output_shape == ((None, 9, 12), (4, None, 6), (4, None, 6))
    assert summary.flops == 2 * 9 * 2 * 24 * ((5 + 6) + (12 + 6))


def test_inputs_become_integers_where_the_model_needs_that():
    model = Function(lambda m, x, index: m.a(x)[dl.arange(len(x)), index], a=nn.Linear(3, 7))
    assert rows(dl.summary(model, [(3,), ()])) == [("a", (None, 7), 28, 42, 1)]
    with pytest.raises(UsageError, match="integer"):
        dl.summary(model, [(3,), ()], dtypes=dl.float32)


def test_nothing_changes(device):
    def forward(model, x):
        model.calls += 1
        model.seen.append(x.shape)
        model.total += x.sum()
        model.last = x
        return model.body(x + dl.randn_like(x))

    model = Function(forward, body=nn.Sequential(nn.Standardize(), nn.BatchNorm1d(3)), calls=0, seen=[])
    model.register_buffer("total", dl.zeros(()))
    state, draws = model.state_dict(), random.global_state()
    assert [row.kind for row in dl.summary(model, (3,)).layers] == ["Standardize", "BatchNorm1d"]
    assert_identical(model.state_dict(), state)
    assert (model.calls, model.seen, model.training, random.global_state()) == (0, [], True, draws)
    assert not hasattr(model, "last") and not model.body[0].is_fitted


def test_a_forward_that_reads_a_value(device):
    model = Function(lambda m, x: m.a(x) if x.sum() > 0 else x, a=nn.Linear(3, 2))
    assert rows(dl.summary(model, (3,))) == [("a", (None, 2), 8, 12, 1)]


def test_a_loop_over_the_samples():
    model = Function(lambda m, x: dl.stack([m.a(sample) for sample in x]), a=nn.Linear(3, 2))
    assert dl.summary(model, (3,)).flops == 12


def test_a_huge_input_takes_no_memory():
    assert dl.summary(nn.Conv2d(1, 1, 1), (1, 20_000, 20_000)).flops == 2 * 20_000**2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((nn.Linear, (3,)), "expected model to be a dlcore.nn.Module"),
        ((None, 3), "the shape of one sample"),
        ((None, (None, 3)), "each size in input_shape"),
        ((None, (4,)), r"layer '0', Linear\(3, 2\): expected an input with 3 features"),
    ],
)
def test_wrong_arguments_are_named(arguments, message):
    with pytest.raises(UsageError, match=message):
        dl.summary(arguments[0] or nn.Sequential(nn.Linear(3, 2)), arguments[1])


def test_dtypes_must_match_the_inputs():
    with pytest.raises(UsageError, match="one for each of 1 inputs"):
        dl.summary(nn.ReLU(), (3,), dtypes=[np.float32] * 2)
