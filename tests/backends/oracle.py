"""Runs a few primitives on one device, and compares them with the NumPy backend in float64."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from dlcore.backends import get_backend
from dlcore.compiler.passes.autocast import autocast
from dlcore.compiler.passes.decompose import decompose
from dlcore.compiler.passes.widen import widen
from dlcore.ir.graph import Program, Spec, Value
from dlcore.ir.layout import from_memory, to_memory

TOLERANCE = 2e-5
DTYPES = ["bool", "uint8", "int32", "int64", "float32"]

# Given a value for each array: the value, or values, to compute.
Build = Callable[..., Value | Sequence[Value]]


def sample(shape: tuple[int, ...], dtype: str = "float32", seed: int = 0) -> np.ndarray:
    """Seeded data: standard normal floats, or integers from the type's whole range."""
    rng = np.random.default_rng([seed, *shape])
    if dtype == "float32":
        return rng.standard_normal(shape, np.float32)
    if dtype == "bool":
        return np.asarray(rng.random(shape) < 0.5)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def floats(values) -> np.ndarray:
    return np.array(values, np.float32)


def value_like(array: np.ndarray) -> Value:
    return Value(Spec(array.shape, array.dtype.name))


def upload(device: str, array: np.ndarray):
    return get_backend(device).upload(to_memory(array))


def download(device: str, buffer, value: Value) -> np.ndarray:
    return from_memory(get_backend(device).download(buffer, value.spec), value.shape)


def bind(device: str, program: Program):
    backend = get_backend(device)
    program = widen(autocast(decompose(program, backend.implements), backend), backend)
    lowered = backend.lower(program, inference=False)
    return backend.bind(replace(lowered, outputs=[value.root for value in lowered.outputs]))


def run(device: str, build: Build, *arrays: np.ndarray, precision: str = "float32") -> list[np.ndarray]:
    """What `build` computes on `device`. It must leave its inputs as they were."""
    inputs = [value_like(array) for array in arrays]
    built = build(*inputs)
    outputs = [built] if isinstance(built, Value) else list(built)
    buffers = [upload(device, array) for array in arrays]
    results = bind(device, Program(inputs, [], outputs, precision=precision))(buffers, [])
    for array, buffer, value in zip(arrays, buffers, inputs, strict=True):
        assert download(device, buffer, value).tobytes() == array.tobytes(), "an input was changed"
    return [download(device, buffer, value) for buffer, value in zip(results, outputs, strict=True)]


def reference(build: Build, *arrays: np.ndarray) -> list[np.ndarray]:
    return run("numpy", build, *(a.astype(np.float64) if a.dtype == np.float32 else a for a in arrays))


def assert_close(actual: np.ndarray, expected: np.ndarray, scale: float | np.ndarray | None = None) -> None:
    """Integers, NaNs and infinities match exactly, and other floats within `TOLERANCE` times `scale`.

    The scale is the largest expected magnitude, unless the caller knows how large the summed terms were.
    """
    expected = np.asarray(expected)
    assert actual.shape == expected.shape
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected, strict=True)
        return
    assert actual.dtype == np.float32
    with np.errstate(over="ignore"):
        rounded = expected.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    scale = np.abs(expected[finite]).max(initial=0) if scale is None else scale
    error = np.abs(actual[finite] - expected[finite])
    allowed = TOLERANCE * np.broadcast_to(scale, expected.shape)[finite]
    wrong = ~(error <= allowed)
    assert not wrong.any(), f"expected {expected[finite][wrong][:5]}, got {actual[finite][wrong][:5]}"


def check(device: str, build: Build, *arrays: np.ndarray, scale: float | None = None) -> None:
    for actual, expected in zip(run(device, build, *arrays), reference(build, *arrays), strict=True):
        assert_close(actual, expected, scale)


def check_sums(device: str, build: Build, *arrays: np.ndarray) -> None:
    """For sums of products, which may cancel. Each is judged against the root of its squared terms."""
    squared = [array.astype(np.float64) ** 2 if array.dtype == np.float32 else array for array in arrays]
    results = zip(
        run(device, build, *arrays), reference(build, *arrays), reference(build, *squared), strict=True
    )
    for actual, expected, squares in results:
        sizes = np.fmax(np.sqrt(squares), np.abs(expected))
        assert_close(actual, expected, sizes[np.isfinite(sizes)].max(initial=0))


def check_exact(device: str, build: Build, *arrays: np.ndarray) -> None:
    """For operations that do not round."""
    for actual, expected in zip(run(device, build, *arrays), run("numpy", build, *arrays), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
