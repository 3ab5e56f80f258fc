"""JAX: the traced layers in NHWC, with the whole training step under `jit` and its state donated."""

import json
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bench.case import LEARNING_RATE, Job

type Arrays = dict[str, jax.Array]

_BETAS, _EPSILON, _WEIGHT_DECAY = (0.9, 0.999), 1e-8, 0.01  # PyTorch's defaults for AdamW.
_PLAIN_LAYERS = {
    "add": jnp.add,
    "Identity": lambda x: x,
    "ReLU": jax.nn.relu,
    "Tanh": jnp.tanh,
    "Sigmoid": jax.nn.sigmoid,
    "AdaptiveAvgPool2d": lambda x: x.mean((1, 2), keepdims=True),
    "AdaptiveMaxPool2d": lambda x: x.max((1, 2), keepdims=True),
    "Flatten": lambda x: x.transpose(0, 3, 1, 2).reshape(len(x), -1),
}


def _pool(node: dict[str, Any], x: jax.Array) -> jax.Array:
    size, stride, padding = node["kernel_size"], node["stride"], node["padding"]
    window = (1, size, size, 1), (1, stride, stride, 1), [(0, 0), *[(padding, padding)] * 2, (0, 0)]
    if node["kind"] == "MaxPool2d":
        return lax.reduce_window(x, -jnp.inf, lax.max, *window)
    return lax.reduce_window(x, 0.0, lax.add, *window) / size**2


def _weighted(node: dict[str, Any], x: jax.Array, params: Arrays, statistics: Arrays) -> jax.Array:
    """A layer with a weight and perhaps a bias. Batch norm also replaces its entries in `statistics`."""
    path = node["path"]
    weight = params[f"{path}.weight"]
    if node["kind"] == "Linear":
        y = x @ weight
    elif node["kind"] == "Conv2d":
        y = lax.conv_general_dilated(
            x,
            weight,
            node["stride"],
            [(side, side) for side in node["padding"]],
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=node["groups"],
        )
    else:
        axes, count = tuple(range(x.ndim - 1)), prod(x.shape[:-1])
        mean, variance = x.mean(axes), x.var(axes)
        for name, value in (("running_mean", mean), ("running_var", variance * count / (count - 1))):
            statistics[f"{path}.{name}"] += node["momentum"] * (value - statistics[f"{path}.{name}"])
        y = (x - mean) * (weight * lax.rsqrt(variance + node["eps"]))
    return y + params[f"{path}.bias"] if f"{path}.bias" in params else y


def _loss(
    graph: list[dict[str, Any]], params: Arrays, statistics: Arrays, key: Any, x: jax.Array, y: jax.Array
) -> tuple[jax.Array, Arrays]:
    values, statistics = [x], dict(statistics)
    for node in graph:
        kind, inputs = node["kind"], [values[place] for place in node["inputs"]]
        if kind in _PLAIN_LAYERS:
            value = _PLAIN_LAYERS[kind](*inputs)
        elif kind in ("MaxPool2d", "AvgPool2d"):
            value = _pool(node, inputs[0])
        elif kind == "Dropout":
            kept = jax.random.bernoulli(jax.random.fold_in(key, len(values)), 1 - node["p"], inputs[0].shape)
            value = jnp.where(kept, inputs[0] / (1 - node["p"]), 0)
        else:
            value = _weighted(node, inputs[0], params, statistics)
        values.append(value)
    return -jnp.take_along_axis(jax.nn.log_softmax(values[-1]), y[:, None], 1).mean(), statistics


def _step(graph: list[dict[str, Any]], state: Any, x: jax.Array, y: jax.Array) -> tuple[Any, jax.Array]:
    params, statistics, means, squares, count = state
    count += 1
    key = jax.random.fold_in(jax.random.key(0), count)
    (loss, statistics), grads = jax.value_and_grad(partial(_loss, graph), has_aux=True)(
        params, statistics, key, x, y
    )
    first, second = _BETAS
    means = jax.tree.map(lambda mean, grad: first * mean + (1 - first) * grad, means, grads)
    squares = jax.tree.map(lambda square, grad: second * square + (1 - second) * grad**2, squares, grads)

    def updated(param: jax.Array, mean: jax.Array, square: jax.Array) -> jax.Array:
        direction = mean / (1 - first**count) / (jnp.sqrt(square / (1 - second**count)) + _EPSILON)
        return param - LEARNING_RATE * (direction + _WEIGHT_DECAY * param)

    return (jax.tree.map(updated, params, means, squares), statistics, means, squares, count), loss


def _in_jax_order(weight: np.ndarray) -> jax.Array:
    return jnp.array(weight.transpose(2, 3, 1, 0) if weight.ndim == 4 else weight.T)


def prepare(job: Job) -> tuple[Any, list[Any]]:
    jax.config.update("jax_platforms", job.case.device)
    graph = json.loads((job.folder / "graph.json").read_text())
    if not job.dropout:
        graph = [node | {"kind": "Identity"} if node["kind"] == "Dropout" else node for node in graph]
    weights = {key: _in_jax_order(array) for key, array in job.weights().items()}
    params = {key: array for key, array in weights.items() if key.endswith((".weight", ".bias"))}
    statistics = {key: array for key, array in weights.items() if ".running_" in key}
    means, squares = (jax.tree.map(jnp.zeros_like, params) for _ in range(2))
    state = params, statistics, means, squares, jnp.zeros((), jnp.int32)
    compiled = jax.jit(partial(_step, graph), donate_argnums=0)

    def step(x: jax.Array, y: jax.Array) -> jax.Array:
        nonlocal state
        state, loss = compiled(state, x, y)
        return loss

    return step, [(jnp.array(x.transpose(0, 2, 3, 1)), jnp.array(y)) for x, y in job.case.batches()]
