"""Views, `detach()`, `.data` and `Parameter` alias as in PyTorch, in eager code."""

import copy
import gc
import weakref

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.context import context
from dlcore.errors import GradientError, IndexingError, UsageError
from tests.pytorch import as_tensor, assert_close, cases, compare, normal, torch

pytestmark = pytest.mark.usefixtures("device")

# Whether each is a view or a copy is left for PyTorch to say.
PARTS = {
    "row": lambda lib, x: x[1],
    "strided": lambda lib, x: x[:, ::2, None, 1:],
    "tensors as integers": lambda lib, x: x[lib.tensor(-1), :, lib.tensor(2)],
    "an array as an integer": lambda lib, x: x[np.array(1)],
    "list": lambda lib, x: x[[1]],
    "mask": lambda lib, x: x[x > 0],
    "view": lambda lib, x: x.view(6, -1)[2:4],
    "reshape of a slice that allows it": lambda lib, x: x[:, 1:].reshape(2, -1),
    "reshape of a slice that does not": lambda lib, x: x[:, 1:].reshape(-1),
    "flatten after a transpose": lambda lib, x: x.transpose(0, 1).flatten(2),
    "flatten across a transpose": lambda lib, x: x.transpose(0, 1).flatten(),
    "permute": lambda lib, x: x.permute(3, 0, -2, 1)[0],
    "squeeze": lambda lib, x: x[:1].squeeze().unsqueeze(-1),
    "part of an expansion": lambda lib, x: x[0].expand(3, -1, -1, -1)[2, 1],
    "split": lambda lib, x: x.detach().split([1, 2], 1)[1],
    "chunk": lambda lib, x: x.detach().chunk(2, -1)[0],
    "iteration": lambda lib, x: next(iter(x.detach())),
    "contiguous": lambda lib, x: x[1].contiguous(),
    "not contiguous": lambda lib, x: x[:, 1].contiguous(),
    "flip": lambda lib, x: x.flip(0),
    "padding by nothing": lambda lib, x: lib.nn.functional.pad(x.detach(), (0, 0, 0, 0), "replicate"),
    "detach": lambda lib, x: x.detach()[0],
    "data": lambda lib, x: x[0].data,
    "parameter": lambda lib, x: lib.nn.Parameter(x, requires_grad=False),
}


@pytest.mark.parametrize(**cases(PARTS))
def test_a_write_shows_where_it_does_in_pytorch(case):
    def written(lib, x):
        whole = x * 1
        part = case(lib, whole)
        if part.requires_grad:
            part.mul_(3)
        else:
            part += 1
        whole += 2
        return whole, part

    compare(written, (2, 3, 4, 2), smooth=False)


def test_gradients_follow_writes_to_views():
    def filled(lib, x, scale):
        whole = lib.zeros(3, 4, dtype=x.dtype)
        earlier = whole.T[1:]
        whole[0] = x
        whole[1:, ::2] += scale
        whole[lib.tensor(0)].mul_(scale)
        lib.nn.functional.relu(whole[:, 1], inplace=True)
        return whole, earlier * 2

    compare(filled, (4,), ())


def test_tensors_with_no_dimensions_index_as_integers():
    counts = dl.zeros(3, 3, dtype=dl.long)
    for target, prediction in zip(dl.tensor([0, 2, 2]), dl.tensor([1, -1, 2]), strict=True):
        counts[target][prediction] += 1
    assert counts.tolist() == [[0, 1, 0], [0, 0, 0], [0, 0, 2]]
    weight = nn.Parameter(dl.ones(3, 2))
    weight.data[dl.tensor([3.0, 1.0, 2.0]).argmin()].zero_()
    assert weight.tolist() == [[1, 1], [0, 0], [1, 1]]
    assert dl.arange(8).view(2, 2, 2)[dl.tensor(0), :, dl.tensor([0, 1])].tolist() == [[0, 1], [2, 3]]


def test_a_view_keeps_the_index_that_made_it():
    x, index = dl.zeros(3), dl.tensor(0)
    element = x[index]
    index += 1
    element += 5
    assert x.tolist() == [5, 0, 0]


