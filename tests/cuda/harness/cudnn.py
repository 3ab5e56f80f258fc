"""Stands in for the cuDNN library: it checks the descriptors, and computes the convolution from them alone.

Its constants and prototypes come from cuDNN's header, and not from the code under test.
"""

import ctypes
from ctypes import CFUNCTYPE, c_char_p, c_float, c_int, c_int64, c_void_p
from itertools import count, product
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tests.cuda.harness.cublas import rounded, widened
from tests.cuda.harness.cudnn_header import constants, prototype
from tests.cuda.harness.memory import POISON

_HANDLE = 0xD44
_POINTERS = ("HANDLE", "VOID_PTR", "BACKEND_DESCRIPTOR")
_ELEMENTS = {"INT64": c_int64, "FLOAT": c_float} | dict.fromkeys(_POINTERS, c_void_p)
# Each operation's prefix, its names for x, w and y, and which of them it writes.
_OPERATIONS = {
    "OPERATION_CONVOLUTION_FORWARD": ("FORWARD", ("X", "W", "Y"), 2),
    "OPERATION_CONVOLUTION_BACKWARD_DATA": ("BWD_DATA", ("DX", "W", "DY"), 0),
    "OPERATION_CONVOLUTION_BACKWARD_FILTER": ("BWD_FILTER", ("X", "DW", "DY"), 1),
}


class HostEngine(NamedTuple):
    index: int
    notes: tuple[str, ...] = ("TENSOR_CORE",)
    workspace_bytes: int = 1000
    builds: bool = True


GOOD_ENGINE = HostEngine(7)
# As the heuristics rank them. Only the last may be used.
RANKING = (
    HostEngine(0, ("TENSOR_CORE", "NONDETERMINISTIC")),
    HostEngine(1, ("TENSOR_CORE", "REDUCED_PRECISION_REDUCTION")),
    HostEngine(2, ("TENSOR_CORE", "DOWN_CONVERT_INPUTS")),
    HostEngine(3, ("TENSOR_CORE", "WINOGRAD", "WINOGRAD_TILE_4x4")),
    HostEngine(4, ("TENSOR_CORE", "FFT")),
    HostEngine(5, builds=False),
    HostEngine(6, workspace_bytes=1 << 40),
    GOOD_ENGINE,
)


class _Refusal(Exception):
    """Makes a call return the status that it names."""


class _HostDescriptor(dict):
    """Maps the names of attributes to lists of elements."""

    def __init__(self, kind: str) -> None:
        self.kind, self.is_finalized, self.is_destroyed = kind, False, False

    def one(self, name: str):
        (element,) = self[name]
        assert not getattr(element, "is_destroyed", False), f"{name} was destroyed"
        return element


def _name(prefix: str, value: int) -> str:
    (name,) = (name for name, known in constants().items() if known == value and name.startswith(prefix))
    return name.removeprefix(prefix)


