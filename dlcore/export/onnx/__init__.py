"""ONNX export: record `forward`, translate its unfused program, and free the batch dimension."""

import json
from contextlib import suppress
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from dlcore.atomic import write_atomically
from dlcore.data.preparation import preparation_of
from dlcore.errors import Error
from dlcore.export.dry_run import Samples
from dlcore.export.onnx.free_batch import FIRST_BATCH, Dims, free_batch
from dlcore.export.onnx.translation import ExportTracer, Translation, translate_recording
from dlcore.export.onnx.writing import build_model
from dlcore.extras import require
from dlcore.ir.dtypes import INT64
from dlcore.ir.graph import Spec
from dlcore.nn.arguments import whole
from dlcore.nn.inspecting import leaving_unchanged
from dlcore.nn.module import Module
from dlcore.version import __version__


def export_onnx(
    model: Module,
    path: str | PathLike[str],
    input_shape: Any = None,
    *,
    dtypes: Any = None,
    batch_size: int | None = None,
) -> None:
    """Writes what `model.predict` computes as an ONNX file. If it fails, an earlier file stays intact.

    `input_shape` and `dtypes` are as in `summary`. The batch dimension is free unless `batch_size` fixes it.
    The model's preparation, with its classes or columns, becomes the file's metadata.
    """

    samples = Samples.parse("export_onnx", model, input_shape, dtypes)
    batch = FIRST_BATCH if batch_size is None else whole("export_onnx", "batch_size", batch_size)
    onnx = require("onnx", "onnx", "Exporting to ONNX")

    def translate_at(batch: int) -> Translation:
        tracer = ExportTracer(model)
        return tracer.record(specs, batch, partial(translate_recording, tracer))

    with leaving_unchanged(model):
        specs, first = _first_translation(model, samples, batch)
        fixed: list[Dims] = [list(spec.shape) for spec in first.specs]
        dims = fixed if batch_size else free_batch(first, translate_at)
    inputs = {
        f"input_{place}" if len(specs) > 1 else "input": (
            spec.dtype,
            ["batch" if batch_size is None else batch, *spec.shape],
        )
        for place, spec in enumerate(specs)
    }
    outputs = {
        f"output{name}": (spec.dtype, sizes)
        for name, spec, sizes in zip(first.outputs, first.specs, dims, strict=True)
    }
    proto = build_model(onnx, inputs, outputs, list(first.outputs.values()))
    proto.producer_name, proto.producer_version = "dlcore", __version__
    onnx.helper.set_model_props(proto, _metadata(model))
    write_atomically(Path(path), proto.SerializeToString())


def _metadata(model: Module) -> dict[str, str]:
    """Returns the fields of the model's preparation, each as JSON, but for the input's shape."""
    fields = preparation.to_json() if (preparation := preparation_of(model)) else {}
    return {name: json.dumps(x) for name, x in fields.items() if name not in ("input_shape", "origin")}


def _first_translation(model: Module, samples: Samples, batch: int) -> tuple[list[Spec], Translation]:
    """Translates at one batch size. Inputs that are only valid as whole numbers become int64."""
    new_tracer = partial(ExportTracer, model)
    specs, first = samples.first_that_fits(new_tracer, batch, translate_recording)
    if first.whole_inputs:
        dtypes = [
            d or (INT64 if place in first.whole_inputs else None) for place, d in enumerate(samples.dtypes)
        ]
        with suppress(Error):
            return samples._replace(dtypes=dtypes).first_that_fits(new_tracer, batch, translate_recording)
    return specs, first
