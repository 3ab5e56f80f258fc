"""Plans and runs convolutions in cuDNN, with engines that are deterministic and sum in float32."""

from collections.abc import Iterator
from ctypes import byref, c_void_p
from typing import Any

from dlcore.backends.cuda.runtime.cudnn_api import (
    CROSS_CORRELATION,
    CudnnApi,
    CudnnDataType,
    CudnnError,
    Descriptor,
    DescriptorType,
    HeurMode,
    NumericalNote,
    version_of,
)
from dlcore.backends.cuda.runtime.driver import dotted
from dlcore.backends.cuda.target import CudnnConvPass, CudnnEngine
from dlcore.ir.dtypes import BFLOAT16, FLOAT32
from dlcore.ir.layout import Shape

MAJOR_VERSION = 9
# A constant, and not a share of the free memory, so that every run chooses alike.
MAX_WORKSPACE_BYTES = 512 << 20
# What the engines on tensor cores need of each array.
_ALIGNMENT = 16
_MAX_KNOBS = 64
_DATA_TYPES = {FLOAT32: CudnnDataType.FLOAT, BFLOAT16: CudnnDataType.BFLOAT16}
# Winograd's and Fourier's transforms would round factors that our own kernels multiply exactly.
_REFUSED = {
    NumericalNote.NONDETERMINISTIC,
    NumericalNote.REDUCED_PRECISION_REDUCTION,
    NumericalNote.DOWN_CONVERT_INPUTS,
    NumericalNote.WINOGRAD,
    NumericalNote.FFT,
}
# By the result: the operation, its attributes' prefix, and its names for x, w and y.
_OPERATIONS = {
    "y": (DescriptorType.OPERATION_CONVOLUTION_FORWARD, "FORWARD", ("X", "W", "Y")),
    "x": (DescriptorType.OPERATION_CONVOLUTION_BACKWARD_DATA, "BWD_DATA", ("DX", "W", "DY")),
    "w": (DescriptorType.OPERATION_CONVOLUTION_BACKWARD_FILTER, "BWD_FILTER", ("X", "DW", "DY")),
}
_TENSOR_IDS = [ord(name) for name in "xwy"]


