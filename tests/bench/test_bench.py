import json

import numpy as np
import pytest

from bench.__main__ import main
from bench.case import Case, Contender, Job
from bench.contenders import jax_jit, ours
from bench.processes import Failure
from bench.race import Result, race
from bench.random_networks import random_names, workload_named
from bench.reference import Reference, agrees, step_flops
from bench.sections.races import Target


def test_a_section_checks_times_and_reports(tmp_path, capsys):
    flags = "step --workloads mlp --peers torch-eager --devices numpy --rounds 1 --seconds 0 --results"
    assert main([*flags.split(), str(tmp_path)]) == 0
    rows = json.loads((tmp_path / "step.json").read_text())["tables"][0]["rows"]
    assert [row["Contender"] for row in rows] == ["dlcore-numpy", "dlcore-numpy-subclass", "torch-eager"]
    assert "Speed-up" in rows[0]
    assert "| mlp | 128 | torch-eager |" in capsys.readouterr().out


@pytest.mark.parametrize("section", ["fit", "drift"])
def test_the_probes_run(tmp_path, section):
    assert main([section, "--workloads=mlp", "--devices=numpy", "--steps=4", f"--results={tmp_path}"]) == 0
    assert json.loads((tmp_path / f"{section}.json").read_text())["tables"][0]["rows"][0]["Workload"] == "mlp"


def test_a_wrong_result_is_never_timed(monkeypatch):
    expected = Reference.expected
    monkeypatch.setattr(Reference, "expected", lambda self: expected(self) * 1.001)
    with pytest.raises(Failure, match="dlcore-numpy on lenet gave"):
        race(Case("lenet", "predict", 2), [ours("numpy")], rounds=1, seconds=0)


def test_the_check_notices_a_missing_update_and_nan():
    assert agrees("step", np.array([2.3, 2.001]), np.array([2.3, 2.0]))
    assert not agrees("step", np.array([2.3, 2.3]), np.array([2.3, 2.0]))
    assert not agrees("step", np.array([2.3, np.nan]), np.array([2.3, 2.0]))


def test_jax_trains_the_same_network_as_pytorch(tmp_path):
    case = Case("random-0-9", "step", 4)
    reference = Reference(case, tmp_path)
    reference.translate_for("jax_jit")
    step, batches = jax_jit.prepare(Job(case, tmp_path, threads=1, dropout=False))
    assert agrees("step", np.array([float(step(*batches[0])) for _ in range(2)]), reference.expected())


def test_a_speed_up_is_over_the_fastest_peer_that_the_target_names():
    results = [Result(ours("cpu"), 0, 0, [1.0]), Result(ours("numpy"), 0, 0, [0.5])]
    results += [
        Result(Contender(name, "peer"), 0, 0, [time])
        for name, time in (("jax", 2), ("torch-a", 5), ("torch-b", 3))
    ]
    assert [Target(2, peer).speedup(results[0], results) for peer in ("", "torch", "onnx")] == [2, 3, None]


def test_flops_count_three_passes_and_two_for_the_first_layer():
    assert step_flops(Case("mlp", "step", 8)) == 2 * 8 * (2 * 784 * 256 + 3 * 256 * 128 + 3 * 128 * 10)


def test_random_networks_are_valid_and_follow_from_their_name():
    names = random_names(0) + random_names(1)
    flops = [[step_flops(Case(name, "step", workload_named(name).batch)) for name in names] for _ in range(2)]
    assert flops[0] == flops[1]
    assert len(set(flops[0])) == 20
