"""Another thread, a signal handler or Ctrl-C may come at any point of a step, and finds a whole model."""

import gc
import itertools
import signal
import sys
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from inspect import CO_GENERATOR

import numpy as np
import pytest

import dlcore as dl
from dlcore.compiler import claims
from tests.pytorch import assert_identical, cases
from tests.train.runs import X, Y, built_in, everything, new_trainer, subclassed
from tests.train.test_never_stale import rebind_buffer, with_forward

pytestmark = pytest.mark.usefixtures("ctrl_c")
FINALIZE = weakref.finalize.__call__.__code__
PATIENCE = 60  # seconds, after which a wait is taken for a deadlock


def is_in_finaliser(frame):
    callers = (caller.f_code for caller, _ in traceback.walk_stack(frame))
    return any(
        code.co_name in ("__del__", "remove") or code is FINALIZE for code in itertools.islice(callers, 3)
    )


def at_point(point, action, work):
    """Runs `work`, and `action` at one of the points where Python handles signals and switches threads.

    Those are the start of a function and the return from a native one, but not in finalisers, which swallow
    exceptions. If `work` has too few, `action` follows it. Returns how many it has met.
    """
    met, actions = itertools.count(), [action]

    def profile(frame, event, argument):
        may_finalise = frame.f_code.co_flags & CO_GENERATOR or is_in_finaliser(frame)
        if event in ("call", "c_return") and not may_finalise and next(met) == point:
            actions.pop()()

    gc.disable()
    sys.setprofile(profile)
    try:
        work()
    finally:
        sys.setprofile(None)
        gc.enable()
    if actions:
        action()
    return next(met)


