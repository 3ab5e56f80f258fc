"""Ties one call of `fit` to a run's folder: which call it is, where it stands, and its checkpoints."""

from __future__ import annotations

import pickle
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dlcore import ranks
from dlcore.data.fingerprint import UNREPEATABLE
from dlcore.errors import DamagedFileError, FileError, UsageError
from dlcore.ops import random
from dlcore.storage import save
from dlcore.storage.run_dir import MODEL_FILE, RunDir, locked
from dlcore.train import snapshot
from dlcore.train.generators import HostGenerators
from dlcore.train.identity import (
    SEED,
    TUNING,
    Fingerprint,
    RunIdentity,
    differences,
    identify,
    listed,
    named_callbacks,
)
from dlcore.train.migration import migrate_checkpoint
from dlcore.train.progress import announce
from dlcore.train.state import Position, RunState, TrainState

# Settings that a script changes to fit a machine, or that leave the weights alone.
_PER_MACHINE = {"precision", "micro_batch_size", "the list of metrics", TUNING}


@contextmanager
def shared_folder(path: Path) -> Iterator[RunDir]:
    """Rank 0 holds the lock, and alone touches the folder: other machines need not see it."""
    with ExitStack() as stack:
        yield ranks.on_first(lambda: stack.enter_context(locked(path)))


def _adjustments(given: RunIdentity, began: RunIdentity, saved: RunIdentity) -> dict[str, str]:
    """The differences in adjustable facts. One that the script or the checkpoint lacks is no difference."""
    changed = differences(given.adjustable, began.adjustable, saved.adjustable)
    return {
        name: text for name, text in changed.items() if name in given.adjustable and name in saved.adjustable
    }


