"""Random programs of views, writes, `.data` and hooks give PyTorch's results, or a clear error."""

import operator
import re
from random import Random

import numpy as np
import pytest

import dlcore as dl
from tests.pytorch import FLOAT64_TOLERANCE, TOLERANCE, assert_close, normal, torch

SHAPES = [(4, 3), (2, 3, 2), (2, 2, 3, 2)]
LENGTH = 14
REFUSALS = re.compile("cannot tell|expanded tensor|.data hides|given other memory")


def basic_index(random, shape):
    """A function from a library to an index that makes a view."""

    def item(size):
        start, place = random.randrange(size), random.randrange(-size, size)
        return random.choice([slice(None), slice(start, None, random.randint(1, 2)), place, [place]])

    items = [item(size) for size in shape[: random.randint(0, len(shape))]]
    items.insert(random.randint(0, len(items)), None) if random.random() < 0.2 else None
    return lambda lib: tuple(lib.tensor(item[0]) if isinstance(item, list) else item for item in items)


def any_index(random, shape):
    if not shape or random.random() < 0.7:
        return basic_index(random, shape)
    axes = sorted(random.sample(range(len(shape)), random.randint(1, min(len(shape), 2))))
    count = min(shape[axis] for axis in axes)
    items = [random.sample(range(n), count) if axis in axes else slice(None) for axis, n in enumerate(shape)]
    return lambda lib: tuple(lib.tensor(item) if isinstance(item, list) else item for item in items)


def new_tensor(random, shape):
    """A function that makes a view or a copy."""
    index, order = any_index(random, shape), random.sample(range(len(shape)), len(shape))
    sizes, axis = random.sample(shape, len(shape)), random.randrange(max(len(shape), 1))
    return random.choice(
        [
            lambda lib, x: x[index(lib)],
            lambda lib, x: x[index(lib)],
            lambda lib, x: x.permute(order),
            lambda lib, x: x.transpose(0, axis),
            lambda lib, x: x.view(sizes),
            lambda lib, x: x.reshape(sizes),
            lambda lib, x: x.reshape(-1, shape[axis]),
            lambda lib, x: x.flatten(axis),
            lambda lib, x: x.contiguous(),
            lambda lib, x: x.squeeze(),
            lambda lib, x: x.unsqueeze(axis),
            lambda lib, x: x.expand(2, *shape),
            lambda lib, x: x.chunk(2, axis)[-1],
            lambda lib, x: list(x)[-1],
            lambda lib, x: x.flip(axis),
            lambda lib, x: x.detach(),
            lambda lib, x: x.data,
            lambda lib, x: x.clone(),
            lambda lib, x: x * x,
            lambda lib, x: x.tanh(),
        ]
    )


def write(random, shape):
    """A function that changes `x`, with the help of `other`."""
    index = any_index(random, shape)

    def like(x, other):  # It is a copy, since PyTorch leaves a write from overlapping memory undefined.
        return (other.sum() * 0.1 + x.detach().clone().flip(tuple(range(x.ndim)))).contiguous().clone()

    def add_to_part(lib, x, other):
        x[index(lib)] += other.mean()

    def without_gradients(lib, x, other):
        with lib.no_grad():
            x[index(lib)] -= 1

    def add_hook(lib, x, other):
        if lib is torch and x._is_view():
            raise TypeError("PyTorch drops a view's hooks when its base is written")
        x.register_hook(lambda grad: grad * 0.5 + 1)

    def assign_data(lib, x, other):
        if lib is torch and x._is_view():
            raise TypeError("PyTorch goes on sending a view's gradient to the base that it has left")
        if x.shape == other.shape or not x.requires_grad:
            x.data = other

    return random.choice(
        [
            lambda lib, x, other: x.add_(like(x, other)),
            lambda lib, x, other: x.mul_(other.mean()),
            lambda lib, x, other: x.mul_(-0.5),
            lambda lib, x, other: x.copy_(like(x, other)),
            lambda lib, x, other: x.zero_(),
            lambda lib, x, other: lib.nn.functional.relu(x, inplace=True),
            lambda lib, x, other: operator.setitem(x, index(lib), 2.0),
            lambda lib, x, other: operator.setitem(x, index(lib), like(x[index(lib)], other)),
            lambda lib, x, other: x.data.add_(1),
            add_to_part,
            without_gradients,
            assign_data,
            add_hook,
        ]
    )