def points_of(work, most):
    """Up to `most` points, spread over a call of `work`, and closer together at its end."""
    count = at_point(-1, lambda: None, work)
    return sorted({*range(0, count, count // most + 1), *range(max(count - 2 * most, 0), count, 3)})


class OwnStep(dl.optim.Optimizer):
    @dl.no_grad()
    def step(self):
        for param in self.parameters():
            param.sub_(param.grad, alpha=0.1)


def with_dropout(build):
    trainer = new_trainer(build)
    trainer.model[3].p = 0.5
    return trainer


def with_own_step():
    trainer = with_dropout(built_in)
    trainer.optimizer = OwnStep(trainer.model.parameters(), {})
    return trainer


def rebinding():
    trainer = new_trainer(with_forward(rebind_buffer))
    trainer.model.b.freeze()
    return trainer


TRAINERS = {
    "built in": partial(with_dropout, built_in),
    "own forward": partial(with_dropout, subclassed),
    "own step": with_own_step,
    "a rebound buffer": rebinding,
}
READERS = {
    "predict": lambda trainer: trainer.model.predict(X, batch_size=5),
    "state_dict": lambda trainer: trainer.model.state_dict(),
    "a layer's state_dict": lambda trainer: list(trainer.model.children())[1].state_dict(),
    "the optimizer's state_dict": lambda trainer: trainer.optimizer.state_dict(),
    "evaluate": lambda trainer: trainer.evaluate((X, Y)),
}


def warm_twins(make):
    """A trainer to disturb, its step, and a twin that has taken as many steps."""
    trainer, twin = make(), make()
    for _ in range(3):
        trainer.step(X, Y), twin.step(X, Y)
    return trainer, partial(trainer.step, X, Y), twin


def is_identical(found, expected):
    try:
        assert_identical(found, expected)
    except AssertionError:
        return False
    return True


class Other:
    """A second thread. `start` returns once its work has ended, or is waiting for its turn."""

    def __init__(self, monkeypatch):
        self._is_idle, wait = threading.Event(), claims._wait_until_released
        monkeypatch.setattr(claims, "_wait_until_released", lambda *args: (self._is_idle.set(), wait(*args)))
        self.pool, self._future = ThreadPoolExecutor(1), None

    def start(self, work, *arguments):
        self._is_idle.clear()
        self._future = self.pool.submit(work, *arguments)
        self._future.add_done_callback(lambda _: self._is_idle.set())
        assert self._is_idle.wait(PATIENCE)

    def is_done(self):
        return self._future.done()

    def result(self):
        self.pool.submit(int).result(PATIENCE)
        return self._future.result()


@pytest.fixture
def other(monkeypatch, reference_device):
    thread = Other(monkeypatch)
    yield thread
    thread.pool.shutdown(wait=False)


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
@pytest.mark.parametrize(**cases(TRAINERS))
def test_a_reader_that_comes_during_a_step_sees_a_finished_one(case, read, other):
    trainer, step, twin = warm_twins(case)
    points = points_of(step, 20)
    twin.step(X, Y)
    for point in points:
        before = read(twin)
        twin.step(X, Y)
        at_point(point, partial(other.start, read, trainer), step)
        assert is_identical(other.result(), before) or is_identical(other.result(), read(twin))
        assert_identical(read(trainer), read(twin))
    assert_identical(everything(trainer), everything(twin))


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_a_step_that_comes_during_a_read_waits_for_it(read, other):
    trainer, step, twin = warm_twins(TRAINERS["own forward"])
    found = []
    read(trainer)
    for point in points_of(partial(read, trainer), 20):
        before = read(twin)
        twin.step(X, Y)
        at_point(point, partial(other.start, step), lambda: found.append(read(trainer)))
        other.result()
        assert is_identical(found[-1], before) or is_identical(found[-1], read(twin))
        assert_identical(read(trainer), read(twin))


def step_by_hand(trainer):
    for param in trainer.model.parameters():
        param.grad = dl.ones_like(param)
    return trainer.optimizer.step


def load_doubled(trainer):
    return partial(trainer.model.load_state_dict, {k: v * 2 for k, v in trainer.model.state_dict().items()})


@pytest.mark.parametrize("prepare", [step_by_hand, load_doubled])
def test_other_writers_are_whole_too(prepare, other):
    model = (trainer := new_trainer()).model
    prepare(trainer)(), prepare(trainer)()
    for point in points_of(prepare(trainer), 12):
        before = model.state_dict()
        at_point(point, partial(other.start, model.state_dict), prepare(trainer))
        assert is_identical(other.result(), before) or is_identical(other.result(), model.state_dict())


def during_forward(trainer, action):
    """Takes a step that calls `action` once, when batch norm's writes are pending."""
    actions = [action]
    trainer.model[2].forward = lambda x: (actions and actions.pop()(), x.tanh())[1]
    trainer.step(X, Y)


def test_models_that_share_nothing_do_not_wait_for_each_other(other):
    def train_another():
        other.start(new_trainer().step, X, Y)
        assert other.is_done()

    during_forward(new_trainer(), train_another)


def test_forward_may_read_its_model_while_a_reader_waits(other):
    trainer = new_trainer()
    during_forward(trainer, lambda: (other.start(trainer.model.state_dict), trainer.model[0].predict(X)))
    assert_identical(other.result(), trainer.model.state_dict())


def test_two_steps_that_read_each_others_models_both_end(reference_device):
    trainers, both_inside = (new_trainer(), new_trainer()), threading.Barrier(2, timeout=PATIENCE)

    def train(own, others):
        during_forward(own, lambda: (both_inside.wait(), others.model[0].state_dict()))

    with ThreadPoolExecutor(2) as pool:
        for future in [pool.submit(train, *trainers), pool.submit(train, *trainers[::-1])]:
            future.result(PATIENCE)


def test_reading_one_tensor_from_another_thread_leaves_the_step_alone(other):
    trainer, twin = new_trainer(), new_trainer()
    during_forward(trainer, lambda: other.start(trainer.model[1].running_mean.numpy))
    with pytest.raises(dl.Error, match="another thread"):
        other.result()
    twin.step(X, Y)
    assert_identical(everything(trainer), everything(twin))


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(**cases(TRAINERS))
def test_ctrl_c_leaves_a_whole_step_or_none(case, device):
    trainer, step, twin = warm_twins(case)
    points = points_of(step, 40)
    twin.step(X, Y)
    for point in points:
        with pytest.raises(KeyboardInterrupt):
            at_point(point, press_ctrl_c, step)
        if not is_identical(everything(trainer), everything(twin)):
            twin.step(X, Y)
        step(), twin.step(X, Y)
        assert_identical(everything(trainer), everything(twin))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(**cases(TRAINERS))
def test_a_second_ctrl_c_leaves_a_model_that_saves_and_trains(case, reference_device):
    trainer, step, _ = warm_twins(case)
    for point in points_of(step, 100):
        with pytest.raises(KeyboardInterrupt):
            at_point(point, lambda: (press_ctrl_c(), press_ctrl_c()), step)
        assert all(np.isfinite(value).all() for value in everything(trainer)["model"].values())
        assert (dl.ones(1) + 1)._storage.tracer is None and not claims._queue
        assert trainer.model(X).requires_grad
        step(), step()


def test_a_second_ctrl_c_does_not_wait(reference_device):
    reached = []
    with pytest.raises(KeyboardInterrupt):
        during_forward(new_trainer(), lambda: [reached.append(press_ctrl_c()) for _ in range(2)])
    assert len(reached) == 1


def test_ctrl_c_in_predict_leaves_no_mode_behind(reference_device):
    model = subclassed(dl)
    model.predict(X)
    for point in points_of(partial(model.predict, X), 100):
        with pytest.raises(KeyboardInterrupt) as _kept_as_a_notebook_does:
            at_point(point, press_ctrl_c, partial(model.predict, X))
        assert model.training and model(X).requires_grad


@pytest.fixture
def on_signal():
    """Installs a handler, and gives a function that sends its signal."""
    outer = signal.getsignal(signal.SIGTERM)

    def install(handle):
        signal.signal(signal.SIGTERM, lambda *_: handle())
        return partial(signal.raise_signal, signal.SIGTERM)

    yield install
    signal.signal(signal.SIGTERM, outer)


@pytest.mark.parametrize("read", [READERS["predict"], READERS["state_dict"]], ids=["predict", "state_dict"])
@pytest.mark.parametrize(**cases(TRAINERS))
def test_a_signal_handler_reads_a_finished_step(case, read, on_signal, device):
    trainer, step, twin = warm_twins(case)
    found, points = [], points_of(step, 20)
    send = on_signal(lambda: found.append(read(trainer)))
    twin.step(X, Y)
    for point in points:
        before = read(twin)
        twin.step(X, Y)
        at_point(point, send, step)
        seen = found.pop()
        assert is_identical(seen, before) or is_identical(seen, read(twin))
    assert_identical(everything(trainer), everything(twin))


def test_a_handler_that_raises_in_fit_loses_no_step(on_signal, tmp_path, reference_device):
    def fit(trainer, **options):
        trainer.fit((X, Y), epochs=2, batch_size=2, **options)
        return everything(trainer)

    def fail():
        raise TimeoutError

    def make(send):
        trainer, steps = new_trainer(), itertools.count()
        trainer.model[2].forward = lambda x: (next(steps) == 2 and send(), x.tanh())[1]
        return trainer

    with pytest.raises(TimeoutError):
        fit(make(on_signal(fail)), run_dir=tmp_path)
    assert_identical(fit(make(bool), run_dir=tmp_path, resume=True), fit(make(bool)))


@pytest.mark.parametrize("call", ["predict", "eager"])
def test_a_handler_that_interrupts_other_work_runs_or_raises(call, on_signal, device):
    model, found = built_in(dl).eval(), []
    work = partial(model.predict, X) if call == "predict" else lambda: model(X).detach().numpy()
    expected, predicted = work(), model.predict(X)

    def handle():
        try:
            assert_identical(model.predict(X), predicted)
        except dl.Error as error:
            assert "signal handler" in str(error)

    send = on_signal(handle)
    for point in points_of(work, 100):
        at_point(point, send, lambda: found.append(work()))
        assert_identical(found.pop(), expected)