@pytest.mark.parametrize("index", [dl.tensor, lambda n: dl.tensor([0, n]), lambda n: [n]])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_assignment_at_a_bad_index_changes_nothing(index, requires_grad):
    x = dl.zeros(3, 2)
    with pytest.raises(IndexingError, match="index 3 is out of range for dimension 0 of size 3"):
        x[index(3)] = dl.ones(2, requires_grad=requires_grad)
    assert not x.any()


def test_batch_norm_updates_slices_of_its_statistics():
    def statistics(lib):
        mean, variance = (as_tensor(lib, np.full(6, start)) for start in (0.0, 1.0))
        lib.nn.functional.batch_norm(as_tensor(lib, normal(5, 4)), mean[:4], variance[:4], training=True)
        return lib.stack([mean, variance])

    assert_close(statistics(dl), statistics(torch))


def test_assigning_data_ties_weights_and_leaves_earlier_aliases_behind():
    a, b = nn.Linear(2, 2), nn.Linear(2, 2)
    before, values = b.weight.data, b.weight.tolist()
    b.weight.data = a.weight.data
    nn.init.ones_(a.weight)
    assert (b.weight.tolist(), before.tolist()) == ([[1, 1], [1, 1]], values)
    b.load_state_dict({"weight": np.zeros((2, 2))}, strict=False)
    assert not a.weight.any()
    b.weight.data = before
    assert (b.weight.tolist(), a.weight.any().item()) == (values, False)


def test_aliases_follow_an_optimizer_and_copies_do_not():
    source = dl.ones(2, 2)
    weight = nn.Parameter(source)
    aliases, copies = [source, weight.detach(), weight.T], [weight.detach().clone(), copy.deepcopy(weight.T)]
    optimizer = dl.optim.SGD([weight], lr=1)
    for step in range(3):
        weight.grad = dl.ones(2, 2)
        optimizer.step()
        assert [x.mean().item() for x in aliases + copies] == [-step] * 3 + [1] * 2


def test_aliases_of_a_gradient_follow_it():
    weight, flat = nn.Parameter(dl.ones(2)), dl.zeros(3)
    weight.grad = flat[1:]
    for _ in range(2):
        weight.sum().backward()
    assert flat.tolist() == [0, 2, 2]
    dl.optim.SGD([weight], lr=1).zero_grad(set_to_none=False)
    assert flat.tolist() == [0, 0, 0]


def test_a_view_can_be_a_leaf():
    x = dl.arange(4.0).view(2, 2).requires_grad_()
    with dl.no_grad():
        x -= 1
    (x * x).sum().backward()
    assert x.is_leaf and x.grad.tolist() == [[-2, 0], [2, 4]]


def test_the_arrays_of_a_state_dict_are_read_only():
    model = nn.BatchNorm1d(2)
    optimizer = dl.optim.Adam(model.parameters())
    model(normal(3, 2)).sum().backward()
    optimizer.step()
    for value in (*model.state_dict().values(), *optimizer.state_dict()["state"][0].values()):
        with pytest.raises(ValueError, match="read-only"):
            value *= 2
    model.load_state_dict(model.state_dict())


def test_writes_that_pytorch_refuses_raise():
    leaf = dl.ones(2, 2, requires_grad=True)
    with pytest.raises(GradientError, match="a view of a leaf"):
        leaf[0].zero_()
    result = leaf * 2
    with dl.no_grad():
        row = result[0]
    with pytest.raises(GradientError, match="made under no_grad"):
        row += 1
    with pytest.raises(UsageError, match="expanded tensor"):
        result.expand(3, 2, 2).add_(1)
    assert (leaf.tolist(), result.tolist()) == ([[1, 1], [1, 1]], [[2, 2], [2, 2]])


@pytest.mark.parametrize("change", [lambda x: x.data[0].zero_(), lambda x: setattr(x, "data", x * 2)])
@pytest.mark.parametrize("part", [lambda x: x, lambda x: x[0]])
def test_a_change_through_data_to_what_a_gradient_needs_raises(part, change):
    x = dl.ones(2, 2, requires_grad=True)
    loss = part(x).square().sum()
    change(x)
    with pytest.raises(GradientError, match=r"\.data hides"):
        loss.backward()


def test_assigning_data_passes_gradients_straight_through():
    def rounded(lib, x):
        y = x.tanh()
        y.data = y.data.round()
        return y * y

    compare(rounded, (5,), smooth=False)


