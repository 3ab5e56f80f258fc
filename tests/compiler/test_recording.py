"""A recorded, fused program gives what the same calls give one by one."""

import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dlcore as dl
from dlcore.backends import get_backend
from dlcore.compiler.cache import ProgramCache
from dlcore.compiler.tracer import Tracer
from dlcore.errors import UsageError
from tests.pytorch import assert_close, normal

SHAPES = [(4, 4), (4, 4), (1, 4), (4, 1)]

OPERATIONS = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": lambda a, b: a * b.tanh(),
    "halve": lambda a, b: a * 0.5,
    "same": lambda a, b: a.clone(),
    "transpose": lambda a, b: a.T.clone(),
    "turn": lambda a, b: a.reshape(a.shape[::-1]).clone(),
    "sum down": lambda a, b: (a * b.tanh()).sum(0, keepdim=True),
    "sum across": lambda a, b: a.sum(1, keepdim=True),
}
# An action and two places among the values so far. A write goes to one of the inputs.
graphs = st.lists(
    st.tuples(st.sampled_from([*OPERATIONS, "write", "write", "add in place"]), *[st.integers(0, 99)] * 2),
    min_size=4,
    max_size=16,
)


def run(graph, inputs, flush_at=None):
    """Makes the calls, and returns the last two results, so that the others need no buffer."""
    values = list(inputs)
    for place, (name, first, second) in enumerate(graph):
        a, b = values[-1 - first % len(values)], values[-1 - second % len(values)]
        if name in OPERATIONS:
            values.append(OPERATIONS[name](a, b))
        else:
            fitting = [x for x in inputs if np.broadcast_shapes(x.shape, a.shape) == x.shape]
            target = fitting[second % len(fitting)]
            if name == "add in place":
                target += a
            else:
                target.data = a.expand(target.shape).clone()
        if place == flush_at:
            values[-1].numpy()
    return values[-2:]


def check_graph(graph, flush_at):
    eager, recorded = (
        [dl.tensor(normal(*shape, seed=n)) for n, shape in enumerate(SHAPES)] for _ in range(2)
    )
    plans = ProgramCache()
    for _ in range(2):  # The second round replays the plan on what the first one wrote.
        expected = run(graph, eager)
        with Tracer(get_backend(), plans) as tracer:
            found = run(graph, recorded, flush_at)
            tracer.finish()
        for got, wanted in zip(found + recorded, expected + eager, strict=True):
            assert_close(got, wanted, floor=1.0)


@settings(max_examples=8)
@given(graphs, st.none() | st.integers(0, 15))
def test_random_graphs_fused_and_unfused(device, graph, flush_at):
    check_graph(graph, flush_at)


@settings(max_examples=400)
@given(graphs, st.none() | st.integers(0, 15))
def test_many_random_graphs_on_the_reference(monkeypatch, graph, flush_at):
    """Fusion is the same for every backend, and this one compiles nothing."""
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")
    check_graph(graph, flush_at)


def test_two_tensors_swap_their_contents(device):
    a, b = dl.tensor([1.0, 2.0]), dl.tensor([3.0, 4.0])
    with Tracer(get_backend(), ProgramCache()) as tracer:
        a.data, b.data = b.clone(), a.clone()
        tracer.finish()
    assert (a.tolist(), b.tolist()) == ([3, 4], [1, 2])


def test_a_value_from_an_abandoned_recording_says_so(device):
    x = dl.ones(2)
    with Tracer(get_backend(), ProgramCache()):
        x += 1
        promised = x * 2
    assert x.tolist() == [1, 1]
    with pytest.raises(UsageError, match="never computed"):
        promised.numpy()


@pytest.mark.parametrize("length", [2_000, pytest.param(20_000, marks=pytest.mark.slow)])
def test_a_long_chain_in_a_recorded_step_needs_no_recursion(length, monkeypatch):
    def chained(output, target):
        for _ in range(length):
            output = output + target
        return output.sum()

    monkeypatch.setenv("DLCORE_DEVICE", "numpy")
    model = dl.nn.Linear(1, 1, bias=False)
    dl.nn.init.ones_(model.weight)
    trainer = dl.Trainer(model, chained, dl.optim.SGD(model.parameters(), lr=1))
    assert [float(trainer.step([[1.0]], [[1.0]])) for _ in range(2)] == [length + 1, length]
