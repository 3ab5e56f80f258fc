"""One contender's process. It reads pickled requests on standard input, and answers on standard output."""

import importlib
import itertools
import math
import os
import pickle
import sys
import time
import timeit
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from bench.case import CHECKED_SAMPLES, Contender, Job
from bench.memory import peak_megabytes
from bench.processes import Failure

# Calls are timed in groups about this long, so that a library which queues work may do so.
_SAMPLE_SECONDS = 0.02


class Worker:
    def start(self, contender: Contender, job: Job) -> tuple[float, float]:
        """Builds the model and warms it up. Returns the seconds of the first call, and the peak memory."""
        self.contender, self.job = contender, job
        self.call, arguments = self._prepare(job)
        self.arguments = itertools.cycle(arguments)
        began = time.perf_counter()
        self.outputs = [self._finished(self.call(*arguments[0]))]
        first_call = time.perf_counter() - began
        self.outputs.append(self._finished(self.call(*arguments[0])))
        self.calls_in_sample = math.ceil(_SAMPLE_SECONDS / self._time(1))
        return first_call, peak_megabytes()

    def result(self) -> list[Any]:
        """What `Reference.expected` computes."""
        if self.job.case.task == "predict":
            return self.outputs[-1][:CHECKED_SAMPLES].tolist()
        if not self.job.dropout:
            return self.outputs
        step, batches = self._prepare(replace(self.job, dropout=False))
        return [float(step(*batches[0])) for _ in range(2)]

    def samples(self, seconds: float) -> list[float]:
        """The seconds that a call takes, measured again and again for about this long."""
        end = time.perf_counter() + seconds
        samples = [self._time(self.calls_in_sample)]
        while time.perf_counter() < end:
            samples.append(self._time(self.calls_in_sample))
        return samples

    def _prepare(self, job: Job) -> tuple[Any, list[Any]]:
        library = importlib.import_module(f"bench.contenders.{self.contender.library}")
        return library.prepare(job, **self.contender.options)

    def _time(self, calls: int) -> float:
        began = time.perf_counter()
        for arguments in itertools.islice(self.arguments, calls):
            output = self.call(*arguments)
        self._finished(output)
        return (time.perf_counter() - began) / calls

    def _finished(self, output: Any) -> Any:
        """Reading a loss waits for the device. Predictions are on the host already."""
        return output if self.job.case.task == "predict" else float(output)


def best_seconds(run: Callable[[], object], wait: Callable[[], object]) -> float:
    """Times work that `run` queues on a GPU, and that `wait` waits for: the best of three."""
    wait()
    return min(timeit.repeat(lambda: (run(), wait()), number=1, repeat=3))


def serve(worker: object) -> None:
    # Libraries print, also from native code, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    while sys.stdin.buffer.peek():
        method, arguments = pickle.load(sys.stdin.buffer)
        try:
            answer = getattr(worker, method)(*arguments)
        except Exception:
            answer = Failure(traceback.format_exc())
        pickle.dump(answer, answers)


if __name__ == "__main__":
    serve(Worker())
