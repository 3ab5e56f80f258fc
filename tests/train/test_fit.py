"""`fit` and `evaluate`: batches, history, validation, schedules, seeds and forms of data."""

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.data.splits import batch_bounds, split_indices
from dlcore.errors import UsageError
from tests.pytorch import assert_close, assert_identical, assert_same_state, cases, normal, positive, torch
from tests.train.runs import Pair, X, Y, built_in, everything, new_trainer

pytestmark = pytest.mark.usefixtures("device")


class Spy(nn.Linear):
    """Notes the samples of each batch, which `numbered` puts in the first column."""

    def __init__(self):
        super().__init__(4, 3)
        self.batches = {True: [], False: []}

    def forward(self, x):
        self.batches[self.training].append(x.numpy()[:, 0].astype(int).tolist())
        return super().forward(x * 0)


def numbered(count):
    return np.arange(count * 1.0)[:, None] * np.ones(4), np.arange(count) * 3 // count


def batches_seen(fits=(2,), seed=None, **options):
    trainer = new_trainer(lambda lib: Spy(), seed=seed)
    for epochs in fits:
        trainer.fit(numbered(15), epochs=epochs, batch_size=8, **options)
    return trainer.model.batches


def test_each_epoch_is_a_new_shuffle_with_a_short_last_batch():
    a, b, c, d = batches_seen()[True]
    assert [len(a), len(b)] == [8, 7]
    assert sorted(a + b) == sorted(c + d) == list(range(15)) and a + b != c + d
    assert batches_seen(shuffle=False)[True] == [list(range(8)), list(range(8, 15))] * 2


def test_a_second_fit_goes_on_with_the_draws_and_the_split():
    assert batches_seen([1, 1], validation=0.2) == batches_seen([2], validation=0.2)


def test_a_trainers_own_seed_replaces_the_global_one():
    assert batches_seen(seed=0) == batches_seen() != batches_seen(seed=1)


def test_validation_on_sorted_data_is_stratified_and_never_trained_on():
    seen = batches_seen([1], validation=0.2)
    (held,), trained = seen[False], [sample for batch in seen[True] for sample in batch]
    assert [sample // 5 for sample in held] == [0, 1, 2]
    assert sorted(held + trained) == list(range(15))


def test_splits_keep_class_shares_and_rare_classes():
    labels = np.repeat([0, 1, 2], [80, 19, 1])
    kept, held = split_indices(labels, 0.2, seed=0)
    assert np.bincount(labels[held]).tolist() == [16, 4] and 99 in kept
    assert list(held) != list(split_indices(labels, 0.2, seed=1)[1])


def test_a_lone_last_sample_joins_the_batch_before_it_for_batch_norm():
    trainer = new_trainer()
    trainer.fit((X[:5], Y[:5]), epochs=1, batch_size=2)
    assert trainer.model[1].num_batches_tracked.item() == 2
    assert batch_bounds(5, 2, join_lone_sample=True) == [(0, 2), (2, 5)]
    assert batch_bounds(5, 2, join_lone_sample=False) == [(0, 2), (2, 4), (4, 5)]


def test_history_and_the_one_cycle_schedule_follow_pytorch():
    pair = Pair(built_in)
    pair.ours.schedule = dl.optim.OneCycle()
    history = pair.ours.fit((X, Y), epochs=3, batch_size=5, validation=(X[::-1], Y), shuffle=False)
    theirs = pair.theirs
    schedule = torch.optim.lr_scheduler.OneCycleLR(theirs.optimizer, 0.1, 6, cycle_momentum=False)
    for row in history:
        total = 0.0
        for part in (slice(5), slice(5, 8)):
            total += float(theirs.step(X[part], Y[part])) * len(Y[part])
            rate = schedule.get_last_lr()[0]
            schedule.step()
        outputs, loss = theirs.evaluate(X[::-1], Y)
        expected = {"loss": total / 8, "val_loss": float(loss), "lr": rate}
        expected["val_accuracy"] = np.mean(outputs.numpy().argmax(1) == Y)
        assert list(row) == ["loss", "accuracy", "val_loss", "val_accuracy", "lr", "seconds"]
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=2e-5)
    assert_same_state(pair.ours.model, theirs.model)


