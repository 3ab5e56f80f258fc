"""The autograd graph, copies and conversions."""

import copy
import pickle
import weakref

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.errors import GradientError
from tests.pytorch import assert_identical, compare

pytestmark = pytest.mark.usefixtures("device")


def leaf(*values):
    return dl.tensor(np.array(values, np.float32), requires_grad=True)


def test_gradients_accumulate_until_they_are_cleared():
    x = leaf(1, 2)
    for _ in range(2):
        (x * x).sum().backward()
    assert x.grad.tolist() == [4, 8]
    x.grad.zero_()
    (x * 3).sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_leaves_that_receive_one_gradient_do_not_share_it():
    a, b = leaf(1, 2), leaf(3, 4)
    (a + b).sum().backward()
    a.grad *= 5
    assert (a.grad.tolist(), b.grad.tolist()) == ([5, 5], [1, 1])


def test_detach_cuts_the_graph():
    compare(lambda lib, x: x * x.detach(), (3,), smooth=False)


def test_no_grad_is_a_block_and_a_decorator():
    x = leaf(1)
    with dl.no_grad():
        assert not (x * 2).requires_grad
        with dl.enable_grad():
            assert (x * 2).requires_grad
    assert not dl.no_grad()(lambda: x * 2)().requires_grad
    assert (x * 2).requires_grad


def test_no_grad_decorates_without_parentheses():
    x = leaf(1)
    assert not dl.no_grad(lambda: x * 2)().requires_grad
    assert (x * 2).requires_grad


def test_set_grad_enabled_is_a_call_a_block_and_a_decorator():
    x = leaf(1)
    with dl.enable_grad():
        dl.set_grad_enabled(False)
        assert not (x * 2).requires_grad
        with dl.set_grad_enabled(True):
            assert (x * 2).requires_grad
        assert not (x * 2).requires_grad
    double = dl.set_grad_enabled(False)(lambda: x * 2)
    assert (x * 2).requires_grad
    assert not double().requires_grad
    assert (x * 2).requires_grad


def test_retain_grad_follows_an_in_place_change():
    x = leaf(1, 2)
    hidden, unwatched = x * 2, x * 2
    hidden.retain_grad()
    hidden *= 3
    (hidden * 5 + unwatched).sum().backward()
    assert (hidden.grad.tolist(), unwatched.grad) == ([5, 5], None)


def test_a_second_backward_needs_retain_graph():
    x = leaf(3)
    loss = (x * x).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert x.grad.tolist() == [12]
    with pytest.raises(GradientError, match="retain_graph"):
        loss.backward()


def test_gradients_cross_devices(device):
    x = leaf(1, 2)
    (x.to("numpy").double() ** 2).sum().backward()
    assert (x.grad.tolist(), x.grad.device, x.grad.dtype) == ([2, 4], x.device, np.float32)


def test_in_place_arithmetic_keeps_the_history():
    def residual(lib, x, skip):
        out = x * 2
        out += skip
        out *= 3
        return lib.nn.functional.relu(out, inplace=True)

    compare(residual, (3, 5), (3, 5))


def test_an_input_changed_after_forward_gives_the_gradient_for_its_old_value():
    weight, x = leaf(1, 1), dl.tensor([2.0, 3.0])
    loss = (weight * x).sum()
    x *= 10
    loss.backward()
    assert weight.grad.tolist() == [2, 3]


def test_a_weight_updated_after_forward_is_an_error():
    weight = nn.Parameter([2.0, 3.0])
    loss = (weight * weight).sum()
    weight.grad = dl.ones(2)
    dl.optim.SGD([weight], lr=1).step()
    with pytest.raises(GradientError, match="updated after the forward pass"):
        loss.backward()


def test_a_hand_written_update_changes_the_parameter():
    model = nn.Linear(2, 1, bias=False)
    nn.init.ones_(model.weight)
    model(np.array([[1.0, 2.0]])).sum().backward()
    for parameter in model.parameters():
        with pytest.raises(GradientError, match="no_grad"):
            parameter -= parameter.grad
        with dl.no_grad():
            parameter -= 0.5 * parameter.grad
        parameter.data -= parameter.grad
        parameter.data.add_(parameter.grad, alpha=2)
    assert model.weight.tolist() == [[1.5, 2]]
    assert model.weight.requires_grad and model.weight.is_leaf


def test_arrays_are_copied_in_and_out():
    array = np.ones(3, np.float32)
    x = dl.tensor(array, requires_grad=True)
    array[0] = 5
    x.numpy()[1] = 5
    assert x.tolist() == [1, 1, 1]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_parameter_outlasts_an_update(duplicate):
    weight = nn.Parameter([1.0, 2.0])
    saved = duplicate(weight)
    weight.grad = dl.ones(2)
    dl.optim.SGD([weight], lr=1).step()
    assert (weight.tolist(), saved.tolist()) == ([0, 1], [1, 2])
    assert type(saved) is nn.Parameter and saved.requires_grad


def test_dtypes_and_conversions():
    given = [
        np.float64(1),
        np.float16(1),
        np.int16(1),
        np.uint8(1),
        True,
        1,
        dl.tensor(1, np.float64, "numpy"),
    ]
    expected = ["float32", "float32", "int64", "uint8", "bool", "int64", "float32"]
    assert [dl.tensor(value).dtype for value in given] == expected
    assert dl.tensor([1.9], dtype=dl.long).tolist() == [1]
    x = dl.tensor(2.5)
    assert (float(x), int(x), x.item(), f"{x:.2f}", bool(x), x.size()) == (2.5, 2, 2.5, "2.50", True, ())
    assert_identical(np.asarray(dl.full((2,), 3)), np.array([3, 3]))


def test_a_chain_of_20000_operations_needs_no_recursion():
    x = leaf(1, 2)
    y = x
    for _ in range(20_000):
        y = y + x
    y.sum().backward(retain_graph=True)
    assert x.grad.tolist() == [20_001, 20_001]
    start = weakref.ref(x)
    del x, y
    assert start() is None