class HostCudnn:
    """`enqueue(stream, work)` queues a convolution, and `executed` lists the engines that have run.

    Tests may set `version`, `cuda_version`, the `rankings` by mode, the `failures` (a status by function),
    and `spoil`, which changes each result in place. `sizes` gives the bytes of the next call's arrays.
    """

    def __init__(self, enqueue=lambda stream, work: work()) -> None:
        self.version, self.cuda_version = 92801, 13020
        self.rankings = {"A": RANKING, "FALLBACK": ()}
        self.failures: dict[str, str] = {}
        self.spoil = lambda result: None
        self.sizes: dict[int, int] | None = None
        self.executed: list[HostEngine] = []
        self.descriptors: dict[int, _HostDescriptor] = {}
        self._enqueue, self._stream, self._problem, self._pointers = enqueue, None, b"", count(16, 16)
        self._names = {
            status: ctypes.create_string_buffer(f"CUDNN_{name}".encode())
            for name, status in constants().items()
            if name.startswith("STATUS_")
        }
        self._export("cudnnGetVersion", lambda: self.version)
        self._export("cudnnGetCudartVersion", lambda: self.cuda_version)
        self._export("cudnnGetErrorString", lambda status: ctypes.addressof(self._names[status]))
        self._export("cudnnGetLastErrorString", self._last_error)
        for name, function in {
            "cudnnCreate": self._create_handle,
            "cudnnSetStream": self._set_stream,
            "cudnnBackendCreateDescriptor": self._create,
            "cudnnBackendDestroyDescriptor": self._destroy,
            "cudnnBackendSetAttribute": self._set,
            "cudnnBackendGetAttribute": self._get,
            "cudnnBackendFinalize": self._finalize,
            "cudnnBackendExecute": self._execute,
        }.items():
            self._export(name, self._with_status(name, function))

    def _export(self, name: str, function) -> None:
        result, *parameters = prototype(name)
        setattr(self, name, CFUNCTYPE(c_void_p if result is c_char_p else result, *parameters)(function))

    def _with_status(self, name: str, function):
        def report_status(*arguments):
            try:
                if name in self.failures:
                    raise _Refusal(self.failures[name])
                function(*arguments)
            except Exception as problem:  # It cannot pass through C.
                self._problem = repr(problem).encode()
                return constants()[f"STATUS_{problem if isinstance(problem, _Refusal) else 'BAD_PARAM'}"]
            return 0

        return report_status

    def _last_error(self, message, size):
        text = self._problem[: size - 1] + b"\0"
        ctypes.memmove(message, text, len(text))

    def _create_handle(self, handle):
        handle[0] = _HANDLE

    def _set_stream(self, handle, stream):
        assert handle == _HANDLE
        self._stream = stream

    def _create(self, kind, pointer):
        pointer[0] = next(self._pointers)
        self.descriptors[pointer[0]] = _HostDescriptor(_name("BACKEND_", kind).removesuffix("_DESCRIPTOR"))

    def _destroy(self, pointer):
        self.descriptors.pop(pointer).is_destroyed = True

    def _elements(self, element_type, size, address):
        """Returns the caller's array, and its descriptors if it holds any."""
        kind = _name("TYPE_", element_type)
        array = (_ELEMENTS.get(kind, c_int) * size).from_address(address or 0)
        return array, [self.descriptors[x] for x in array] if kind == "BACKEND_DESCRIPTOR" else None

    def _set(self, pointer, attribute, element_type, size, address):
        descriptor, (array, others) = self.descriptors[pointer], self._elements(element_type, size, address)
        assert not descriptor.is_finalized and all(other.is_finalized for other in others or ())
        descriptor[_name("ATTR_", attribute)] = others or list(array)

    def _get(self, pointer, attribute, element_type, room, size, address):
        descriptor, (array, others) = self.descriptors[pointer], self._elements(element_type, room, address)
        assert descriptor.is_finalized
        elements = descriptor[_name("ATTR_", attribute)]
        size[0] = min(room, len(elements)) if room else len(elements)
        for index, element in enumerate(elements[:room]):
            if others:
                others[index].update(element)
                others[index].is_finalized = True
            else:
                array[index] = element

    def _finalize(self, pointer):
        descriptor = self.descriptors[pointer]
        if descriptor.kind == "OPERATIONGRAPH":
            assert descriptor.one("OPERATIONGRAPH_HANDLE") == _HANDLE
            _HostConvolution(descriptor.one("OPERATIONGRAPH_OPS"))
        elif descriptor.kind == "ENGINEHEUR":
            graph = descriptor.one("ENGINEHEUR_OPERATION_GRAPH")
            ranking = self.rankings[_name("HEUR_MODE_", descriptor.one("ENGINEHEUR_MODE"))]
            descriptor["ENGINEHEUR_RESULTS"] = [_config(engine, graph) for engine in ranking]
        elif descriptor.kind == "EXECUTION_PLAN":
            assert descriptor.one("EXECUTION_PLAN_HANDLE") == _HANDLE
            engine = descriptor.one("EXECUTION_PLAN_ENGINE_CONFIG")["engine"]
            if not engine.builds:
                raise _Refusal("NOT_SUPPORTED_SHAPE")
            descriptor["EXECUTION_PLAN_WORKSPACE_SIZE"] = [engine.workspace_bytes]
        descriptor.is_finalized = True

    def _execute(self, handle, plan, pack):
        plan, pack = self.descriptors[plan], self.descriptors[pack]
        assert handle == _HANDLE and plan.is_finalized and pack.is_finalized
        config = plan.one("EXECUTION_PLAN_ENGINE_CONFIG")
        engine, convolution = (
            config["engine"],
            _HostConvolution(config.one("graph").one("OPERATIONGRAPH_OPS")),
        )
        addresses = dict(
            zip(pack["VARIANT_PACK_UNIQUE_IDS"], pack["VARIANT_PACK_DATA_POINTERS"], strict=True)
        )
        arrays = [self._tensor(x, addresses[x.one("TENSOR_UNIQUE_ID")]) for x in convolution.tensors]
        workspace = self._memory(pack.one("VARIANT_PACK_WORKSPACE"), engine.workspace_bytes, 16)
        target = arrays[convolution.written]
        assert sum(np.may_share_memory(target, array) for array in arrays) == 1
        assert not any(np.may_share_memory(workspace, array) for array in arrays)

        def work():
            assert not plan.is_destroyed, "a graph has outlived its plan"
            self.executed.append(engine)
            workspace[:] = POISON
            result = convolution.result(arrays)
            self.spoil(result)
            is_narrow = target.dtype == np.uint16
            target[...] = rounded(result, dropped_bits=16).view(np.uint32) >> 16 if is_narrow else result

        self._enqueue(self._stream, work)

    def _memory(self, address: int, nbytes: int, alignment: int) -> np.ndarray:
        assert address % alignment == 0, "an array is misaligned"
        assert self.sizes is None or nbytes <= self.sizes[address], "a tensor lies outside its array"
        return np.frombuffer((ctypes.c_char * nbytes).from_address(address), np.uint8)

    def _tensor(self, tensor: _HostDescriptor, address: int) -> np.ndarray:
        name = _name("DATA_", tensor.one("TENSOR_DATA_TYPE"))
        dtype = np.dtype({"FLOAT": np.float32, "BFLOAT16": np.uint16}[name])
        shape, strides = np.array(tensor["TENSOR_DIMENSIONS"]), np.array(tensor["TENSOR_STRIDES"])
        nbytes = int((shape - 1) @ strides + 1) * dtype.itemsize
        memory = self._memory(address, nbytes, tensor.one("TENSOR_BYTE_ALIGNMENT"))
        return as_strided(memory.view(dtype), shape, strides * dtype.itemsize)