def test_a_schedule_starts_again_in_each_fit_and_history_goes_on():
    trainer = new_trainer(schedule=lambda progress: 1 if progress < 0.5 else 0.1)
    trainer.fit((X, Y), epochs=4)
    history = trainer.fit((X, Y), epochs=2)
    assert [row["lr"] for row in history] == pytest.approx([0.1, 0.1, 0.01, 0.01, 0.1, 0.01])
    assert history == trainer.history and trainer.optimizer.param_groups[0]["lr"] == 0.1


def test_training_learns_and_reports_on_standard_error(capsys):
    x = normal(64, 4)
    history = new_trainer().fit((x, x[:, :3].argmax(1)), epochs=12, batch_size=8)
    assert history[-1]["accuracy"] > 0.7 and history[-1]["loss"] < history[0]["loss"]
    printed = capsys.readouterr()
    assert printed.out == "" and printed.err.splitlines()[-1].startswith("epoch 12/12  loss ")


def test_fit_trains_a_model_in_evaluation_mode_and_puts_the_mode_back():
    trainer = new_trainer()
    trainer.model.eval()
    trainer.fit((X, Y), epochs=1)
    assert trainer.model[1].num_batches_tracked.item() == 1
    assert not any(module.training for module in trainer.model.modules())


def test_evaluate_weighs_batches_as_the_loss_weighs_samples():
    trainer, labels = new_trainer(), np.append(Y[1:], -100)
    trainer.loss = nn.CrossEntropyLoss(positive(3))
    outputs = trainer.model.predict(X)
    expected = {
        "loss": trainer.loss(dl.tensor(outputs), labels).item(),
        "accuracy": np.mean((outputs.argmax(1) == labels)[:-1]),
    }
    assert trainer.evaluate((X, labels), batch_size=5) == pytest.approx(expected, rel=2e-5)


def test_soft_targets_have_an_accuracy_and_regression_has_none():
    trainer, one_hot = new_trainer(), np.eye(3)[Y]
    assert trainer.evaluate((X, one_hot)) == pytest.approx(trainer.evaluate((X, Y)))
    trainer.loss = nn.MSELoss()
    assert list(trainer.fit((X, one_hot), epochs=1)[0]) == ["loss", "lr", "seconds"]


class Reusing:
    """A dataset that hands out the same array each time."""

    sample = np.zeros(4)

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        self.sample[:] = X[index]
        return self.sample, int(Y[index])


def memory_map(folder):
    np.save(folder / "x.npy", X)
    return np.load(folder / "x.npy", mmap_mode="r"), Y


FORMS = {
    "memory map": memory_map,
    "column-major": lambda _: (np.asfortranarray(X), Y),
    "lists": lambda _: (X.tolist(), Y.tolist()),
    "a list of two arrays": lambda _: [X, Y],
    "tensors": lambda _: (dl.tensor(X), dl.tensor(Y)),
    "a list of samples": lambda _: list(zip(X, Y, strict=True)),
    "a dataset": lambda _: Reusing(),
    "a PyTorch dataset": lambda _: torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y)),
}


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(**cases(FORMS))
def test_every_form_of_data_trains_alike(case, shuffle, tmp_path):
    trainer, expected = new_trainer(), new_trainer()
    for run, data in ((trainer, case(tmp_path)), (expected, (X, Y))):
        run.fit(data, epochs=2, validation=0.375 * shuffle, shuffle=shuffle)
    assert_identical(everything(trainer), everything(expected))


def test_arrays_changed_between_fits_are_read_again():
    trainer, expected, x, y = new_trainer(), new_trainer(), X.copy(), Y.copy()
    for _ in range(2):
        trainer.fit((x, y), epochs=1)
        expected.fit((x.copy(), y.copy()), epochs=1)
        x *= -2
        y[:] = y[::-1].copy()
    assert_identical(everything(trainer), everything(expected))


