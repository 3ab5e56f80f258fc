"""Signals at random moments."""

import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from dlcore.callbacks import Callback
from dlcore.storage.run_dir import RunDir
from tests.pytorch import assert_identical
from tests.train.resumable import STEPS_IN_EPOCH, Losses, fit, new_trainer, outcome

pytestmark = [
    pytest.mark.skipif(os.name != "posix", reason="Windows cannot send these signals"),
    pytest.mark.usefixtures("ctrl_c", "reference_device"),
]


def start(folder, epochs):
    command = [sys.executable, "-m", "tests.train.resumable", folder, str(epochs)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parents[2])


def last_checkpoint(folder):
    state = RunDir(folder).newest(1)
    del state["position"]["seconds"]
    for row in state["history"]:
        del row["seconds"]
    return state


def wait_for_a_save(process, folder):
    while process.poll() is None and not any(folder.glob(".dlcore-*.tmp")):
        time.sleep(0)


@pytest.mark.parametrize(
    ("place", "kills"),
    [("cpu", 4), *(pytest.param(place, 50, marks=pytest.mark.slow) for place in ("cpu", "numpy"))],
)
def test_a_run_killed_at_random_moments_ends_bit_identical(place, kills, tmp_path, monkeypatch):
    monkeypatch.setenv("DLCORE_DEVICE", place)
    chance, folder, epochs = random.Random(0), tmp_path / "killed", 20 + 6 * kills
    ways = [signal.SIGKILL, signal.SIGINT, "during a save", signal.SIGTERM]
    for kill in range(kills):
        way = ways[kill % len(ways)]
        with start(folder, epochs) as process:
            for _ in range(chance.randint(1, 2 * STEPS_IN_EPOCH)):
                steps = int(process.stdout.readline())
            time.sleep(chance.uniform(0, 0.005))
            if way == "during a save":
                wait_for_a_save(process, folder)
            process.send_signal(signal.SIGKILL if way == "during a save" else way)
            steps = max([steps, *map(int, process.stdout)])
        assert process.returncode == {signal.SIGTERM: 143, signal.SIGINT: -2}.get(way, -9)
        if way in (signal.SIGINT, signal.SIGTERM):
            assert last_checkpoint(folder)["random"]["steps"] == steps, "a finished step was lost"
    for run_dir in (folder, tmp_path / "unbroken"):
        with start(run_dir, epochs) as process:
            process.communicate()
        assert process.returncode == 0
    assert_identical(last_checkpoint(folder), last_checkpoint(tmp_path / "unbroken"))
    for name in ("model.safetensors", "best.safetensors"):
        assert (folder / name).read_bytes() == (tmp_path / "unbroken" / name).read_bytes()
    assert not any(folder.glob(".dlcore-*"))


@pytest.mark.parametrize("seed", range(3))
def test_ctrl_c_at_a_random_moment_leaves_the_live_trainer_whole(seed, device):
    class Alarm(Callback):
        def on_fit_begin(self, trainer):
            if timer.ident is None:
                timer.start()

    timer = threading.Timer(random.Random(seed).uniform(0.01, 0.05), os.kill, (os.getpid(), signal.SIGINT))
    trainer = new_trainer(Losses(), Alarm(), schedule=None)
    with pytest.raises(KeyboardInterrupt):
        fit(trainer, epochs=10**6)
    timer.join()
    expected = new_trainer(Losses(len(trainer.callbacks[0].losses)), Callback(), schedule=None)
    if trainer.callbacks[0].losses:
        with pytest.raises(KeyboardInterrupt):
            fit(expected, epochs=10**6)
    for each in (trainer, expected):
        each.history.clear()  # The signal may have come just before or just after an epoch's row.
        fit(each, epochs=1, shuffle=False)
    assert_identical(outcome(trainer), outcome(expected))


def test_a_second_ctrl_c_does_not_wait_and_the_last_checkpoint_stands(tmp_path):
    def impatient(progress):
        if progress > 0.4:
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
        return 1.0

    with pytest.raises(KeyboardInterrupt):
        fit(new_trainer(schedule=impatient), tmp_path)
    assert last_checkpoint(tmp_path)["random"]["steps"] == STEPS_IN_EPOCH
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