def start(lib, dtype):
    """The leaves, and the tensors that a program begins with: results, constants and one leaf."""
    leaves = [lib.tensor(normal(*shape), dtype=dtype, requires_grad=True) for shape in SHAPES]
    constants = [lib.tensor(normal(*shape, seed=1), dtype=dtype) for shape in SHAPES[:2]]
    return leaves, constants


def run(lib, program, leaves, constants):
    """Returns every tensor that the program has made or changed, and a loss that depends on them all."""
    tensors = [leaves[0], *constants, *(leaf * 2 for leaf in leaves)]
    for function, *places in program:
        result = function(lib, *(tensors[place] for place in places))
        if len(places) == 1:
            tensors.append(result)
    weights = [lib.tensor(normal(*x.shape, seed=n), dtype=x.dtype) for n, x in enumerate(tensors)]
    return tensors, sum((x * weight).sum() for x, weight in zip(tensors, weights, strict=True))


def on_pytorch(program):
    leaves, constants = start(torch, torch.float64)
    tensors, loss = run(torch, program, leaves, constants)
    loss.backward()
    return tensors, leaves


def random_program(seed):
    """A program that PyTorch accepts, with its results there."""
    random, program, outcome = Random(seed), [], on_pytorch([])
    for _ in range(LENGTH):
        tensors = outcome[0]
        place = random.choice([len(tensors) - 1, random.randrange(len(tensors))])
        shape = tuple(tensors[place].shape)
        if random.random() < 0.6:
            line = new_tensor(random, shape), place
        else:
            line = write(random, shape), place, random.randrange(len(tensors))
        try:
            outcome = on_pytorch([*program, line])
            program.append(line)
        except (RuntimeError, IndexError, TypeError):
            pass
    return program, outcome


def trained(program, leaves, constants):
    tensors, loss = run(dl, program, leaves, constants)
    loss.backward()
    return tensors


def is_refused(seed, dtype, is_traced):
    """Checks one program. Returns whether dlcore refused it."""
    program, (expected, expected_leaves) = random_program(seed)
    leaves, constants = start(dl, dtype)
    tolerance = FLOAT64_TOLERANCE if dtype == np.float64 else TOLERANCE
    try:
        tensors = (dl.compile(trained) if is_traced else trained)(program, leaves, constants)
        found = [x.numpy() for x in tensors]
    except dl.Error as error:
        if not REFUSALS.search(str(error)):
            raise
        return True
    for place, (got, wanted) in enumerate(zip(found, expected, strict=True)):
        assert_close(got, wanted, f"tensor {place} of seed {seed}", tolerance, floor=1.0)
    for ours, theirs in zip(leaves, expected_leaves, strict=True):
        assert_close(ours.grad, theirs.grad, f"a gradient of seed {seed}", tolerance, floor=1.0)
    return False


@pytest.mark.filterwarnings("ignore:Use of index_put_ on expanded")
@pytest.mark.parametrize("is_traced", [False, True], ids=["eager", "compiled"])
class TestRandomPrograms:
    def test_in_float64(self, monkeypatch, is_traced):
        monkeypatch.setenv("DLCORE_DEVICE", "numpy")
        assert sum(is_refused(seed, np.float64, is_traced) for seed in range(100)) <= 15

    def test_on_each_device(self, device, is_traced):
        assert not all([is_refused(seed, np.float32, is_traced) for seed in range(3)])  # noqa: C419