def _config(engine: HostEngine, graph: _HostDescriptor) -> dict:
    notes = [constants()[f"NUMERICAL_NOTE_{note}"] for note in engine.notes]
    return {
        "ENGINECFG_ENGINE": [{"ENGINE_GLOBAL_INDEX": [engine.index], "ENGINE_NUMERICAL_NOTE": notes}],
        "ENGINECFG_KNOB_CHOICES": [{"KNOB_CHOICE_KNOB_TYPE": [2], "KNOB_CHOICE_KNOB_VALUE": [4]}],
        "engine": engine,
        "graph": [graph],
    }


class _HostConvolution:
    """Checks an operation's descriptors, and computes it."""

    def __init__(self, operation: _HostDescriptor) -> None:
        prefix, names, self.written = _OPERATIONS[operation.kind]
        alpha, beta, settings, *self.tensors = (
            operation.one(f"OPERATION_CONVOLUTION_{prefix}_{name}")
            for name in ("ALPHA", "BETA", "CONV_DESC", *names)
        )
        assert (alpha, beta, settings.one("CONVOLUTION_SPATIAL_DIMS")) == (1, 0, 2)
        assert settings.one("CONVOLUTION_CONV_MODE") == constants()["CROSS_CORRELATION"]
        assert settings.one("CONVOLUTION_COMP_TYPE") == constants()["DATA_FLOAT"], "sums must be float32"
        assert len({tensor.one("TENSOR_UNIQUE_ID") for tensor in self.tensors}) == 3
        if len({tensor.one("TENSOR_DATA_TYPE") for tensor in self.tensors}) > 1:
            raise _Refusal("NOT_SUPPORTED_DATA_TYPE")
        x, w, y = (np.array(tensor["TENSOR_DIMENSIONS"]) for tensor in self.tensors)
        self._before, self._after, self._strides, self._dilations = (
            np.array(settings[f"CONVOLUTION_{name}"])
            for name in ("PRE_PADDINGS", "POST_PADDINGS", "FILTER_STRIDES", "DILATIONS")
        )
        self._groups = x[1] // w[1]
        assert (x[0], w[0], x[1] % w[1], w[0] % self._groups) == (y[0], y[1], 0, 0)
        slack = x[2:] + self._before + self._after - (w[2:] - 1) * self._dilations - 1
        assert min(*self._before, *self._after, *slack) >= 0 and all(slack // self._strides + 1 == y[2:])

    def result(self, arrays: list[np.ndarray]) -> np.ndarray:
        """Multiplies as tensor cores do, with factors of tf32 at most."""
        x, w, y = (
            np.zeros(array.shape) if index == self.written else rounded(widened(array), 13).astype(np.float64)
            for index, array in enumerate(arrays)
        )
        padded = np.pad(x, [(0, 0), (0, 0), *zip(self._before, self._after, strict=True)])
        images = padded.reshape(len(x), self._groups, -1, *padded.shape[2:])
        filters = w.reshape(self._groups, -1, *w.shape[1:])
        outputs = y.reshape(len(y), self._groups, -1, *y.shape[2:])
        subscripts = ["ngchw", "gkc", "ngkhw"]
        target = subscripts.pop(self.written)
        for tap in product(*map(range, w.shape[2:])):
            starts = tap * self._dilations
            cells = map(
                slice, starts, starts + self._strides * (np.array(y.shape[2:]) - 1) + 1, self._strides
            )
            views = [images[..., *cells], filters[..., *tap], outputs]
            total = views.pop(self.written)
            with np.errstate(all="ignore"):
                total += np.einsum(f"{','.join(subscripts)}->{target}", *views, optimize=True)
        inside = map(slice, self._before, self._before + x.shape[2:])
        results = images[..., *inside], filters, outputs
        return results[self.written].reshape(arrays[self.written].shape).astype(np.float32)
