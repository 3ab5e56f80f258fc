"""A run that is stopped and resumed ends as an unbroken one does, and another run is told from it."""

import itertools
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.callbacks import BestWeights, Callback, EarlyStopping
from dlcore.errors import DivergenceError, UsageError
from tests.pytorch import assert_identical, cases
from tests.train.resumable import STEPS_IN_EPOCH, Losses, X, Y, fit, network, new_trainer, outcome

pytestmark = [pytest.mark.usefixtures("reference_device"), pytest.mark.filterwarnings("error::UserWarning")]


def interrupted(run_dir, steps, *callbacks, trainer_options=None, **options):
    trainer = new_trainer(Losses(steps), *callbacks, **trainer_options or {})
    with pytest.raises(KeyboardInterrupt):
        fit(trainer, run_dir, resume=True, **options)
    return trainer


def finished(run_dir, *callbacks, trainer_options=None, **options):
    trainer = new_trainer(Losses(), *callbacks, **trainer_options or {})
    fit(trainer, run_dir, resume=run_dir is not None, **options)
    return trainer


def test_a_run_stopped_after_every_step_ends_bit_identical(device, tmp_path):
    for steps in range(1, 2 * STEPS_IN_EPOCH + 1):
        # The later processes start from other weights, under another seed.
        options = {"trainer_options": {"global_seed": steps - 1}, "epochs": 2}
        interrupted(tmp_path, steps, BestWeights(), EarlyStopping(), **options)
    resumed = finished(tmp_path, BestWeights(), EarlyStopping(), epochs=2)
    assert_identical(outcome(resumed), outcome(finished(None, BestWeights(), EarlyStopping(), epochs=2)))
    assert_identical(dl.load(tmp_path / "model.safetensors").state_dict(), resumed.model.state_dict())


def test_the_live_trainer_resumes_too(tmp_path):
    trainer = interrupted(tmp_path, 7)
    fit(trainer, tmp_path, resume=True)
    assert_identical(outcome(trainer), outcome(finished(None)))


class Spy(nn.Module):
    """Keeps the last batch that it saw, and the last dropout mask."""

    def __init__(self):
        self.net, self.dropout = network(), nn.Dropout(0.5)

    def forward(self, x):
        self.batch, self.mask = x.detach(), self.dropout(dl.ones_like(x))
        return self.net(x * self.mask)


DEVICE_PAIRS = [
    pytest.param(*pair, marks=[pytest.mark.cuda] * ("cuda" in pair))
    for pair in itertools.permutations(["numpy", "cpu", "cuda"], 2)
]


@pytest.mark.parametrize(("writer", "reader"), DEVICE_PAIRS)
def test_a_checkpoint_resumes_on_another_device(writer, reader, tmp_path, monkeypatch):
    def run(device, run_dir, steps):
        monkeypatch.setenv("DLCORE_DEVICE", device)
        trainer = interrupted(run_dir, steps, trainer_options={"build": Spy})
        assert trainer.device == device
        return trainer.model.batch.numpy(), trainer.model.mask.numpy(), trainer.callbacks[0].losses[-1]

    run(writer, tmp_path, 7)
    *draws, loss = run(reader, tmp_path, 8)
    *expected_draws, expected_loss = run(writer, tmp_path / "unbroken", 8)
    assert_identical(draws, expected_draws)
    assert abs(loss - expected_loss) < 1e-4


def test_a_checkpoint_of_format_1_still_resumes(tmp_path):
    """The fixture was written by `interrupted(folder, 7, BestWeights(), EarlyStopping())`."""
    shutil.copytree(Path(__file__).with_name("format1"), tmp_path / "run")
    resumed = finished(tmp_path / "run", BestWeights(), EarlyStopping(), trainer_options={"global_seed": 1})
    unbroken = finished(None, BestWeights(), EarlyStopping())
    assert resumed.callbacks[0].losses == pytest.approx(unbroken.callbacks[0].losses, abs=1e-4)
    assert resumed.history[1]["loss"] == pytest.approx(unbroken.history[1]["loss"], abs=1e-4)


def test_rates_follow_the_schedule_when_resumed_after_each_epoch(tmp_path):
    class Stop(Callback):
        def on_epoch_end(self, trainer, metrics):
            raise KeyboardInterrupt

    def attempt():
        trainer = new_trainer(Stop(), lr=1, schedule=lambda progress: 1 if progress < 0.5 else 0.1)
        return fit(trainer, tmp_path, epochs=4, resume=True)

    for _ in range(4):
        with pytest.raises(KeyboardInterrupt):
            attempt()
    assert [row["lr"] for row in attempt()] == [1, 1, 0.1, 0.1]


