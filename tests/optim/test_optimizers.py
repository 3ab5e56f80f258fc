"""Update rules, their state and their schedule, against PyTorch."""

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.errors import UsageError
from tests.pytorch import as_numpy, as_tensor, assert_close, assert_identical, cases, normal, torch

SHAPES = [(3, 4), (2, 3, 2, 2), ()]

OPTIMIZERS = {
    "SGD": lambda optim, p: optim.SGD(p, lr=0.1),
    "SGD, decay": lambda optim, p: optim.SGD(p, 0.1, weight_decay=0.2),
    "momentum": lambda optim, p: optim.SGD(p, 0.1, 0.9, weight_decay=0.2),
    "dampening": lambda optim, p: optim.SGD(p, 0.1, 0.9, dampening=0.3),
    "Nesterov": lambda optim, p: optim.SGD(p, 0.1, 0.8, nesterov=True, weight_decay=0.1),
    "Adam": lambda optim, p: optim.Adam(p, lr=0.1),
    "Adam, decay": lambda optim, p: optim.Adam(p, 0.1, (0.5, 0.9), 1e-2, 0.3),
    "Adam, no averages": lambda optim, p: optim.Adam(p, 0.1, (0.0, 0.0)),
    "AdamW": lambda optim, p: optim.AdamW(p, lr=0.1),
    "AdamW, groups": lambda optim, p: optim.AdamW(
        [{"params": p[0], "lr": 0.3, "betas": (0.7, 0.8)}, {"params": p[1:], "weight_decay": 0}], 0.1
    ),
    "RMSprop": lambda optim, p: optim.RMSprop(p),
    "RMSprop, momentum": lambda optim, p: optim.RMSprop(p, 0.1, 0.8, 1e-3, 0.2, momentum=0.7),
    "RMSprop, centered": lambda optim, p: optim.RMSprop(p, 0.1, 0.9, centered=True),
    "RMSprop, both": lambda optim, p: optim.RMSprop(p, 0.1, 0.9, momentum=0.5, centered=True),
    "SGD, groups": lambda optim, p: optim.SGD([{"params": p[:1], "momentum": 0.9}, {"params": p[1:]}], 0.1),
}


def start(lib, build):
    params = [lib.nn.Parameter(as_tensor(lib, normal(*shape))) for shape in SHAPES]
    return params, build(lib.optim, params)


def advance(lib, params, optimizer, steps):
    """The second parameter has no gradient in some steps, so it falls behind in its step count."""
    for step in steps:
        optimizer.zero_grad()
        for place, param in enumerate(params):
            if place != 1 or step % 3:
                param.grad = as_tensor(lib, normal(*param.shape, seed=step + 1))
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.9


def distance_moved(params):
    return np.concatenate([(as_numpy(p) - normal(*p.shape).astype(float)).ravel() for p in params])


@pytest.mark.parametrize(**cases(OPTIMIZERS))
def test_updates_and_state(case, device):
    (ours, our_optimizer), (theirs, their_optimizer) = start(dl, case), start(torch, case)
    advance(dl, ours, our_optimizer, range(8))
    advance(torch, theirs, their_optimizer, range(8))
    assert_close(distance_moved(ours), distance_moved(theirs))
    state = our_optimizer.state_dict()["state"]
    for number, expected in their_optimizer.state_dict()["state"].items():
        for name in expected:
            assert_close(state[number][name], expected[name], name)


@pytest.mark.parametrize("name", ["dampening", "AdamW, groups"])
def test_a_run_goes_on_from_pytorchs_state(name, device):
    (ours, our_optimizer), (theirs, their_optimizer) = (start(lib, OPTIMIZERS[name]) for lib in (dl, torch))
    advance(torch, theirs, their_optimizer, range(3))
    for param, source in zip(ours, theirs, strict=True):
        param.data = as_numpy(source)
    our_optimizer.load_state_dict(their_optimizer.state_dict())
    advance(dl, ours, our_optimizer, range(3, 6))
    advance(torch, theirs, their_optimizer, range(3, 6))
    assert_close(distance_moved(ours), distance_moved(theirs))


@pytest.mark.parametrize("name", ["momentum", "Adam", "RMSprop, both"])
def test_penalties_are_those_added_to_the_loss(name, device):
    (ours, our_optimizer), (theirs, their_optimizer) = (start(lib, OPTIMIZERS[name]) for lib in (dl, torch))
    for step, (l1, l2) in enumerate([(0, 0), (0.3, 0), (0.3, 0.2), (0, 0.1), (0, 0), (0.1, 0)]):
        our_optimizer.param_groups[0].update(l1=l1, l2=l2)
        for our, their in zip(ours, theirs, strict=True):
            grad = normal(*our.shape, seed=step + 1)
            our.grad, their.grad = as_tensor(dl, grad), as_tensor(torch, grad)
            (l1 * their.abs().sum() + l2 * their.square().sum()).backward()
        our_optimizer.step()
        their_optimizer.step()
    assert_close(distance_moved(ours), distance_moved(theirs))


def test_a_penalty_belongs_to_its_group_and_leaves_zero_alone(device):
    weight, bias = nn.Parameter([2.0, 0.0, -2.0]), nn.Parameter([2.0])
    optimizer = dl.optim.SGD([{"params": [weight], "l1": 1, "l2": 0.25}, {"params": [bias]}], lr=0.5)
    weight.grad, bias.grad = dl.zeros(3), dl.zeros(1)
    optimizer.step()
    assert (weight.tolist(), bias.tolist()) == ([1, 0, -1], [2])


