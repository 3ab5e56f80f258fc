"""Each schedule's rates, against PyTorch's schedulers, and through a `fit` that is cut short."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dlcore as dl
from dlcore import nn
from dlcore.errors import UsageError
from dlcore.optim import Constant, Cosine, OneCycle, Plateau, Step, Warmup
from dlcore.optim.schedules import FitProgress, rate_factors
from tests.pytorch import cases, torch

theirs = torch.optim.lr_scheduler

# For 4 epochs of 5 steps.
SCHEDULES = {
    "constant": (Constant(0.5), lambda o: theirs.ConstantLR(o, 0.5, 100)),
    "step by epochs": (Step(epochs=2, factor=0.1), lambda o: theirs.StepLR(o, 10, 0.1)),
    "step by steps": (Step(steps=3, factor=0.5), lambda o: theirs.StepLR(o, 3, 0.5)),
    "cosine": (Cosine(), lambda o: theirs.CosineAnnealingLR(o, 20)),
    "cosine to a floor": (Cosine(0.1), lambda o: theirs.CosineAnnealingLR(o, 20, 0.1)),
    "warm-up": (Warmup(steps=4), lambda o: theirs.LinearLR(o, 1 / 4, 1, 3)),
    "warm-up, then cosine": (
        Warmup(Cosine(), epochs=1),
        lambda o: theirs.SequentialLR(
            o, [theirs.LinearLR(o, 1 / 5, 1, 4), theirs.CosineAnnealingLR(o, 15)], [5]
        ),
    ),
    "a function": (lambda progress: 1 - progress, lambda o: theirs.LinearLR(o, 1, 0, 20)),
}


def their_rates(build, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    scheduler, rates = build(optimizer), []
    for _ in range(steps):
        rates.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    return pytest.approx(rates, rel=1e-9)


@pytest.mark.parametrize(**cases(SCHEDULES))
def test_the_rates_of_pytorch(case):
    schedule, build = case
    assert list(map(rate_factors(schedule, FitProgress(4, 5, [])), range(20))) == their_rates(build, 20)


@pytest.mark.parametrize("steps", [1, 2, 7, 50])
@pytest.mark.parametrize("options", [{}, {"pct_start": 0.15, "div_factor": 10, "final_div_factor": 5}])
def test_one_cycle(steps, options):
    ours = list(map(OneCycle(**options).factors(FitProgress(1, steps, [])), range(steps)))
    assert ours == their_rates(lambda o: theirs.OneCycleLR(o, 1.0, steps, **options), steps)


@given(st.lists(st.integers(0, 6), max_size=20), st.integers(0, 3), st.sampled_from(["loss", "val_accuracy"]))
def test_plateau(values, patience, monitor):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    mode = "min" if monitor == "loss" else "max"
    scheduler = theirs.ReduceLROnPlateau(optimizer, mode, 0.5, patience, 0, "abs", min_lr=0.01, eps=0)
    for value in values:
        scheduler.step(value)
    ours = Plateau(factor=0.5, patience=patience, monitor=monitor, least=0.01)
    assert (
        ours.factors(FitProgress(30, 1, [{monitor: value} for value in values]))(0)
        == scheduler.get_last_lr()[0]
    )


class Interrupt(dl.callbacks.Callback):
    def on_epoch_end(self, trainer, metrics):
        raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (Step(epochs=2, factor=0.1), [1, 1, 0.1, 0.1]),
        (Plateau(patience=0, factor=0.5), [1, 1, 0.5, 0.25]),  # The loss never moves.
        (Warmup(lambda progress: 0.5, epochs=2), [0.5, 1, 0.5, 0.5]),
    ],
)
@pytest.mark.filterwarnings("error")
def test_rates_when_resumed_after_each_epoch(schedule, rates, tmp_path):
    def attempt():
        model = nn.Linear(1, 1, bias=False, device="numpy")
        model.load_state_dict({"weight": [[1.0]]})
        optimizer = dl.optim.SGD(model.parameters(), lr=1)
        trainer = dl.Trainer(model, nn.MSELoss(), optimizer, schedule=schedule, callbacks=[Interrupt()])
        return trainer.fit(
            (np.zeros((4, 1)), np.ones(4)), epochs=4, batch_size=2, run_dir=tmp_path, resume=True
        )

    for _ in rates:
        with pytest.raises(KeyboardInterrupt):
            attempt()
    assert [row["lr"] for row in attempt()] == pytest.approx(rates)


MISTAKES = {
    "OneCycle: expected pct_start": lambda: OneCycle(30),
    "Step: expected epochs or steps to be given, but not both": lambda: Step(epochs=1, steps=1),
    "Warmup: expected epochs or steps": lambda: Warmup(Cosine()),
    "Warmup: expected then to be a function, or a schedule": lambda: Warmup(5, steps=1),
    "Step: expected epochs to be a whole number": lambda: Step(epochs=0.5),
    "Plateau: expected monitor to be one of loss": lambda: Plateau(monitor="x").factors(
        FitProgress(2, 1, [{"loss": 1}])
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes(message):
    with pytest.raises(UsageError, match=message):
        MISTAKES[message]()
