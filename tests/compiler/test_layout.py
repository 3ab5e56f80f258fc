"""The layout pass removes copies from the programs that backends bind, and changes no result."""

import random
from contextlib import contextmanager
from math import prod
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dlcore as dl
from dlcore import nn
from dlcore.backends import get_backend
from dlcore.backends.cpu.lowering import copies as cpu_copies
from dlcore.backends.cuda.lowering import copies as cuda_copies
from dlcore.ir import primitives as p
from dlcore.ir.strides import contiguous
from tests.pytorch import as_tensor, assert_close, normal, torch, twins

BATCH, STEPS, HEADS, WIDTH = 4, 19, 3, 24


@contextmanager
def bound_ops():
    """Collects the operations of each program that the default backend binds."""
    backend, ops = get_backend(), []
    bind = backend.bind
    with mock.patch.object(backend, "bind", lambda program: ops.extend(program.ops) or bind(program)):
        yield ops


@contextmanager
def bound_copies():
    """Collects the copies for which the CPU or the CUDA backend plans a kernel."""
    copies = []

    def noting(transfer):
        return lambda *arguments: copies.append(arguments) or transfer(*arguments)

    with (
        mock.patch.object(cpu_copies, "transfer", noting(cpu_copies.transfer)),
        mock.patch.object(cuda_copies, "_transfer", noting(cuda_copies._transfer)),
    ):
        yield copies


def copied_sizes(ops):
    return [op.outputs[0].size for op in ops if isinstance(op.primitive, p.Copy)]


def without_the_pass():
    return mock.patch("dlcore.compiler.bind.assign_layouts", lambda program: program)


def weighted_sum(lib, y):
    return (y * as_tensor(lib, normal(*y.shape, seed=7))).sum()


def traced_step(model, x, **options):
    """Returns the loss and the gradients of one step of `Trainer`, which is one program."""
    before, dl_loss = model.state_dict(), lambda y, _: weighted_sum(dl, y)
    dl.manual_seed(1)
    trainer = dl.Trainer(model, dl_loss, dl.optim.SGD(model.parameters(), lr=1), **options)
    loss = trainer.step(x, np.zeros(len(x), "f"))
    changes = [before[name] - weight.numpy() for name, weight in model.named_parameters()]
    model.load_state_dict(before)
    return np.concatenate([[float(loss)], *(change.ravel() for change in changes)])


def pytorch_step(model, x):
    loss = weighted_sum(torch, model(as_tensor(torch, x)))
    grads = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return np.concatenate([[loss.item()], *(grad.numpy().ravel() for grad in grads)])


def split_by_chunk(qkv):
    return [part.view(BATCH, STEPS, HEADS, -1).transpose(1, 2) for part in qkv.chunk(3, dim=-1)]


def split_by_unbind(qkv):
    return qkv.reshape(BATCH, STEPS, 3, HEADS, -1).permute(2, 0, 3, 1, 4).unbind(0)


def split_each_head(qkv):
    return qkv.view(BATCH, STEPS, HEADS, -1).permute(0, 2, 1, 3).chunk(3, dim=-1)


