"""Damaged checkpoints, full disks, read-only folders, and runs that are already there."""

import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import dlcore as dl
from dlcore.callbacks import Callback
from dlcore.errors import DivergenceError, FileError
from dlcore.storage import container
from dlcore.storage.run_dir import locked, read_checkpoint
from tests.pytorch import assert_identical, cases
from tests.train.resumable import Losses, fit, new_trainer, outcome
from tests.train.unprivileged import run_unprivileged

pytestmark = pytest.mark.usefixtures("reference_device")


@pytest.fixture
def run_dir(tmp_path):
    """A run that was interrupted in its second epoch."""
    with pytest.raises(KeyboardInterrupt):
        fit(new_trainer(Losses(7)), tmp_path)
    return tmp_path


def checkpoints(run_dir):
    return {path: path.read_bytes() for path in sorted(run_dir.glob("checkpoint-*.safetensors"))}


def assert_resumes_exactly(run_dir):
    resumed, unbroken = new_trainer(Losses()), new_trainer(Losses())
    fit(resumed, run_dir, resume=True)
    fit(unbroken)
    assert_identical(outcome(resumed), outcome(unbroken))


def _flipped(content, place):
    changed = bytearray(content)
    changed[place] ^= 1
    return changed


DAMAGE = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[:-1],
    "a bit of a weight": lambda content: _flipped(content, -5),
    "a bit of the position": lambda content: _flipped(content, content.index(b'samples\\":') + 10),
    "a bit of the entry's name": lambda content: _flipped(content, content.index(b"dlcore")),
    "an oversized header": lambda content: (2**62).to_bytes(8, "little") + content[8:],
}


@pytest.mark.parametrize(**cases(DAMAGE))
def test_a_damaged_checkpoint_gives_way_to_the_one_before(case, run_dir):
    earlier, (latest, content) = checkpoints(run_dir).items()
    latest.write_bytes(case(content))
    with pytest.warns(UserWarning, match=f"{latest.name} is damaged.*before it, {earlier[0].name}"):
        assert_resumes_exactly(run_dir)
    assert latest.with_suffix(".damaged").read_bytes() == case(content)


@pytest.mark.parametrize(**cases(DAMAGE))
def test_a_run_with_no_intact_checkpoint_is_not_started_again(case, run_dir):
    for path, content in checkpoints(run_dir).items():
        path.write_bytes(case(content))
    before = checkpoints(run_dir)
    with pytest.raises(FileError, match=r"is damaged.*no earlier checkpoint"):
        fit(new_trainer(), run_dir, resume=True)
    assert checkpoints(run_dir) == before


@pytest.mark.parametrize("damaged_call", [1, 2])
def test_one_fits_damaged_checkpoints_give_way_to_anothers(damaged_call, tmp_path):
    def script(run_dir, limit=None):
        trainer = new_trainer(Losses(limit))
        for epochs in (1, 2):
            fit(trainer, run_dir, epochs=epochs, resume=True)
        return outcome(trainer)

    with pytest.raises(KeyboardInterrupt):
        script(tmp_path, 7)
    for path in tmp_path.glob(f"checkpoint-{damaged_call}-*"):
        path.write_bytes(b"")
    with pytest.warns(UserWarning, match="the run's other fits"):
        assert_identical(script(tmp_path), script(tmp_path / "unbroken"))


def test_a_newer_format_is_refused_and_not_passed_over(run_dir, monkeypatch):
    *_, latest = checkpoints(run_dir)
    arrays, description = container.read(latest)
    with monkeypatch.context() as patch:
        patch.setattr(container, "FORMAT", container.FORMAT + 1)
        container.write(latest, arrays, description)
    with pytest.raises(FileError, match="needs a newer dlcore"):
        fit(new_trainer(), run_dir, resume=True)


def test_a_checkpoint_is_no_model(run_dir):
    with pytest.raises(FileError, match="it is a checkpoint"):
        dl.load(max(checkpoints(run_dir)))