def test_standardize_is_fitted_once_on_the_training_part():
    x, y = normal(10, 4) + np.float32([0, 1e4, 0, 0]), np.arange(10) % 2
    x[:, 3] = 0.1
    trainer = new_trainer(lambda lib: nn.Sequential(nn.Standardize(), nn.Linear(4, 3)))
    trainer.fit((x, y), epochs=1, validation=0.2)
    trainer.fit((x * 2, y), epochs=1)
    layer, training = trainer.model[0], x[split_indices(y, 0.2, seed=0)[0]].astype(float)
    assert_close(layer.mean.numpy() / training.mean(0), np.ones(4))
    assert_close(layer.std, np.append(training.std(0)[:3], 1))
    assert layer.predict(x)[:, 3].tolist() == [0] * 10
    assert_close(layer.predict(x + 1)[:, 3], np.ones(10))


def test_a_parameter_that_the_optimizer_lacks_is_named():
    trainer = new_trainer()
    trainer.optimizer = dl.optim.SGD(trainer.model[:2].parameters())
    with pytest.warns(UserWarning, match=r"will not change: 4\.weight, 4\.bias\."):
        trainer.step(X, Y)


def test_the_device_argument_moves_the_model_and_the_loss(device):
    model = nn.Linear(4, 3, device="numpy")
    loss = nn.CrossEntropyLoss(dl.ones(3, device="numpy"))
    trainer = dl.Trainer(model, loss, dl.optim.SGD(model.parameters()), device=device)
    assert trainer.step(X, Y).device == trainer.device == model.weight.device == dl.ones(1).device


def _stepping_with(**attributes):
    def action(trainer):
        vars(trainer).update(attributes)
        trainer.fit((X, Y), epochs=1)

    return action


MISTAKES = {
    "epochs to be a whole number of at least 1, got 0": lambda t: t.fit((X, Y), epochs=0),
    "a batch_size of at least 1, got 2.5": lambda t: t.fit((X, Y), epochs=1, batch_size=2.5),
    "validation to be data, or a fraction below 1, got 20": lambda t: t.fit((X, Y), epochs=1, validation=20),
    "a pair of arrays .*, got ndarray": lambda t: t.fit(X, epochs=1),
    "a pair of arrays .*, got DataLoader": lambda t: t.fit(torch.utils.data.DataLoader([]), epochs=1),
    r"same number of samples .* \(8, 4\) and shape \(7,\)": lambda t: t.fit((X, Y[1:]), epochs=1),
    r"same number of samples .* \(8, 4\) and NoneType": lambda t: t.step(X, None),
    "at least one sample": lambda t: t.evaluate((X[:0], Y[:0])),
    "an array of real numbers, got dtype <U": lambda t: t.fit((X, Y.astype(str)), epochs=1),
    "samples with the shapes": lambda t: t.evaluate([(X[0], 0), (X[0], 0), (X[1, :3], 0)]),
    "the loss function to return a tensor, got float": _stepping_with(loss=lambda output, target: 1.0),
    r"one number, the batch mean, got shape \(8, 3\)": _stepping_with(loss=lambda output, target: output),
    "the schedule's factor to be a finite number": _stepping_with(schedule=lambda progress: -1),
    "is the whole model frozen": lambda t: t.model.freeze() and t.step(X, Y),
    "loss to be a function, or an instance": lambda t: dl.Trainer(t.model, nn.MSELoss, t.optimizer),
    "model to be a dlcore.nn.Module": lambda t: dl.Trainer(torch.nn.ReLU(), t.loss, t.optimizer),
    "clip_norm to be above 0": lambda t: dl.Trainer(t.model, t.loss, t.optimizer, clip_norm=0),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_change_nothing(message):
    trainer = new_trainer()
    before = everything(trainer)
    with pytest.raises(UsageError, match=message):
        MISTAKES[message](trainer)
    assert_identical(everything(trainer), before)
