"""PyTorch in float64 as the oracle. A case is written once, against `lib`, and runs on both libraries."""

from collections.abc import Callable
from typing import Any

import numpy as np

import dlcore as dl
from dlcore.backends import get_backend
from tests.tools import require_module

torch = require_module("torch")

TOLERANCE = 2e-5
FLOAT64_TOLERANCE = 1e-11
_NUDGE, _DIFFERENCE_TOLERANCE = 1e-6, 1e-6


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def positive(*shape: int) -> np.ndarray:
    return np.asarray(abs(normal(*shape, seed=99)) + np.float32(0.5))


def as_numpy(value: Any) -> np.ndarray:
    return value.detach().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)


def as_tensor(lib: Any, array: np.ndarray) -> Any:
    """A copy for dlcore, or one for PyTorch with floats widened."""
    if lib is dl:
        return dl.tensor(array)
    return torch.tensor(np.array(array, np.float64 if array.dtype.kind == "f" else None))


def relative_error(got: np.ndarray, expected: np.ndarray, floor: float = 0.0) -> float:
    """Against the norm of `expected`, or `floor` where terms of that size cancel. NaN stays NaN."""
    error = np.linalg.norm(got.astype(np.float64) - expected)
    return float(error and error / max(np.linalg.norm(expected), floor, 1e-300))


def assert_close(got: Any, expected: Any, what: str = "", tolerance: float = TOLERANCE, floor: float = 0.0):
    got, expected = as_numpy(got), as_numpy(expected)
    assert got.shape == expected.shape, what
    if expected.dtype.kind == "f":
        error = relative_error(got, expected, floor)
        assert error < tolerance, f"{what}: relative error {error:.1e}"
    else:
        np.testing.assert_array_equal(got, expected, what, strict=True)


def assert_same_state(ours: Any, theirs: Any):
    """Two modules, of either library, have the same keys in the same order, and close values."""
    got, expected = ours.state_dict(), theirs.state_dict()
    assert list(got) == list(expected)
    for key in got:
        assert_close(got[key], expected[key], key)


def assert_identical(got: Any, expected: Any):
    """Arrays, or nested dicts of them, agree in every bit."""
    np.testing.assert_equal(got, expected)


def _outputs(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple | list) else [result]


def _run(function: Callable[..., Any], lib: Any, inputs: list[Any]) -> tuple[list[Any], list[Any]]:
    """The outputs, and each input's gradient for a random upstream gradient."""
    leaves = [x.requires_grad_() for x in inputs if as_numpy(x).dtype.kind == "f"]
    outputs = _outputs(function(lib, *inputs))
    for place, output in enumerate(outputs):
        if output.requires_grad:
            output.backward(as_tensor(lib, _upstream(output, place)), retain_graph=True)
    return outputs, [np.zeros(x.shape) if x.grad is None else as_numpy(x.grad) for x in leaves]


def _upstream(output: Any, place: int) -> np.ndarray:
    return normal(*output.shape, seed=1000 + place)


def compare(function: Callable[..., Any], *inputs: Any, floor: float = 0.0, smooth: bool = True):
    """Checks the values and gradients of `function(lib, *tensors)` on the default device.

    An input is an array, or the shape of a random one. The reference is checked in float64 too
    and, unless the inputs sit on a kink (`smooth=False`), against finite differences.
    """
    arrays = [normal(*x, seed=place) if isinstance(x, tuple) else x for place, x in enumerate(inputs)]
    expected = _run(function, torch, [as_tensor(torch, array) for array in arrays])
    precisions = {np.float32: TOLERANCE} | (
        {np.float64: FLOAT64_TOLERANCE} if get_backend().name == "numpy" else {}
    )
    for floats, tolerance in precisions.items():
        found = _run(function, dl, _tensors(arrays, floats))
        for kind, ours, theirs in zip(("output", "gradient"), found, expected, strict=True):
            for place, (got, wanted) in enumerate(zip(ours, theirs, strict=True)):
                # With no floating input, floating results are float32 in both libraries.
                bound = TOLERANCE if as_numpy(wanted).dtype == np.float32 else tolerance
                assert_close(got, wanted, f"{kind} {place} in {floats.__name__}", bound, floor)
        assert floats is np.float64 or all(output.dtype != np.float64 for output in found[0])
    if smooth and np.float64 in precisions:
        _check_finite_differences(function, arrays)


def _tensors(arrays: list[np.ndarray], floats: type) -> list[dl.Tensor]:
    return [dl.tensor(array, floats if array.dtype.kind == "f" else None) for array in arrays]


def _check_finite_differences(function: Callable[..., Any], arrays: list[np.ndarray]):
    """Along one random direction for each floating input."""
    outputs, grads = _run(function, dl, _tensors(arrays, np.float64))
    upstream = {place: _upstream(y, place) for place, y in enumerate(outputs) if y.requires_grad}

    def total(place: int, nudge: np.ndarray) -> float:
        moved = [array + nudge if here == place else array for here, array in enumerate(arrays)]
        results = _outputs(function(dl, *_tensors(moved, np.float64)))
        return sum(float(np.sum(results[output].numpy() * weight)) for output, weight in upstream.items())

    places = [place for place, array in enumerate(arrays) if array.dtype.kind == "f"]
    for place, grad in zip(places, grads, strict=True):
        direction = normal(*grad.shape, seed=2000).astype(np.float64)
        slope = (total(place, _NUDGE * direction) - total(place, -_NUDGE * direction)) / (2 * _NUDGE)
        size = max(np.linalg.norm(grad * direction), 1.0)
        assert abs(slope - np.sum(grad * direction)) < _DIFFERENCE_TOLERANCE * size, f"input {place}"


def twins(build: Callable[[Any], Any]) -> tuple[Any, Any]:
    """The module `build(lib)` from dlcore, and from PyTorch in float64 with the same weights."""
    dl.manual_seed(0)
    ours, theirs = build(dl), build(torch).double()
    theirs.load_state_dict({key: torch.tensor(array) for key, array in ours.state_dict().items()})
    return ours, theirs


def cases(table: dict[str, Any]) -> dict[str, Any]:
    """The `parametrize` arguments that give a test each value of `table` as `case`, under its key."""
    return {"argnames": "case", "argvalues": list(table.values()), "ids": list(table)}