def test_a_finished_call_is_not_repeated(tmp_path, capsys):
    first = finished(tmp_path)
    expected, files = outcome(first), sorted(tmp_path.iterdir())
    fit(first, tmp_path, resume=True)
    (tmp_path / "model.safetensors").unlink()  # It comes back.
    for trainer in (first, finished(tmp_path, trainer_options={"global_seed": 1})):
        assert_identical(outcome(trainer), expected)
    assert sorted(tmp_path.iterdir()) == files
    assert capsys.readouterr().err.count("already finished") == 2


@pytest.mark.parametrize("steps", [3, 10, 13])
def test_a_script_with_two_fits_resumes_in_either(steps, tmp_path):
    def script(run_dir, limit):
        trainer = new_trainer(Losses(limit))
        trainer.model[1].freeze()
        fit(trainer, run_dir, epochs=2, resume=True)
        between = trainer.evaluate((X, Y))
        trainer.model.unfreeze()
        trainer.optimizer.param_groups[0]["lr"] /= 2
        fit(trainer, run_dir, epochs=2, resume=True)
        return between, outcome(trainer)

    with pytest.raises(KeyboardInterrupt):
        script(tmp_path, steps)
    resumed = script(tmp_path, None)
    assert len(resumed[1]["history"]) == 4
    assert_identical(resumed, script(tmp_path / "unbroken", None))


def test_what_a_callback_changed_is_restored(tmp_path):
    class Meddling(Callback):
        def on_epoch_end(self, trainer, metrics):
            if len(trainer.history) == 1:
                trainer.model[2].freeze()
                trainer.model[4].p = 0.5
                trainer.optimizer.param_groups[0]["betas"] = 0.5, 0.9
            trainer.optimizer.param_groups[0]["lr"] *= float(dl.rand(1))

    interrupted(tmp_path, 7, Meddling())
    assert_identical(outcome(finished(tmp_path, Meddling())), outcome(finished(None, Meddling())))


def test_state_outside_the_state_dict_is_restored(tmp_path):
    class Counting(nn.Sequential):
        def forward(self, x):
            if self.training:
                self.calls += 1
            return super().forward(x) * self.calls

    def attempt(run_dir, limit):
        dl.manual_seed(0)
        model, temperature = Counting(*network()), nn.Parameter(dl.ones(1))
        model.register_buffer("calls", dl.ones(1), persistent=False)
        optimizer = dl.optim.SGD([*model.parameters(), temperature], lr=0.01, momentum=0.9)
        trainer = dl.Trainer(
            model,
            lambda output, y: nn.functional.cross_entropy(output * temperature, y),
            optimizer,
            callbacks=[Losses(limit)],
        )
        fit(trainer, run_dir, resume=True)
        return outcome(trainer)

    with pytest.raises(KeyboardInterrupt):
        attempt(tmp_path, 7)
    assert_identical(attempt(tmp_path, None), attempt(tmp_path / "unbroken", None))


class Noisy:
    """Draws from all three global generators."""

    def __init__(self):
        self.seen = []

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        noise = random.random(), np.random.rand(), float(dl.rand(1))
        self.seen.append((index, noise))
        return X[index] + sum(noise), Y[index]


def test_a_datasets_own_draws_resume_exactly_and_leave_the_generators_alone(tmp_path):
    before = random.getstate(), np.random.get_state()[1].tolist()
    interrupted(tmp_path, 7, data=Noisy())
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before
    random.random(), np.random.rand()
    assert_identical(outcome(finished(tmp_path, data=Noisy())), outcome(finished(None, data=Noisy())))


def test_a_datasets_own_draws_differ_by_sample_epoch_and_seed():
    def draws(seed):
        data = Noisy()
        fit(new_trainer(seed=seed), data=data, validation=None, shuffle=False, epochs=2)
        return [number for _, noise in data.seen[-2 * len(X) :] for number in noise]

    assert draws(0) == draws(0)
    assert len({*draws(0), *draws(1)}) == 2 * 2 * 3 * len(X)


def test_a_dataset_with_a_generator_of_its_own_resumes_as_not_exact(tmp_path):
    class Private(Noisy):
        def __getitem__(self, index):
            return X[index] + np.random.default_rng().random(), Y[index]

    interrupted(tmp_path, 7, data=Private())
    with pytest.warns(UserWarning, match="not exact: input 0 of the training data has other values"):
        assert len(finished(tmp_path, data=Private()).history) == 3


@pytest.mark.cuda
def test_a_resume_after_tuning_is_not_exact(tmp_path, monkeypatch):
    monkeypatch.setenv("DLCORE_DEVICE", "cuda")
    interrupted(tmp_path, 7)
    monkeypatch.setattr(dl.backends.get_backend("cuda"), "_tuned", {"a pass": {"Im2col": 1.0}})
    with pytest.warns(UserWarning, match="not exact: the result of `dlcore tune` was none"):
        finished(tmp_path)


