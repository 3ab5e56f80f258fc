"""The scripts in this folder are PyTorch's. With only their imports changed, they train on dlcore."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import dlcore as dl
from dlcore.utils.data import DataLoader, TensorDataset, random_split

SCRIPTS = ["residual_cnn", "tabular_regression", "sequence_classifier"]


@pytest.mark.parametrize("library", ["torch", "dlcore"])
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_learns(name, library):
    path, variables = Path(__file__).with_name(f"{name}.py"), {"__name__": name}
    source = re.sub(r"^(import|from) torch\b", rf"\1 {library}", path.read_text(), flags=re.MULTILINE)
    exec(compile(source.replace("import dlcore\n", "import dlcore as torch\n"), path, "exec"), variables)
    assert variables["torch"].__name__ == library and variables["score"] > 0.9


SCHEDULERS = {
    "StepLR": {"step_size": 3, "gamma": 0.5},
    "MultiStepLR": {"milestones": [2, 2, 7]},
    "ExponentialLR": {"gamma": 0.9},
    "CosineAnnealingLR": {"T_max": 8, "eta_min": 0.01},
    "LambdaLR": {"lr_lambda": lambda epoch: 1 / (2 + epoch)},
    "OneCycleLR": {"max_lr": 0.5, "total_steps": 14},
    "ReduceLROnPlateau": {"patience": 1, "factor": 0.5, "min_lr": 0.02},
}


@pytest.mark.parametrize("optimizer", ["SGD", "Adam"])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_gives_pytorchs_settings_also_after_a_reload(name, optimizer):
    def settings(lib):
        def started():
            groups = [{"params": [lib.zeros(1, requires_grad=True)], "lr": lr} for lr in (0.1, 0.3)]
            return getattr(lib.optim.lr_scheduler, name)(
                getattr(lib.optim, optimizer)(groups), **SCHEDULERS[name]
            )

        scheduler = started()
        for step, score in enumerate([5, 4, 4, 4, 3, 3.5, 2.9999, 3, 3, 3, 3, 1]):
            if step == 6:
                earlier, scheduler = scheduler, started()
                scheduler.optimizer.load_state_dict(earlier.optimizer.state_dict())
                scheduler.load_state_dict(earlier.state_dict())
            yield [
                [g["lr"], g["betas"][0] if "betas" in g else g["momentum"]]
                for g in scheduler.optimizer.param_groups
            ]
            scheduler.optimizer.step()
            scheduler.step(*[score] * (name == "ReduceLROnPlateau"))

    np.testing.assert_allclose(list(settings(dl)), list(settings(torch)), rtol=1e-12, atol=1e-15)


def test_a_loader_gives_every_sample_once_in_a_new_order(device):
    parts = random_split(TensorDataset(dl.arange(23), dl.arange(23) * 2), [0.6, 0.4])
    assert [len(part) for part in parts] == [
        len(p) for p in torch.utils.data.random_split(range(23), [0.6, 0.4])
    ]
    loaders = [DataLoader(part, 4, shuffle=True) for part in parts]
    epochs = [
        [pair for loader in loaders for x, y in loader for pair in zip(x.tolist(), y.tolist(), strict=True)]
        for _ in range(2)
    ]
    assert epochs[0] != epochs[1] and sorted(epochs[0]) == [(n, 2 * n) for n in range(23)]
    assert [len(x) for x, _ in DataLoader(parts[0], 4, drop_last=True)] == [4, 4, 4]


def test_workers_are_refused():
    with pytest.raises(dl.Error, match="num_workers to be 0"):
        DataLoader([1], num_workers=2)