@pytest.mark.parametrize("flat", [lambda x: x.reshape(-1), lambda x: x.contiguous()])
@pytest.mark.parametrize("source", [lambda: dl.ones(2, 3).T * 1, lambda: dl.tensor(np.ones((2, 3)).T)])
def test_where_the_strides_in_pytorch_are_unknown_a_write_that_could_tell_raises(source, flat):
    x = source()
    maybe_view = flat(x)
    with pytest.raises(UsageError, match="cannot tell"):
        maybe_view += 1
    x += 1
    with pytest.raises(UsageError, match="cannot tell"):
        maybe_view.sum()
    alone = flat(x * 2)
    alone += 1
    x.view(-1).add_(1)
    maybe_view.data = alone
    assert (x.mean().item(), maybe_view.mean().item()) == (3, 5)


def test_a_possible_view_of_a_weight_notices_a_replayed_update():
    weight = nn.Parameter(dl.ones(2, 3).T * 1)
    weight.grad, optimizer = dl.ones(3, 2), dl.optim.SGD([weight], lr=1)
    for _ in range(3):
        optimizer.step()
    flat = weight.flatten()
    optimizer.step()
    with pytest.raises(UsageError, match="cannot tell"):
        flat.numpy()


@pytest.mark.parametrize("batch_first", [False, True])
def test_the_output_of_an_lstm_is_contiguous_only_where_it_is_in_pytorch(batch_first):
    output, _ = nn.LSTM(2, 2, batch_first=batch_first)(dl.ones(3, 3, 2))
    assert (output.contiguous() is output) != batch_first


def test_a_long_chain_of_views_stays_short_and_right():
    x = dl.zeros(2, 3)
    view = x
    for _ in range(101):
        view = view.T.detach()[:]
    view[1] += dl.tensor([1.0, 2.0])
    x += 1
    assert (x.tolist(), view.tolist()) == ([[1, 2, 1], [1, 3, 1]], [[1, 1], [2, 3], [1, 1]])
    assert len(view._path()) < 40


def test_aliases_are_freed_at_once_and_a_detached_one_keeps_no_graph():
    gc.disable()
    try:
        leaf = dl.ones(2, 2, requires_grad=True)
        result = leaf * 2
        view = result[0]
        view += 1
        detached = result.T.detach()
        references = [weakref.ref(x) for x in (view, result, leaf, detached._memory)]
        del view
        assert references[0]() is None
        del result, leaf
        assert references[1]() is None and references[2]() is None
        assert detached.tolist() == [[3, 2], [3, 2]]
        del detached
        assert references[3]() is None
    finally:
        gc.enable()


def test_a_small_write_reuses_the_buffer(device, monkeypatch):
    if device == "cuda":
        pytest.skip("a write on a GPU copies the tensor")
    images, image, index = dl.zeros(50, 3, 2, 2), dl.ones(3, 2, 2), dl.tensor([1, 7])
    buffer, sizes = images._storage.buffer, [0]

    def see(compiled, inputs, numbers):
        sizes.extend(value.size for value in compiled.recorded.outputs)

    monkeypatch.setattr(context, "on_program", see)
    images[5] = image
    images[6] += image
    images[index] = images[index] + 2
    images.data[8, 1].fill_(3)
    assert images._storage.buffer is buffer and max(sizes) <= 2 * image.numel()
    assert images.sum((1, 2, 3))[:9].tolist() == [0, 24, 0, 0, 0, 12, 12, 24, 12]


def test_a_small_write_leaves_the_old_value_to_whatever_needs_it():
    x, weight = dl.ones(3), dl.ones(3, requires_grad=True)
    kept = x.clone()
    x[0] = 2
    loss = (x * weight).sum()
    x[1] = 3
    loss.backward()
    assert (kept.tolist(), weight.grad.tolist(), x.tolist()) == ([1, 1, 1], [2, 1, 1], [2, 3, 1])


def test_a_mask_binds_no_program_for_each_count(device, monkeypatch):
    if device == "cuda":
        pytest.skip("a GPU gathers the elements itself")
    x = dl.tensor(normal(2, 3, 4, 5))
    masks = x > 0, x[:, :, 0, 0] > 0
    monkeypatch.setattr(context, "on_program", lambda *run: pytest.fail("a program ran"))
    for mask in masks:
        assert x[mask].tolist() == x.numpy()[mask.numpy()].tolist()