class Run:
    def __init__(self, trainer: TrainState, folder: RunDir, arguments: Fingerprint) -> None:
        self.trainer, self.folder, self._arguments = trainer, folder, arguments
        self._call = 1
        self._began: RunIdentity | None = None
        # The checkpoint and what was adjusted, until `finish_restoring`.
        self._resumed: tuple[dict[str, Any], dict[str, str]] | None = None
        self.generators = HostGenerators({})

    def enter(self, resume: bool, batch_size: int | None, fresh: Position) -> Position:
        """Where this call starts. If that is at a checkpoint, the trainer now has its state."""
        path = self.folder.path
        last_call, holds_a_run = ranks.on_first(lambda: (self.folder.last_call(), self.folder.holds_a_run()))
        last = self.trainer._run_states.get(path) if last_call else None
        if last is not None:
            self._call = last.call if resume and last.finished_as is None else last.call + 1
        is_on_disk = self._call <= last_call
        ranks.on_first(self.folder.expect_writable)
        if (is_on_disk and not resume) or (not last_call and holds_a_run):
            advice = "pass resume=True to go on with it, or " if last_call else ""
            raise FileError(f"{path} already holds a run: {advice}give another run_dir")
        if is_on_disk and (state := ranks.on_first(lambda: self._newest(last_call))) is not None:
            return self._resume(state, batch_size, last_call)
        if self._call < last_call:
            announce(f"skipping fit {self._call} of the run in {path}: a later one has begun")
            self._remember(position := Position(fresh.batch_size, is_finished=True))
            return position
        is_repeat = last is not None and last.finished_as == self._identity(batch_size or last.batch_size)
        if resume and is_repeat and not is_on_disk:
            announce(f"this fit has already finished in {path}")
            return Position(fresh.batch_size, is_finished=True)
        self._began = self._identity(fresh.batch_size)
        return fresh

    def _newest(self, last_call: int) -> dict[str, Any] | None:
        try:
            return self.folder.newest(self._call)
        except DamagedFileError as error:
            if last_call == 1:
                raise
            warnings.warn(f"{error}. Using the checkpoints of the run's other fits", stacklevel=2)
            return None

    def _identity(self, batch_size: int) -> RunIdentity:
        return identify(self.trainer, self._arguments, batch_size)

    def _resume(self, state: dict[str, Any], batch_size: int | None, last_call: int) -> Position:
        path = self.folder.path
        migrate_checkpoint(state, self._identity(1))
        position = Position(**state["position"])
        position.batch_size = batch_size or position.batch_size
        given = self._identity(position.batch_size)
        began, saved = RunIdentity(**state["began"]), RunIdentity(**state["identity"])
        conflicts = differences(given.fixed, began.fixed, saved.fixed)
        if self.trainer._own_seed is None:  # The global seed is state, which the checkpoint brings.
            conflicts.pop(SEED, None)
        if conflicts:
            raise UsageError(f"cannot resume the run in {path}: {listed(list(conflicts.values()))}")
        adjusted = _adjustments(given, began, saved)
        self._began = RunIdentity(began.fixed, began.adjustable | {k: given.adjustable[k] for k in adjusted})
        if not position.is_finished:
            self._report_inexact(list(adjusted.values()))
        elif adjusted:
            self._check_finished_settings(adjusted, last_call)
        snapshot.restore(self.trainer, state, adjusted)
        self._resumed = state, adjusted
        self._remember(position)
        if position.is_finished:
            announce(f"this fit has already finished in {path}")
            if not ranks.on_first((path / MODEL_FILE).exists):
                save(self.trainer.model, path / MODEL_FILE)
        else:
            announce(f"resuming the run in {path} after step {state['random']['steps']}")
        return position

    def _report_inexact(self, reasons: list[str]) -> None:
        reasons += [f"{name} has {UNREPEATABLE}" for name, x in self._arguments.items() if UNREPEATABLE in x]
        if reasons:
            warnings.warn(f"this resume is not exact: {listed(reasons)}", stacklevel=2)

    def _check_finished_settings(self, adjusted: dict[str, str], last_call: int) -> None:
        """Raises, unless the differences only suit another machine or a later `fit` has work left."""
        message = (
            f"this fit has already finished in {self.folder.path}, but {listed(list(adjusted.values()))}"
        )

        def run_has_finished() -> bool:
            last = self.folder.newest(last_call)
            return last is not None and last["position"]["is_finished"]

        if not adjusted.keys() <= _PER_MACHINE and ranks.on_first(run_has_finished):
            raise UsageError(f"{message}. Give another run_dir to train with the new settings")
        warnings.warn(f"{message}. Its saved result stands", stacklevel=2)

    def finish_restoring(self) -> None:
        """After `on_fit_begin`: undoes what that changed in a resumed run, and loads the callbacks' state."""
        trainer = self.trainer  # Searched only now, since that hook may have made a generator.
        self.generators = HostGenerators(
            {"model": trainer.model, "loss": trainer.loss} | named_callbacks(trainer)
        )
        if self._resumed is None:
            return
        (state, adjusted), self._resumed = self._resumed, None
        if trainer.callbacks:
            snapshot.restore(trainer, state, adjusted)
        states, draws = state["callbacks"], state["random"]
        for name, callback in named_callbacks(self.trainer).items():
            if name in states:
                callback.load_state_dict(states.pop(name))
        for name in states:
            warnings.warn(f"this resume is not exact: the callback {name} is missing", stacklevel=2)
        saved = RunIdentity(**state["identity"])
        lost = _adjustments(self._identity(state["position"]["batch_size"]), saved, saved)
        if reasons := [text for name, text in lost.items() if name not in adjusted]:
            advice = "A callback that changes these must set them again in its load_state_dict"
            warnings.warn(f"this resume is not exact: {listed(reasons)}. {advice}", stacklevel=2)
        random.set_global_state(*draws["global"])
        # The checkpoint has rank 0's generators. A rank that was seeded apart keeps its own.
        own = {name: pickle.dumps(state) for name, state in self.generators.state().items()}
        first = ranks.on_first(lambda: own)
        self.generators.load(
            {name: x for name, x in draws["host"].items() if own.get(name) == first.get(name)}
        )

    def save(self, position: Position) -> None:
        """Every rank has the whole state, so rank 0 can write it at any time. All wait only for the last."""
        if position.is_finished:
            ranks.on_first(lambda: self._write(position))
        elif ranks.is_first():
            self._write(position)
        self._remember(position)

    def _write(self, position: Position) -> None:
        assert self._began is not None  # Set for every call that trains.
        state = snapshot.capture(self.trainer) | {
            "position": asdict(position),
            "began": self._began._asdict(),
            "identity": self._identity(position.batch_size)._asdict(),
        }
        state["random"]["host"] = self.generators.state()
        if position.is_finished:  # First, so that no finished run lacks its model.
            save(self.trainer.model, self.folder.path / MODEL_FILE)
        self.folder.add(self._call, state)
        self.folder.write_history(self.trainer.history)

    def _remember(self, position: Position) -> None:
        finished_as = self._identity(position.batch_size) if position.is_finished else None
        self.trainer._run_states[self.folder.path] = RunState(self._call, position.batch_size, finished_as)
