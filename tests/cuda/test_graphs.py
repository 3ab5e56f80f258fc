"""A step that repeats is one CUDA graph, and gives the very bits that plain launches give."""

import math
import warnings
from collections import Counter

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.backends.cuda.backend import CudaBackend
from dlcore.backends.cuda.lowering.planner import plan_program
from dlcore.backends.cuda.runtime import arena, executable, graphs
from dlcore.errors import DeviceError, DivergenceError
from dlcore.nn.tree import placement_of
from tests.compiler.test_compile import gan, gan_batch, gan_step
from tests.pytorch import assert_identical, normal
from tests.train.runs import X, Y, built_in, everything, new_trainer, subclassed

pytestmark = pytest.mark.cuda

WARM_UP = 5


def steps(trainer, count=WARM_UP, size=8):
    """Each on another batch. The losses are read only after the last."""
    losses = [trainer.step(X[:size] * (1 + number), Y[:size]) for number in range(count)]
    return [float(loss) for loss in losses]


def work(recorder):
    counts = Counter(request.method for request in recorder.requests)
    return {name: count for name, count in counts.items() if name not in ("current", "addresses", "carve")}


def plainly(monkeypatch, story):
    with monkeypatch.context() as patch:
        patch.setattr(graphs, "_RUNS_BEFORE_CAPTURE", math.inf)
        return story()


@pytest.mark.parametrize("build", [built_in, subclassed])
def test_a_steady_step_is_one_graph_launch(recorder, build):
    trainer = new_trainer(build)
    for _ in range(WARM_UP):
        loss = trainer.step(X, Y)
    recorder.requests.clear()
    for _ in range(10):
        loss = trainer.step(X, Y)
    # The numbers and the batch go up together, and the loss is copied to memory of its own on the device.
    assert work(recorder) == {"send": 10, "replay": 10, "copy": 10}
    assert float(loss) > 0


@pytest.mark.parametrize("build", [built_in, subclassed])
def test_evaluate_and_predict_are_graphs_too(recorder, build):
    trainer, data = new_trainer(build), (np.tile(X, (WARM_UP, 1)), np.tile(Y, WARM_UP))
    for run in (lambda: trainer.evaluate(data, 8), lambda: trainer.model.predict(data[0], 8).tolist()):
        first = run()
        recorder.requests.clear()
        assert run() == first
        assert (recorder.count("replay"), recorder.count("launch"), recorder.count("gemm")) == (WARM_UP, 0, 0)


def change_rate(trainer):
    trainer.optimizer.param_groups[0]["lr"] = 0.003


def load_weights(trainer):
    trainer.model.load_state_dict({key: 2 * value for key, value in trainer.model.state_dict().items()})


def hold_weights(trainer):
    trainer.held = [parameter.detach().clone() for parameter in trainer.model.parameters()]


def grow_the_arena(trainer):
    trainer.model.predict(normal(1 << 16, 4), 1 << 16)


def fail_a_step(trainer):
    with pytest.raises(DivergenceError, match="sample 0 of the batch has NaN"):
        float(trainer.step(X * np.nan, Y))


def change_batch_size(trainer):
    steps(trainer, size=6)


def drop_half(trainer):
    trainer.model[3].p = 0.5


@pytest.mark.parametrize("build", [built_in, subclassed])
@pytest.mark.parametrize(
    "change",
    [change_rate, load_weights, hold_weights, grow_the_arena, fail_a_step, change_batch_size, drop_half],
)
def test_replays_equal_plain_launches_after_a_change(recorder, monkeypatch, build, change):
    def story():
        trainer = new_trainer(build)
        losses = steps(trainer)
        change(trainer)
        losses += steps(trainer, 7)
        recorder.requests.clear()
        losses += steps(trainer, 1)
        held = [tensor.numpy() for tensor in getattr(trainer, "held", [])]
        return everything(trainer) | {"losses": losses, "held": held}

    replayed = story()
    assert (recorder.count("replay"), recorder.count("launch")) == (1, 0)
    assert_identical(replayed, plainly(monkeypatch, story))
    assert recorder.count("replay") == 0