class Cudnn:
    """Builds execution plans, and keeps them for as long as graphs may launch their kernels.

    It needs a device to plan for: either the current one, after `attach`, or one given to `assume_device`.
    """

    def __init__(self, library: Any) -> None:
        self.version = version_of(library)
        if self.version[0] != MAJOR_VERSION:
            raise CudnnError(
                f"cuDNN {dotted(self.version)} was loaded, and dlcore needs version {MAJOR_VERSION}"
            )
        self._api = CudnnApi(library)
        self.cuda_major = self._api.functions["cudnnGetCudartVersion"]() // 1000
        self._handle = c_void_p()
        self._device_attributes: dict[str, dict[str, Any]] = {}
        self._plans: dict[CudnnEngine, Descriptor] = {}

    def attach(self, stream: int) -> None:
        """Creates a handle on the current device, which queues its work on one stream."""
        self._api.call("cudnnCreate", byref(self._handle))
        self._api.call("cudnnSetStream", self._handle, stream)
        self._device_attributes = {
            kind: {f"{kind}_HANDLE": self._handle} for kind in ("OPERATIONGRAPH", "EXECUTION_PLAN")
        }

    def assume_device(self, properties: str) -> None:
        """Plans for a GPU that is described in cuDNN's JSON. This needs no driver, and cannot execute."""
        device = self._new(DescriptorType.DEVICEPROP, DEVICEPROP_JSON_REPRESENTATION=properties.encode())
        self._device_attributes = {
            kind: {f"{kind}_DEVICEPROP": device} for kind in ("ENGINEHEUR", "EXECUTION_PLAN")
        }

    def engine_for(self, conv_pass: CudnnConvPass) -> CudnnEngine | None:
        """Returns the first engine of cuDNN's heuristics that is acceptable and builds, if there is one."""
        try:
            for config in self._configs(conv_pass):
                if engine := self._built(conv_pass, config):
                    return engine
        except CudnnError as error:
            if not error.is_unsupported:
                raise
        return None

    def convolve(self, engine: CudnnEngine, x: int, w: int, y: int, workspace: int) -> None:
        """Queues a pass on device addresses. It allocates no device memory, so a graph can capture it."""
        pack = self._new(
            DescriptorType.VARIANT_PACK,
            VARIANT_PACK_UNIQUE_IDS=_TENSOR_IDS,
            VARIANT_PACK_DATA_POINTERS=[x, w, y],
            VARIANT_PACK_WORKSPACE=workspace,
        )
        self._api.call("cudnnBackendExecute", self._handle, self._plans[engine], pack)

    def _new(self, kind: DescriptorType, **attributes: Any) -> Descriptor:
        return Descriptor(self._api, kind).finalized(
            **attributes, **self._device_attributes.get(kind.name, {})
        )

    def _tensor(self, unique_id: int, shape: Shape, dtype: str) -> Descriptor:
        _, channels, height, width = shape
        return self._new(
            DescriptorType.TENSOR,
            TENSOR_DATA_TYPE=_DATA_TYPES[dtype],
            TENSOR_DIMENSIONS=shape,
            TENSOR_STRIDES=[height * width * channels, 1, width * channels, channels],
            TENSOR_UNIQUE_ID=unique_id,
            TENSOR_BYTE_ALIGNMENT=_ALIGNMENT,
        )

    def _graph(self, conv_pass: CudnnConvPass) -> Descriptor:
        conv, result, dtype = conv_pass
        axes = conv.rows, conv.columns
        convolution = self._new(
            DescriptorType.CONVOLUTION,
            CONVOLUTION_COMP_TYPE=CudnnDataType.FLOAT,
            CONVOLUTION_CONV_MODE=CROSS_CORRELATION,
            CONVOLUTION_SPATIAL_DIMS=len(axes),
            CONVOLUTION_DILATIONS=[axis.dilation for axis in axes],
            CONVOLUTION_FILTER_STRIDES=[axis.stride for axis in axes],
            CONVOLUTION_PRE_PADDINGS=[axis.pad for axis in axes],
            CONVOLUTION_POST_PADDINGS=[axis.pad for axis in axes],
        )
        kind, prefix, names = _OPERATIONS[result]
        attributes: dict[str, Any] = {"ALPHA": 1.0, "BETA": 0.0, "CONV_DESC": convolution}
        for name, unique_id, shape in zip(
            names, _TENSOR_IDS, (conv.input, conv.weight, conv.output), strict=True
        ):
            attributes[name] = self._tensor(unique_id, shape, dtype)
        operation = self._new(
            kind, **{f"OPERATION_CONVOLUTION_{prefix}_{k}": v for k, v in attributes.items()}
        )
        return self._new(DescriptorType.OPERATIONGRAPH, OPERATIONGRAPH_OPS=operation)

    def _configs(self, conv_pass: CudnnConvPass) -> Iterator[Descriptor]:
        """Yields the acceptable engines with their knobs, as the heuristics rank them.

        With one group, those on tensor cores go first, since dlcore's own kernels would use them too.
        """
        graph = self._graph(conv_pass)
        for mode in (HeurMode.A, HeurMode.FALLBACK):
            ranking = self._new(
                DescriptorType.ENGINEHEUR, ENGINEHEUR_OPERATION_GRAPH=graph, ENGINEHEUR_MODE=mode
            )
            later = []
            for config in ranking.children("ENGINEHEUR_RESULTS", DescriptorType.ENGINECFG):
                notes = _engine_of(config).numbers("ENGINE_NUMERICAL_NOTE")
                if not _REFUSED.isdisjoint(notes):
                    continue
                if NumericalNote.TENSOR_CORE in notes or conv_pass.conv.groups > 1:
                    yield config
                else:
                    later.append(config)
            yield from later

    def _built(self, conv_pass: CudnnConvPass, config: Descriptor) -> CudnnEngine | None:
        try:
            plan = self._new(DescriptorType.EXECUTION_PLAN, EXECUTION_PLAN_ENGINE_CONFIG=config)
        except CudnnError as error:
            if error.is_unsupported:  # The heuristics also list engines that do not take this shape.
                return None
            raise
        (workspace_bytes,) = plan.numbers("EXECUTION_PLAN_WORKSPACE_SIZE")
        if workspace_bytes > MAX_WORKSPACE_BYTES:
            return None
        engine = CudnnEngine(conv_pass, f"cuDNN {dotted(self.version)} {_name_of(config)}", workspace_bytes)
        self._plans.setdefault(engine, plan)
        return engine


def _engine_of(config: Descriptor) -> Descriptor:
    return config.children("ENGINECFG_ENGINE", DescriptorType.ENGINE, 1)[0]


def _name_of(config: Descriptor) -> str:
    """Returns the engine's number and each knob's value."""
    (index,) = _engine_of(config).numbers("ENGINE_GLOBAL_INDEX")
    knobs = config.children("ENGINECFG_KNOB_CHOICES", DescriptorType.KNOB_CHOICE, _MAX_KNOBS)
    choices = sorted(k.numbers("KNOB_CHOICE_KNOB_TYPE") + k.numbers("KNOB_CHOICE_KNOB_VALUE") for k in knobs)
    return f"eng{index}" + "".join(f"_k{kind}={value}" for kind, value in choices)