def test_a_moved_run_resumes_on_a_copy_of_its_data(tmp_path):
    interrupted(tmp_path / "here", 7)
    np.save(tmp_path / "x.npy", np.asfortranarray(X))
    data = np.load(tmp_path / "x.npy", mmap_mode="r"), list(Y)
    resumed = finished((tmp_path / "here").rename(tmp_path / "there"), data=data)
    assert_identical(outcome(resumed), outcome(finished(None)))


def _one_value_changed():
    x = X.copy()
    x[31, 2] += 1
    return x


OTHER_RUNS = {
    "a value": ({"data": (_one_value_changed(), Y)}, {}, "input 0 of the training data was float32"),
    "labels": ({"data": (X, Y[::-1])}, {}, "target 0 of the training data"),
    "fewer samples": ({"data": (X[:40], Y[:40])}, {}, "number of training samples was 50, and is now 40"),
    "split": ({"validation": 0.4}, {}, "validation was 0.2, and is now 0.4"),
    "epochs": ({"epochs": 4}, {}, "epochs was 3, and is now 4"),
    "shuffle": ({"shuffle": False}, {}, "shuffle was True, and is now False"),
    "seed": ({}, {"seed": 5}, "the seed was 0, and is now 5"),
    "width": ({}, {"build": lambda: network(5)}, r"layer '1' was Linear\(4, 4.*is now Linear\(4, 5"),
    "a layer": ({}, {"build": lambda: network().append(nn.ReLU())}, "layer '6' was absent, and is now ReLU"),
}


@pytest.mark.parametrize(**cases(OTHER_RUNS))
def test_another_run_is_refused_by_name_and_nothing_changes(case, tmp_path):
    arguments, options, message = case
    interrupted(tmp_path, 7)
    trainer, files = new_trainer(**options), {path: path.read_bytes() for path in tmp_path.glob("check*")}
    before = outcome(trainer)
    with pytest.raises(UsageError, match=message):
        fit(trainer, tmp_path, resume=True, **arguments)
    assert_identical(outcome(trainer), before)
    assert {path: path.read_bytes() for path in tmp_path.glob("check*")} == files


def test_the_batch_size_is_the_runs_unless_another_is_asked_for(tmp_path):
    class Counted(Noisy):
        def __getitem__(self, index):
            self.seen.append(index)
            return X[index], Y[index]

    options, data = {"epochs": 1, "validation": None}, Counted()
    interrupted(tmp_path, 1, data=data, **options)
    seen = data.seen[-8:]
    interrupted(tmp_path, 2, data=data, batch_size=None, **options)
    seen += data.seen[-8:]
    with pytest.warns(UserWarning, match="not exact: batch_size was 8, and is now 3"):
        trainer = finished(tmp_path, data=data, batch_size=3, **options)
    assert sorted(seen + data.seen[-34:]) == list(range(50))
    assert len(trainer.callbacks[0].losses) == 2 + 11  # The lone last sample joins a batch.


def test_an_error_keeps_the_steps_before_it(device, tmp_path):
    class Flaky(Noisy):
        is_broken = False

        def __getitem__(self, index):
            return X[index] * (np.nan if self.is_broken and index == 16 else 1), Y[index]

    class Breaking(Callback):
        def on_epoch_end(self, trainer, metrics):
            data.is_broken = True

    data, options = Flaky(), {"shuffle": False, "validation": None, "batch_size": 8}
    with pytest.raises(DivergenceError, match=r"at step 10, .* sample 16 of the data"):
        fit(new_trainer(Breaking()), tmp_path, data, **options)
    resumed, unbroken = new_trainer(), new_trainer()
    fit(resumed, tmp_path, Flaky(), resume=True, **options)
    fit(unbroken, None, Flaky(), **options)
    assert_identical(outcome(resumed), outcome(unbroken))


def test_a_new_rate_takes_effect_and_is_reported(tmp_path):
    interrupted(tmp_path, 7)
    with pytest.warns(UserWarning, match=r"not exact: lr of parameter group 0 was 0.01, and is now 0.002"):
        trainer = finished(tmp_path, trainer_options={"lr": 0.002})
    assert trainer.optimizer.param_groups[0]["lr"] == 0.002


def test_a_missing_callback_is_reported(tmp_path):
    interrupted(tmp_path, 7, EarlyStopping())
    with pytest.warns(UserWarning, match="not exact: the callback EarlyStopping is missing"):
        finished(tmp_path)


