"""Runs commands side by side, and ends those that are still running at a deadline."""

import json
import subprocess
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from bench.processes import ROOT, child_environment

_POLL_SECONDS, _PROGRESS_SECONDS = 0.05, 1.0
_TAIL_LINES, _TAIL_WIDTH = 12, 200


@dataclass
class Command:
    """Its output and its errors go to two files in `folder`, so they outlast a command that is cut short."""

    name: str
    arguments: Sequence[str]
    folder: Path
    status: int | None = None  # None until it has ended by itself
    seconds: float = 0.0

    def path(self, stream: str) -> Path:
        return self.folder / f"{self.name}.{stream}"

    @property
    def has_started(self) -> bool:
        return self.path("out").exists()

    def text(self, stream: str) -> str:
        return self.path(stream).read_text("utf-8", "replace") if self.path(stream).exists() else ""

    def json_lines(self, stream: str = "out") -> list[Any]:
        lines = self.text(stream).splitlines(keepends=True)
        return [json.loads(line) for line in lines if line.startswith('{"') and line.endswith("\n")]

    @property
    def ending(self) -> str:
        return "did not finish" if self.status is None else f"ended with status {self.status}"

    def log(self, is_short: bool = False) -> str:
        first, width = (-_TAIL_LINES, _TAIL_WIDTH) if is_short else (0, None)
        lines = [line[:width] for stream in ("err", "out") for line in self.text(stream).splitlines()[first:]]
        head = f"==== {self.name} {self.ending} after {self.seconds:.0f} s: {' '.join(self.arguments)}"
        return "\n".join([head, *lines, ""])


def _start(command: Command, environment: Mapping[str, str]) -> psutil.Popen:
    with open(command.path("out"), "wb") as out, open(command.path("err"), "wb") as err:
        variables = child_environment(environment)
        return psutil.Popen(
            command.arguments, cwd=ROOT, env=variables, stdin=subprocess.DEVNULL, stdout=out, stderr=err
        )


def _end(process: psutil.Popen) -> None:
    """With all that it has started, suspended processes included."""
    with suppress(psutil.NoSuchProcess):
        for member in (process, *process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


def run_all(
    commands: Sequence[Command],
    at_once: int,
    deadline: float,
    environment: Mapping[str, str],
    on_progress: Callable[[], None],
) -> None:
    """Starts the commands in order, until `deadline`, which is a time of `time.monotonic`.

    `on_progress` is called when a command ends, and about once a second meanwhile.
    """
    waiting, next_progress = deque(commands), 0.0
    running: list[tuple[Command, psutil.Popen, float]] = []
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < at_once:
                command = waiting.popleft()
                running.append((command, _start(command, environment), time.monotonic()))
            time.sleep(_POLL_SECONDS)
            for command, process, began in running:
                command.status, command.seconds = process.poll(), time.monotonic() - began
            ended = [command for command, _, _ in running if command.status is not None]
            running = [entry for entry in running if entry[0].status is None]
            if ended or time.monotonic() >= next_progress:
                on_progress()
                next_progress = time.monotonic() + _PROGRESS_SECONDS
            for command in ended:
                print(f"{command.name} {command.ending} after {command.seconds:.0f} s", flush=True)
    finally:
        for _, process, _ in running:
            _end(process)