def test_inputs_that_move_at_every_step_are_copied_to_the_graph(recorder, monkeypatch):
    class Noisy(nn.Sequential):
        def forward(self, x):
            made.append(dl.tensor(np.full(4, len(made) / 10)))
            made.append(self[0].weight.detach().clone())  # So the update has to go to a new buffer.
            return super().forward(x + made[-2])

    def story():
        made.clear()
        trainer = new_trainer(lambda lib: Noisy(*built_in(lib)))
        steps(trainer)
        recorder.requests.clear()
        return {"losses": steps(trainer), "made": [tensor.numpy() for tensor in made]} | everything(trainer)

    made = []
    replayed = story()
    assert (recorder.count("replay"), recorder.count("capture")) == (WARM_UP, 0)
    assert_identical(replayed, plainly(monkeypatch, story))


def test_graphs_that_do_not_last_are_captured_ever_more_rarely(recorder):
    trainer = new_trainer()
    for _ in range(12):
        load_weights(trainer)
        steps(trainer, 4)
    assert recorder.count("capture") == 1


def test_the_number_of_graphs_is_bounded(recorder, monkeypatch):
    monkeypatch.setattr(arena, "MAX_GRAPHS", 2)
    trainer = new_trainer()
    for size in (8, 7, 6, 5):
        steps(trainer, 4, size)
    assert recorder.count("capture") == 4
    assert len(placement_of(trainer.model)[0]._queue.arena.graphs) == 2


def test_eager_operations_get_no_graph(recorder):
    model, x = built_in(dl), dl.tensor(X)
    for _ in range(WARM_UP):
        model(x).sum().backward()
    assert recorder.count("launch") and not recorder.count("capture")


def refuse(capture, calls):
    raise DeviceError("it could not be captured")


def read_meanwhile(capture, calls):
    """As a library might that waits for the device."""
    return capture([*calls, capture.__self__.synchronize])


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (refuse, "could not be captured"),
        (read_meanwhile, "could not be captured"),
        (lambda capture, calls: capture(calls[1:]), "did not give what plain launches give"),
        (lambda capture, calls: capture([*calls, *calls]), "did not give what plain launches give"),
    ],
    ids=["refused", "waits", "lacks a launch", "runs twice"],
)
def test_training_goes_on_without_a_bad_graph_and_says_so_once(recorder, monkeypatch, fault, reason):
    def story():
        trainer = new_trainer()
        return {"losses": steps(trainer, 8) + steps(trainer, 8, size=6)} | everything(trainer)

    capture = recorder._device.capture
    recorder.capture = lambda calls: fault(capture, calls)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        got = story()
    assert (
        len(said) == 1 and "without a CUDA graph" in str(said[0].message) and reason in str(said[0].message)
    )
    assert recorder.count("replay") <= 2, "only the trials"
    assert_identical(got, plainly(monkeypatch, story))


def test_other_kinds_of_step_run_once_a_step_and_outside_graphs(recorder, monkeypatch):
    class Exchange:
        arguments = ()

    def bind(self, program):
        plan = plan_program(program)
        if len(program.writes) > 5:
            plan.steps.insert(len(plan.steps) // 2, Exchange())
        return executable.BoundProgram(program, plan, self._queue)

    runs, expected = [], steps(new_trainer(), 8)
    executable.caller.register(Exchange, lambda step, device: runs.append)
    monkeypatch.setattr(CudaBackend, "bind", bind)
    recorder.requests.clear()
    assert steps(new_trainer(), 8) == expected
    assert (len(runs), recorder.count("capture")) == (8, 2)


def test_a_compiled_gan_step_is_one_graph_launch(recorder, monkeypatch):
    def story():
        dl.manual_seed(0)
        models = gan(dl)
        step, batches = dl.compile(gan_step(dl, *models)), [gan_batch(dl, seed) for seed in range(12)]
        for batch in batches:
            recorder.requests.clear()  # They hold the outputs.
            losses = step(*batch)
        return work(recorder), models.state_dict() | {name: loss.numpy() for name, loss in losses.items()}

    counts, state = story()
    # Three inputs are copied in, and two losses out. The gradients are written where they stay.
    assert counts == {"send": 1, "replay": 1, "copy": 5}
    assert_identical(state, plainly(monkeypatch, story)[1])


def test_a_gradient_that_is_kept_survives_the_next_replay(recorder):
    models = gan(dl)
    step, weight = dl.compile(gan_step(dl, *models)), models[0][0].weight
    batches = [gan_batch(dl, seed) for seed in range(12)]
    for batch in batches[:9]:
        recorder.requests.clear()
        step(*batch)
    assert recorder.count("replay")
    kept, values = weight.grad, weight.grad.numpy()
    for batch in batches[9:]:
        step(*batch)
    assert_identical(kept.numpy(), values)
    assert not np.array_equal(weight.grad.numpy(), values)
