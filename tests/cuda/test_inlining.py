"""Formulas compute the draws and flattened images that they read, and counters change in place."""

import numpy as np
import pytest

import dlcore as dl
from bench.paper import step_program
from bench.workloads import STANDARD
from dlcore.backends.cuda.lowering.plan import Launch
from dlcore.backends.cuda.lowering.planner import plan_program

pytestmark = pytest.mark.cuda


def on_each_device(function, x):
    def run(device):
        dl.manual_seed(0)
        return dl.compile(function)(dl.tensor(x).to(device)).float().numpy()

    return run("cuda"), run("numpy")


def names(recorder):
    return [kernel.name.removeprefix("dlcore_") for kernel in recorder.kernels]


@pytest.mark.parametrize(
    ("shape", "dtype"), [((5, 68), "float32"), pytest.param((1024, 1024), "bfloat16", marks=pytest.mark.slow)]
)
def test_dropout_draws_inside_its_formula(recorder, shape, dtype):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    found, expected = on_each_device(lambda x: dl.nn.functional.dropout(x.to(getattr(dl, dtype)), 0.5), x)
    np.testing.assert_array_equal(found, expected)
    assert "uniform" not in names(recorder)


@pytest.mark.parametrize("shape", [(3, 8, 3, 5), (1, 3, 2, 7)])
def test_a_formula_reads_flattened_images_in_place(recorder, shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    found, expected = on_each_device(lambda x: x.flatten(1).relu(), x)
    np.testing.assert_array_equal(found, expected)
    assert names(recorder)[-1:] == ["map"] and "read_planes(int(i)" in recorder.kernels[-1].preamble


def test_a_pool_rounds_its_maxima_but_picks_them_unrounded(recorder):
    x = 1 + np.random.default_rng(0).random((2, 8, 4, 6), np.float32) / 64  # Many round alike.

    def pooled(x):
        x = x.detach().requires_grad_()
        y = dl.nn.functional.max_pool2d(x, 2).bfloat16()
        y.float().sum().backward()
        return dl.cat([y.detach().flatten().float(), x.grad.flatten()])

    np.testing.assert_array_equal(*on_each_device(pooled, x))
    pools = [kernel for kernel in recorder.kernels if "max_pool<" in "".join([kernel.body, *kernel.parts])]
    assert "unsigned short* y" in "".join([pools[0].entry, *pools[0].parts])


def test_the_counters_change_in_the_launch_that_updates_the_weights():
    program = step_program(STANDARD["mlp"], "float32")
    plan = plan_program(program)
    last = plan.steps[-1]
    changed = {plan.slot(value) for value in program.writes if value.size > 1}
    assert isinstance(last, Launch) and changed <= last.writes
