"""The PyTorch model of a case, from which every contender's weights, graph and expected result come."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.fx

from bench.case import CHECKED_SAMPLES, Case, Job
from bench.contenders import pytorch

_SETTINGS = ("kernel_size", "stride", "padding", "groups", "eps", "momentum", "p")
# Shares of the first loss, and of the change that one step makes to it. bfloat16 rounds to 1 part in 256.
_ALLOWED = {"float32": (1e-4, 0.02), "tf32": (1e-3, 0.05), "bfloat16": (1e-2, 0.2)}
_ALLOWED["default"] = _ALLOWED["tf32"]  # which PyTorch's convolutions then use


class Reference:
    def __init__(self, case: Case, folder: Path) -> None:
        self.case, self.folder = case, folder
        torch.manual_seed(0)
        self.model = case.workload.build(torch.nn).eval()
        for key, buffer in self.model.named_buffers():
            if ".running_" in key:  # Left at 0 and 1, they would hide a wrong fold of batch norm.
                buffer += torch.empty_like(buffer).uniform_(-0.1, 0.1)
        self.has_dropout = any(isinstance(module, torch.nn.Dropout) for module in self.model.modules())
        np.savez(folder / "weights.npz", **self.model.state_dict())

    def translate_for(self, library: str) -> None:
        if library == "jax_jit":
            (self.folder / "graph.json").write_text(json.dumps(self._graph()))
        elif library == "onnx_runtime":
            example = torch.empty(self.case.batch, *self.case.workload.input_shape)
            logging.getLogger("torch.onnx").setLevel(logging.ERROR)
            with warnings.catch_warnings(action="ignore"):
                torch.onnx.export(self.model, (example,), self.folder / "model.onnx", verbose=False)

    def _graph(self) -> list[dict[str, Any]]:
        """The layers in order. Inputs are places in the list of values, where 0 is the network's input."""
        nodes = list(torch.fx.symbolic_trace(self.model).graph.nodes)
        graph = []
        for node in nodes[1:-1]:
            entry: dict[str, Any] = {"inputs": [nodes.index(argument) for argument in node.args]}
            if node.op == "call_module":
                layer = self.model.get_submodule(node.target)
                settings = {name: getattr(layer, name) for name in _SETTINGS if hasattr(layer, name)}
                graph.append(entry | settings | {"kind": type(layer).__name__, "path": node.target})
            else:
                graph.append(entry | {"kind": node.target.__name__})
        return graph

    def expected(self) -> np.ndarray:
        """The first predictions, or the losses of two steps on one batch without dropout."""
        if self.case.task == "predict":
            with torch.inference_mode():
                return self.model(torch.from_numpy(self.case.batches()[0][0][:CHECKED_SAMPLES])).numpy()
        # One thread, so that this process leaves no pool spinning beside the contenders.
        step, batches = pytorch.prepare(Job(self.case, self.folder, threads=1, dropout=False))
        return np.array([float(step(*batches[0])) for _ in range(2)])


def agrees(task: str, got: np.ndarray, expected: np.ndarray, precision: str = "float32") -> bool:
    if task == "predict":
        return bool(np.linalg.norm(got - expected) <= 1e-4 * np.linalg.norm(expected))
    # The second loss tests the gradients and the update. Adam's first step is the sign of each gradient,
    # so rounding flips some weights outright, and only the change as a whole can be compared.
    of_loss, of_change = _ALLOWED[precision]
    allowed = of_loss * expected[0] + np.array([0, of_change * abs(expected[1] - expected[0])])
    return bool((abs(got - expected) <= allowed).all())


def step_flops(case: Case) -> int:
    """The arithmetic of a step by direct convolution: three passes a layer, and two for the first."""
    forward: list[int] = []
    with torch.device("meta"):
        model = case.workload.build(torch.nn)
        for module in model.modules():
            if isinstance(module, torch.nn.Conv2d | torch.nn.Linear):
                module.register_forward_hook(
                    lambda layer, _, output: forward.append(2 * output.numel() * layer.weight[0].numel())
                )
        model(torch.empty(case.batch, *case.workload.input_shape))
    return 3 * sum(forward) - forward[0]
