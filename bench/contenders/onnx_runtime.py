"""ONNX Runtime on the model that PyTorch exported, with all its graph optimisations. It only predicts."""

from typing import Any

import onnxruntime

from bench.case import Job


def prepare(job: Job) -> tuple[Any, list[Any]]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job.threads
    session = onnxruntime.InferenceSession(job.folder / "model.onnx", options, ["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda x: session.run(None, {name: x})[0], [(x,) for x, _ in job.case.batches()]
