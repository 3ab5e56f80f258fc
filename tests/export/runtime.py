"""ONNX Runtime as the judge of an exported file."""

import tempfile
from pathlib import Path

import numpy as np

import dlcore as dl
from dlcore.export.dry_run import tensors_in
from dlcore.nn.runner import evaluating
from tests.pytorch import assert_close, normal
from tests.tools import require_module

onnx, onnxruntime = require_module("onnx"), require_module("onnxruntime")


class Exported:
    def __init__(self, model, input_shape=None, **options):
        with tempfile.TemporaryDirectory() as folder:
            dl.export_onnx(model, Path(folder, "model.onnx"), input_shape, **options)
            content = Path(folder, "model.onnx").read_bytes()
        onnx.checker.check_model(content, full_check=True)
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = 1, 4
        self.model, self.graph = model, onnx.load_from_string(content).graph
        self.session = onnxruntime.InferenceSession(content, settings, ["CPUExecutionProvider"])

    def __call__(self, *inputs):
        names = [port.name for port in self.session.get_inputs()]
        return self.session.run(None, dict(zip(names, inputs, strict=True)))

    @property
    def operators(self):
        return [node.op_type for node in self.graph.node]

    def check(self, *inputs):
        with evaluating():
            expected = tensors_in(self.model(*inputs)).values()
        for got, wanted, port in zip(self(*inputs), expected, self.graph.output, strict=True):
            assert got.dtype == wanted.dtype
            assert_close(got, wanted, port.name)
            declared = port.type.tensor_type.shape.dim
            for size, dim in zip(got.shape, declared, strict=True):
                assert size == (len(inputs[0]) if dim.dim_param else dim.dim_value or size)


def check_export(model, *shapes, batches=(1, 2, 7)):
    exported = Exported(model, list(shapes))
    for batch in batches:
        exported.check(*(np.asarray(normal(batch, *shape, seed=seed)) for seed, shape in enumerate(shapes)))
    return exported
