"""Small launches run as one, and give what they would have given alone."""

from unittest import mock

import numpy as np
import pytest

import dlcore as dl
from bench.paper import step_program, step_traffic
from bench.workloads import STANDARD
from dlcore.backends.cuda.kernel import PAGE_ADDRESSES
from dlcore.backends.cuda.lowering import planner
from dlcore.backends.cuda.lowering.plan import GemmCall, Launch
from dlcore.ir import build
from tests.backends.oracle import check, sample
from tests.cuda.opening import require_harness
from tests.cuda.test_training import train
from tests.pytorch import assert_identical

pytestmark = pytest.mark.cuda


def test_a_step_gives_the_same_bits_merged_or_not(recorder):
    def outcome():
        recorder.requests.clear()
        trainer, losses = train(2)
        return trainer.model.state_dict() | {"losses": losses}, recorder.count("launch")

    merged, few = outcome()
    with mock.patch.object(planner, "merge_launches"):
        alone, many = outcome()
    assert_identical(merged, alone)
    assert few < many / 2


@pytest.mark.parametrize("batch", [2, 8, 37, 130])
def test_blocks_keep_to_their_strips_at_any_batch_size(batch):
    def losses(device):
        dl.manual_seed(0)
        model = dl.models.mlp(input_shape=(12,)).to(device)
        trainer = dl.Trainer(model, dl.nn.CrossEntropyLoss(), dl.optim.SGD(model.parameters(), 0.01))
        return [float(trainer.step(sample((batch, 12)), np.arange(batch) % 10)) for _ in range(2)]

    np.testing.assert_allclose(losses("cuda"), losses("numpy"), rtol=1e-4)


def check_more_arrays_than_a_page_holds():
    arrays = [sample((3,), seed=seed) for seed in range(PAGE_ADDRESSES + 30)]
    check("cuda", lambda *inputs: [build.elementwise(lambda x: x + 1, x) for x in inputs], *arrays)


def test_more_arrays_than_a_page_holds(recorder):
    check_more_arrays_than_a_page_holds()
    assert [kernel.name for kernel in recorder.kernels] == ["dlcore_note_addresses"] * 2 + ["dlcore_merged"]


def test_a_chain_waits_for_what_other_threads_wrote(recorder):
    def centred_often(x):
        for _ in range(8):
            x = build.elementwise(lambda x, total: x - total * 0.001, x, build.reduce("sum", x, (0,)))
        return x

    check("cuda", centred_often, np.abs(sample((60, 40))))
    assert recorder.count("launch") <= 2


@pytest.mark.parametrize(
    ("name", "precision", "most", "megabytes"),
    [
        ("mlp", "float32", 16, 15),
        ("mlp", "bfloat16", 10, 16),
        ("lenet", "bfloat16", 22, 22),
        ("cnn", "float32", 75, 1250),
        ("cnn", "bfloat16", 42, 255),
    ],
)
def test_a_workload_keeps_to_its_launches_and_bytes(name, precision, most, megabytes):
    traffic = step_traffic(STANDARD[name], precision)
    assert len(traffic) <= most
    assert sum(launch.nbytes for launch in traffic) <= megabytes * 1e6


def test_one_launch_updates_every_parameter():
    program = step_program(STANDARD["cnn"], "float32")
    plan = planner.plan_program(program)
    weights = {plan.slot(value) for value in program.writes if value.size > 1}
    assert len([step for step in plan.steps if not isinstance(step, GemmCall) and step.writes & weights]) == 1


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        pytest.param(
            name, precision, marks=[] if (name, precision) == ("cnn", "float32") else [pytest.mark.slow]
        )
        for name in STANDARD
        for precision in ("float32", "bfloat16")
    ],
)
def test_a_workload_compiles_whole_and_spills_no_register(name, precision):
    """The harness builds a merged kernel in parts, and only for the sizes that it can run."""
    require_harness()
    from dlcore.backends.cuda.runtime.gpu import cupy_kernel
    from tests.cuda.harness.source import compile_for_every_gpu, pieces_of

    steps = planner.plan_program(step_program(STANDARD[name], precision)).steps
    kernels = {step.kernel for step in steps if isinstance(step, Launch)}
    assert "dlcore_merged" in {kernel.name for kernel in kernels}
    for kernel in kernels:
        compile_for_every_gpu(
            "".join(pieces_of(cupy_kernel(kernel))), not kernel.cooperative, kernel.resources
        )