def attention(lib, split, dropout):
    class Attention(lib.nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.out = lib.nn.Linear(WIDTH, 3 * WIDTH), lib.nn.Linear(WIDTH, WIDTH)
            self.dropout = lib.nn.Dropout(dropout)
            self.future = as_tensor(lib, ~np.tri(STEPS, dtype=bool))
            self.padding = as_tensor(lib, np.arange(STEPS) >= STEPS - np.arange(BATCH)[:, None])

        def forward(self, x):
            q, k, v = split(self.qkv(x))
            scores = (q @ k.transpose(-2, -1) * 0.35).masked_fill(self.future, -np.inf)
            scores = scores.masked_fill(self.padding[:, None, None, :], -np.inf)
            y = self.dropout(scores.softmax(-1)) @ v
            return self.out(y.transpose(1, 2).contiguous().view(BATCH, STEPS, WIDTH))

    return Attention()


@pytest.mark.parametrize("split", [split_by_chunk, split_by_unbind, split_each_head])
def test_plain_attention_copies_neither_its_scores_nor_its_heads(device, split):
    x = normal(BATCH, STEPS, WIDTH)
    ours, theirs = twins(lambda lib: attention(lib, split, dropout=0.0))
    assert_close(traced_step(ours, x), pytorch_step(theirs, x))

    ours.dropout.p = 0.25
    with bound_ops() as ops:
        found = traced_step(ours, x)
    # The one copy joins the gradients of q, k and v.
    assert [size for size in copied_sizes(ops) if size > STEPS * STEPS] == [3 * x.size]
    with without_the_pass(), bound_ops() as ops:
        assert_close(found, traced_step(ours, x))
    assert copied_sizes(ops).count(BATCH * HEADS * STEPS * STEPS) >= 4


def test_the_casts_of_autocast_add_no_copy(device):
    model, x = attention(dl, split_by_chunk, dropout=0.0), normal(BATCH, STEPS, WIDTH)
    with bound_ops() as ops:
        found = traced_step(model, x, precision="bfloat16")
    assert [size for size in copied_sizes(ops) if size > STEPS * STEPS] == [3 * x.size]
    with without_the_pass():  # A sum in another order may round to the next bfloat16.
        assert_close(found, traced_step(model, x, precision="bfloat16"), tolerance=2**-8)


def test_plain_attention_predicts_with_no_copy(device):
    x = normal(BATCH, STEPS, WIDTH)
    ours, theirs = twins(lambda lib: attention(lib, split_by_chunk, dropout=0.25).eval())
    with bound_ops() as ops:
        assert_close(ours.predict(x), theirs(as_tensor(torch, x)))
    assert not copied_sizes(ops)


def conv1d_stack(lib, dropout):
    layers = lib.nn

    class Residual(layers.Sequential):
        def forward(self, x):
            return (x + super().forward(x)).relu()

    return layers.Sequential(
        *(layers.Conv1d(3, 8, 5, padding=2), layers.BatchNorm1d(8), layers.ReLU(), layers.MaxPool1d(2)),
        Residual(layers.Conv1d(8, 8, 3, padding=1), layers.GELU(), layers.Dropout(dropout)),
        Residual(layers.Conv1d(8, 8, 3, padding=2, dilation=2, bias=False), layers.BatchNorm1d(8)),
        *(layers.AvgPool1d(2), layers.Conv1d(8, 6, 1), layers.Dropout(dropout), layers.AdaptiveAvgPool1d(1)),
    )


def test_a_conv1d_stack_transposes_only_its_input_and_its_weights(device):
    x = normal(BATCH, 3, 140)
    ours, theirs = twins(lambda lib: conv1d_stack(lib, 0.0))
    assert_close(traced_step(ours, x), pytorch_step(theirs, x))

    model = conv1d_stack(dl, 0.25)
    with bound_ops() as ops:
        found = traced_step(model, x)
    weights = {weight.numel() for weight in model.parameters()}
    assert [size for size in copied_sizes(ops) if size > max(weights)] == [x.size]
    with without_the_pass():
        assert_close(found, traced_step(model, x))


def test_the_gradients_of_many_slices_are_joined_in_one_copy(device):
    class Unrolled(nn.Linear):
        def forward(self, x):
            state = 0
            for step in super().forward(x).unbind(1):
                state = (state + step).tanh()
            return state

    x = normal(BATCH, 6, 5)
    with bound_ops() as ops:
        traced_step(Unrolled(5, 5), x)
    assert copied_sizes(ops).count(x.size) == 1


@pytest.mark.parametrize("shape", [(4, 5, 32), (4, 7, 18), (4, 48), (4, 3, 5, 32)], ids=str)
def test_formulas_read_slices_in_place(device, shape):
    def gated(lib):
        class Gated(lib.nn.Linear):
            def forward(self, x):
                y = super().forward(x)
                a, b = (y[:, 1:] if x.ndim > 2 else y).chunk(2, -1)
                return a * b.sigmoid() + a.sum(-1, keepdim=True)

        return Gated(shape[-1], shape[-1])

    (ours, theirs), x = twins(gated), normal(*shape)
    assert_close(traced_step(ours, x), pytorch_step(theirs, x))
    with bound_copies() as copies:
        assert_close(ours.predict(x), theirs(as_tensor(torch, x)))
    assert len(copies) <= (2 if x.ndim == 4 else 0)  # An input and an output of rank 4 are channels-last.


def test_a_tensor_may_be_overwritten_with_a_view_of_itself(device):
    class Rolling(nn.Linear):
        def forward(self, x):
            self.square.copy_(self.square.T + 1)
            self.rows.copy_(self.rows.flip(0) * 2)
            return super().forward(x)

    model, start = Rolling(2, 2), normal(40, 40)
    for name in ("square", "rows"):
        model.register_buffer(name, dl.tensor(start))
    dl.Trainer(model, nn.MSELoss(), dl.optim.SGD(model.parameters(), lr=1)).step(normal(3, 2), normal(3, 2))
    assert_close(model.square, start.T + 1)
    assert_close(model.rows, start[::-1] * 2)


# Random programs. Each step takes the library, a seeded generator, a tensor and an earlier tensor.


def _factors(rng, size):
    shape = []
    for _ in range(rng.randrange(5)):
        shape.append(rng.choice([n for n in range(1, size + 1) if size % n == 0 and n <= 12]))
        size //= shape[-1]
    return [*shape, size]


def _axis(rng, x):
    return rng.randrange(x.ndim)


def _permute(lib, rng, x, other):
    return x.permute(*rng.sample(range(x.ndim), x.ndim))


def _reshape(lib, rng, x, other):
    return x.reshape(_factors(rng, x.numel()))


def _merge(lib, rng, x, other):
    first = _axis(rng, x)
    return x.flatten(first, min(first + 1, x.ndim - 1))


def _slice(lib, rng, x, other):
    cuts = [slice(rng.randrange(1 + n // 3), None, rng.choice([1, 1, 2])) for n in x.shape]
    return x[tuple(cut if rng.random() < 0.4 else slice(None) for cut in cuts)]


def _flip(lib, rng, x, other):
    return x.flip(_axis(rng, x))


def _expand(lib, rng, x, other):
    axis = _axis(rng, x)
    return x.unsqueeze(axis).expand(*x.shape[:axis], 2, *x.shape[axis:]) if x.ndim < 5 else x


def _like(rng, x, other):
    """Returns elements of `other` in the shape of `x`, and in a random order of axes."""
    order = rng.sample(range(x.ndim), x.ndim)
    flat = other.reshape(1, -1).expand(-(-x.numel() // other.numel()), -1).reshape(-1)[: x.numel()]
    return flat.reshape([x.shape[axis] for axis in order]).permute(*map(order.index, range(x.ndim)))


def _pointwise(lib, rng, x, other):
    return x.tanh() + _like(rng, x, other)


def _centre(lib, rng, x, other):
    return x - 0.5 * x.mean(rng.sample(range(x.ndim), 1 + _axis(rng, x)), keepdim=True)


def _maximum(lib, rng, x, other):
    return x + x.amax(_axis(rng, x), keepdim=True)


def _softmax(lib, rng, x, other):
    return x + x.softmax(_axis(rng, x))


def _concat(lib, rng, x, other):
    return lib.cat([x, _like(rng, x, other)], _axis(rng, x))


def _gate(lib, rng, x, other):
    axis = _axis(rng, x)
    if x.shape[axis] % 2:
        return x
    a, b = x.chunk(2, axis)
    return a * b.sigmoid()


def _matmul(lib, rng, x, other):
    if x.ndim < 2 or x.shape[-2] > 30:
        return x
    right = rng.choice([x, _like(rng, x, other), x[:1] if x.ndim > 2 else x])
    return x @ right.transpose(-1, -2) / x.shape[-1]


def _convolve(lib, rng, x, other):
    name = f"conv{x.ndim - 2}d"
    if x.ndim not in (3, 4) or x.shape[1] > 30:
        return x
    weight = _like(rng, lib.zeros(4, x.shape[1], *[3] * (x.ndim - 2)), other)
    return getattr(lib.nn.functional, name)(x, weight / weight.numel() ** 0.5, padding=1)


def _batch_norm(lib, rng, x, other):
    if x.ndim < 2 or x.numel() < 8 * x.shape[1]:
        return x
    return lib.nn.functional.batch_norm(x, None, None, training=True, eps=0.1)


_STEPS = [_permute, _permute, _reshape, _merge, _slice, _flip, _expand, _pointwise, _centre, _maximum]
_STEPS += [_softmax, _concat, _gate, _matmul, _matmul, _convolve, _batch_norm]


def random_model(lib, seed, shape):
    class Random(lib.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = lib.nn.Parameter(as_tensor(lib, normal(*shape, seed=seed)))

        def forward(self, x):
            rng, values = random.Random(seed), [self.weight, x * self.weight]
            for _ in range(10):
                y = rng.choice(_STEPS)(lib, rng, values[-1], rng.choice(values))
                values += [y] if y.numel() <= 5000 else []
            return values[-1]

    return Random()


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 40))]
)
def test_random_programs_agree_with_pytorch_and_without_the_pass(device, seed):
    # Each new formula compiles a kernel, so the reference backend takes most of the programs.
    for case in range(40 * seed, 40 * seed + (12 if device == "numpy" else 1)):
        shape = random.Random(case).choice([(4, 6, 4, 5), (4, 3, 36), (8, 18), (4, 2, 3, 2, 6)])
        x = normal(*shape)
        found = traced_step(random_model(dl, case, shape), x)
        assert_close(found, pytorch_step(random_model(torch, case, shape), x), f"program {case}")
        with without_the_pass():
            assert_close(found, traced_step(random_model(dl, case, shape), x), f"program {case}")


def places(layout):
    """Returns where each element lies, in logical order."""
    modes = [mode for axis in layout.axes for mode in axis]
    grid = np.ix_(*(np.arange(size) * stride for size, stride in modes))
    return np.reshape(sum(grid) + layout.offset, layout.shape)


@settings(max_examples=200)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.randoms(use_true_random=False))
def test_layouts_follow_numpy(shape, rng):
    layout = contiguous(tuple(shape), tuple(range(len(shape))))
    expected = np.arange(prod(shape)).reshape(shape)
    for _ in range(4):
        order = rng.sample(range(expected.ndim), expected.ndim)
        layout, expected = layout.permute(order), expected.transpose(order)
        starts = tuple(rng.choice([0, n - 1]) for n in expected.shape)
        steps = tuple(rng.choice([1, 1, 2]) * (-1 if start else 1) for start in starts)
        part = expected[tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))]
        if sliced := layout.slice(starts, steps, part.shape):
            layout, expected = sliced, part
        new_shape = tuple(_factors(rng, expected.size))
        if reshaped := layout.reshape(new_shape):
            layout, expected = reshaped, expected.reshape(new_shape)
        np.testing.assert_array_equal(places(layout), expected)