@pytest.mark.parametrize(
    ("trainer_options", "fit_options", "named"),
    [
        ({"lr": 0.5}, {}, "lr of parameter group 0 was 0.01, and is now 0.5"),
        ({"clip_norm": 1}, {}, "clip_norm was None"),
        ({"schedule": None}, {}, "the schedule was OneCycle"),
        ({}, {"batch_size": 4}, "batch_size was 8"),
    ],
)
def test_a_finished_run_is_never_passed_off_as_one_with_other_settings(
    trainer_options, fit_options, named, tmp_path
):
    finished(tmp_path)
    trainer = new_trainer(**trainer_options)
    with pytest.raises(UsageError, match=f"already finished.*{named}.*another run_dir"):
        fit(trainer, tmp_path, resume=True, **fit_options)
    assert not trainer.history


def test_a_script_with_work_left_goes_past_a_finished_fit_with_other_settings(tmp_path):
    first = new_trainer(Losses(20))
    fit(first, tmp_path)
    with pytest.raises(KeyboardInterrupt):
        fit(first, tmp_path, epochs=2)
    again = new_trainer(Losses())
    with pytest.warns(UserWarning, match="already finished.*batch_size was 8, and is now 4"):
        assert len(fit(again, tmp_path, resume=True, batch_size=4)) == 3


def test_a_groups_own_keys_follow_the_script_that_resumes(tmp_path):
    def with_keys(*callbacks, **keys):
        trainer = new_trainer(*callbacks)
        trainer.optimizer.param_groups[0].update(keys)
        return trainer

    with pytest.raises(KeyboardInterrupt):
        fit(with_keys(Losses(7), lr_scale=0.5, depth=1), tmp_path)
    trainer = with_keys(Losses(), lr_scale=0.25, name="all")
    with pytest.warns(UserWarning, match="lr_scale of parameter group 0 was 0.5, and is now 0.25"):
        fit(trainer, tmp_path, resume=True)
    assert trainer.optimizer.param_groups[0].items() >= {("lr_scale", 0.25), ("name", "all"), ("depth", 1)}


class Changing(Callback):
    """Calls `at_start(trainer)` in `on_fit_begin`, and `later(trainer)` after the first epoch."""

    def __init__(self, later, at_start=lambda trainer: None):
        self.later, self.at_start = later, at_start

    def on_fit_begin(self, trainer):
        self.at_start(trainer)

    def on_epoch_end(self, trainer, metrics):
        if len(trainer.history) == 1:
            self.later(trainer)


class Scheduling(Callback):
    def on_fit_begin(self, trainer):
        self.scheduler = dl.optim.lr_scheduler.LambdaLR(trainer.optimizer, lambda epoch: 0.5**epoch)

    def on_epoch_end(self, trainer, metrics):
        self.scheduler.step()

    def state_dict(self):
        return self.scheduler.state_dict()

    def load_state_dict(self, state):
        self.scheduler.load_state_dict(state)


CHANGES = {
    "unfreezing": lambda: Changing(lambda t: t.model[1].unfreeze(), lambda t: t.model[1].freeze()),
    "clipping": lambda: Changing(lambda t: setattr(t, "clip_norm", 0.01)),
    "label smoothing": lambda: Changing(lambda t: setattr(t.loss, "label_smoothing", 0.5)),
    "a NumPy number": lambda: Changing(lambda t: setattr(t.model[4], "p", np.float64(0.6))),
    "a scheduler": Scheduling,
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(**cases(CHANGES))
def test_what_a_callback_has_changed_survives_a_resume(case, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        fit(new_trainer(Losses(7), case()), tmp_path)
    fit(resumed := new_trainer(Losses(), case()), tmp_path, resume=True)
    fit(unbroken := new_trainer(Losses(), case()))
    assert_identical(outcome(resumed), outcome(unbroken))


def test_a_schedule_that_a_callback_set_is_named_as_lost(tmp_path):
    switch = Changing(lambda trainer: setattr(trainer, "schedule", dl.optim.Cosine()))
    with pytest.raises(KeyboardInterrupt):
        fit(new_trainer(Losses(7), switch), tmp_path)
    with pytest.warns(UserWarning, match="not exact: the schedule was Cosine.*load_state_dict"):
        fit(new_trainer(Losses(), switch), tmp_path, resume=True)


def test_other_class_weights_are_named_and_take_effect(tmp_path):
    def weighted(weight, *callbacks):
        trainer = new_trainer(*callbacks)
        trainer.loss = nn.CrossEntropyLoss([1, weight, 1])
        return trainer

    with pytest.raises(KeyboardInterrupt):
        fit(weighted(1, Losses(7)), tmp_path)
    with pytest.warns(UserWarning, match=r"the weighting of the loss was .*is now .*9\.0"):
        fit(trainer := weighted(9, Losses()), tmp_path, resume=True)
    assert trainer.loss.weight.tolist() == [1, 9, 1]
    with pytest.raises(UsageError, match=r"already finished.*the weighting of the loss"):
        fit(weighted(2, Losses()), tmp_path, resume=True)