def test_the_moving_average_weighs_each_step_by_its_age(device):
    weight = nn.Parameter(normal(5))
    optimizer, visited = dl.optim.Adam([weight], 0.3, ema_decay=0.8), []
    for step in range(7):
        weight.grad = dl.tensor(normal(5, seed=step + 1))
        optimizer.step()
        visited.append(weight.numpy())
    with optimizer.averaged():
        assert_close(weight.numpy(), np.average(visited, 0, 0.8 ** np.arange(7)[::-1]))
        with pytest.raises(UsageError, match="leave `averaged"):
            optimizer.step()
    assert_identical(weight.numpy(), visited[-1])


def test_an_average_that_begins_late_begins_at_the_weights(device):
    weight = nn.Parameter([100.0])
    optimizer, weight.grad = dl.optim.SGD([weight], 1.0), dl.ones(1)
    for step in range(40):
        optimizer.param_groups[0]["ema_decay"] = 0.5 * (step == 39)
        optimizer.step()
    with optimizer.averaged():
        assert weight.item() == pytest.approx(60.5)


def test_a_frozen_weight_does_not_change_by_one_bit(device):
    params, optimizer = start(dl, OPTIMIZERS["momentum"])
    advance(dl, params, optimizer, range(2))
    before = params[0].requires_grad_(False).numpy()
    advance(dl, params, optimizer, range(2))
    assert_identical(params[0].numpy(), before)


def test_step_calls_a_closure_and_zero_grad_can_keep_zeros(device):
    weight = nn.Parameter([1.0])
    optimizer = dl.optim.SGD([weight], lr=0.25)

    def closure():
        loss = (weight * weight).sum()
        loss.backward()
        return loss

    with dl.no_grad():
        assert optimizer.step(closure).item() == 1
    optimizer.zero_grad(set_to_none=False)
    assert (weight.tolist(), weight.grad.tolist()) == ([0.5], [0])


MISTAKES = {
    "SGD: expected lr to be a finite number of at least 0, got -1": lambda p: dl.optim.SGD(p, -1),
    "SGD: expected nesterov to be False unless": lambda p: dl.optim.SGD(p, nesterov=True),
    "Adam: expected betas to be two numbers": lambda p: dl.optim.Adam(p, betas=(0.9, 1)),
    "AdamW: expected amsgrad to be False": lambda p: dl.optim.AdamW(p, amsgrad=True),
    "expected params to be at least one parameter": lambda p: dl.optim.SGD([]),
    "expected params to be a list, such as model.parameters": lambda p: dl.optim.SGD(nn.ReLU()),
    "expected each parameter to be a leaf tensor": lambda p: dl.optim.SGD([torch.ones(1)]),
    "twice": lambda p: dl.optim.SGD(p + p),
    "got 'learning_rate'": lambda p: dl.optim.SGD([{"params": p, "learning_rate": 1}]),
    "RMSprop: expected alpha to be between 0 and 1": lambda p: dl.optim.RMSprop(p, alpha=2),
    "SGD: expected l1 to be a finite number": lambda p: dl.optim.SGD([{"params": p, "l1": -1}]),
    "expected ema_decay to be at least 0 and below 1": lambda p: dl.optim.Adam(p, ema_decay=1),
    "expected an option to be l1 or l2 or ema_decay, got 'foreach'": lambda p: dl.optim.SGD(p, foreach=True),
    "for there to be an average": lambda p: dl.optim.SGD(p).averaged().__enter__(),
    "expected amsgrad to be False": lambda p: dl.optim.Adam(p).load_state_dict(
        torch.optim.Adam([torch.ones(1)], amsgrad=True).state_dict()
    ),
    "expected optimizer state for groups of": lambda p: dl.optim.SGD(p).load_state_dict(
        {"state": {}, "param_groups": []}
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes(message):
    with pytest.raises(UsageError, match=message):
        MISTAKES[message]([nn.Parameter(dl.ones(1, device="numpy"))])


def test_a_repeated_step_follows_whatever_changes_between_steps(device):
    def story(lib):
        a, b = (lib.nn.Parameter(lib.tensor(np.float32([1, 2, seed]))) for seed in range(2))
        optimizer = lib.optim.SGD([a, b], lr=0.1, momentum=0.5)
        for step in range(9):
            a.grad = lib.tensor(np.float32([step, 1, 2]))
            b.grad = None if step == 3 else a.grad if step in (0, 6) else a.grad * 2
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
            if step == 5:
                a.data = a.data * 3
            if step == 8:
                optimizer.state.clear()
            optimizer.step()
        return lib.cat([a, b]).detach().numpy()

    np.testing.assert_allclose(story(dl), story(torch), rtol=1e-5)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop"])
def test_a_weight_of_minus_infinity_stays_as_in_pytorch(name, device):
    def stepped(lib):
        logits = lib.nn.Parameter(lib.tensor([0.5, -np.inf, 1.0]))
        optimizer = getattr(lib.optim, name)([logits], lr=0.1)
        logits.softmax(0)[0].backward()
        optimizer.step()
        return logits.tolist()

    assert stepped(dl) == pytest.approx(stepped(torch), rel=1e-5)