def test_a_full_disk_is_an_error_that_spares_the_files_and_the_trainer(run_dir, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before, trainer = checkpoints(run_dir), new_trainer(Losses())
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space left.*checkpoint-1"):
        patch.setattr(os, "fsync", full)
        fit(trainer, run_dir, resume=True)
    assert len(trainer.callbacks[0].losses) == 8, "it shows after one step"
    assert checkpoints(run_dir) == before and not any(run_dir.glob(".dlcore-*"))
    assert_resumes_exactly(run_dir)


def test_a_write_that_the_system_cuts_short_spares_the_files(run_dir):
    resource = pytest.importorskip("resource")
    before, limits = checkpoints(run_dir), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=r"too large.*checkpoint-1"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))
        try:
            fit(new_trainer(Losses()), run_dir, resume=True)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert checkpoints(run_dir) == before


def test_a_read_only_folder_is_refused_before_any_step(run_dir):
    before = checkpoints(run_dir)
    run_dir.chmod(0o555)
    try:
        done = run_unprivileged("-m", "tests.train.resumable", run_dir, "3")
    finally:
        run_dir.chmod(0o755)
    assert f"FileError: cannot write in the folder {run_dir} (Permission denied)" in done.stderr
    assert (done.stdout, checkpoints(run_dir)) == ("", before)


def test_an_existing_run_or_model_is_never_overwritten(run_dir):
    before = checkpoints(run_dir)
    with pytest.raises(FileError, match="already holds a run: pass resume=True"):
        fit(new_trainer(), run_dir)
    assert checkpoints(run_dir) == before
    (run_dir / "other").mkdir()
    dl.save(new_trainer().model, run_dir / "other/model.safetensors")
    with pytest.raises(FileError, match="already holds a run: give another"):
        fit(new_trainer(), run_dir / "other", resume=True)


def test_a_trainer_goes_on_in_its_own_run_and_keeps_each_fits_last_checkpoint(tmp_path):
    trainer = new_trainer()
    for _ in range(3):
        fit(trainer, tmp_path)
    states = [read_checkpoint(path) for path in checkpoints(tmp_path)]
    assert [len(state["history"]) for state in states] == [3, 6, 9, 9]


def test_checkpoints_are_written_by_the_clock_too(tmp_path):
    class Looking(Callback):
        def on_step_end(self, trainer, loss):
            saved.append([read_checkpoint(path)["random"]["steps"] for path in checkpoints(trainer.run_dir)])

    for seconds, expected in ((0, [3, 4]), (180, [1])):
        saved = []
        fit(new_trainer(Looking()), tmp_path / str(seconds), epochs=1, checkpoint_seconds=seconds)
        assert saved[-1] == expected


def test_two_writers_cannot_share_a_run(run_dir):
    program = "import sys; from tests.train.resumable import *; fit(new_trainer(), sys.argv[1], resume=True)"
    with locked(run_dir), ThreadPoolExecutor(1) as pool:
        other = subprocess.run([sys.executable, "-c", program, run_dir], capture_output=True, text=True)
        assert "another fit is writing the run" in other.stderr
        with pytest.raises(FileError, match="another fit is writing the run"):
            pool.submit(fit, new_trainer(), run_dir, resume=True).result()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(assert_resumes_exactly, run_dir).result()


def test_an_update_that_overflows_reaches_no_checkpoint(run_dir):
    before, trainer = checkpoints(run_dir), new_trainer(Losses(), lr=1e300)
    with (
        pytest.raises(DivergenceError, match=r"at step 8, .* as large as 7.5e\+299"),
        pytest.warns(match="not exact"),
    ):
        fit(trainer, run_dir, resume=True)
    assert checkpoints(run_dir) == before


def test_a_weight_that_a_callback_makes_infinite_reaches_no_checkpoint(run_dir):
    class Spoil(Callback):
        def on_epoch_end(self, trainer, metrics):
            weight = next(trainer.model.parameters())
            weight.data = dl.full(weight.shape, float("inf"))

    with pytest.raises(DivergenceError, match="no checkpoint was written"):
        fit(new_trainer(Losses(), Spoil()), run_dir, resume=True)
    assert_resumes_exactly(run_dir)
