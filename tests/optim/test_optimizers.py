"""Update rules, their state and their schedule, against PyTorch."""

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.errors import UsageError
from dlcore.optim.schedules import rate_factor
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


@pytest.mark.parametrize("steps", [1, 2, 7, 50])
@pytest.mark.parametrize("options", [{}, {"pct_start": 0.15, "div_factor": 10, "final_div_factor": 5}])
def test_one_cycle_gives_the_rates_of_pytorch(steps, options):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    theirs = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.0, steps, **options)
    for step in range(steps):
        expected = theirs.get_last_lr()[0]
        assert rate_factor(dl.optim.OneCycle(**options), step, steps) == pytest.approx(expected, rel=1e-9)
        optimizer.step()
        theirs.step()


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
    "OneCycle: expected pct_start": lambda p: dl.optim.OneCycle(30),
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
