"""The check for a real GPU: what it records, and that a killed run loses nothing that had finished."""

import json
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest

import dlcore as dl
from bench.case import Case, Job
from bench.gpu_check import __main__ as gpu_check
from bench.gpu_check import record, stages, tables
from bench.gpu_check.launch_times import launch_times
from bench.gpu_check.layer_times import layer_times
from bench.gpu_check.scale import FULL
from bench.gpu_check.stages import PASSED, Verdict
from bench.processes import ROOT
from bench.reference import Reference
from tests.cuda.opening import require_harness

MACHINE = {"gpu": "a made-up GPU"}
STRONG = {"torch-eager": 12.0, "torch-graph": 6.0, "torch-compiled-graph": 4.0}


def case(workload, precision, peers=STRONG):
    figures = {name: {"seconds": seconds} for name, seconds in peers.items()}
    line = {"workload": workload, "precision": precision, "ours": {"seconds": 2.0}}
    return line | {"peers": figures, "problems": {}}


def timed(*cases):
    return {
        "benchmark": Verdict(PASSED, "", {"cases": {f"{c['workload']}:{c['precision']}": c for c in cases}})
    }


# The real check, but each command of a stage is replaced: it prints its lines, and then ends or hangs.
_WITH_STAND_INS = """
import json, sys
from bench.gpu_check import __main__, stages
from bench.gpu_check.commands import Command

def module(setup, name, *arguments, under=()):
    lines, hangs = json.loads(sys.argv[1]).get(name, ([], False))
    program = f"import time; [print(line, flush=True) for line in {lines}]; time.sleep({600 * hangs})"
    return Command(name, [sys.executable, "-c", program], setup.folder)

stages.Setup.module = module
sys.exit(__main__.main(sys.argv[2:]))
"""


def start(results, stand_ins, *arguments):
    command = sys.executable, "-c", _WITH_STAND_INS, json.dumps(stand_ins), "--rehearse", "--results", results
    return psutil.Popen([*command, *arguments], cwd=ROOT, stdout=subprocess.PIPE, text=True)


def left_after_a_kill(process, results, is_far_enough):
    """Kills the check, with no chance to clean up, once its file shows progress. Returns its stages."""
    path = results / "gpu-rehearsal.json"
    try:
        while not (path.exists() and is_far_enough(json.loads(path.read_text())["stages"])):
            with suppress(psutil.TimeoutExpired):
                pytest.fail(f"the check ended by itself, with status {process.wait(0.05)}")
    finally:
        with suppress(psutil.NoSuchProcess):
            process.suspend()
            for member in (*process.children(recursive=True), process):
                member.kill()
        process.communicate()
    assert not (results / "gpu.json").exists()
    return json.loads(path.read_text())["stages"]


def test_a_killed_run_leaves_its_finished_stages(tmp_path):
    stand_ins = {"train-float32": (['{"accuracy": 0.5}'], True)}
    process = start(tmp_path, stand_ins, "parity", "sanitizer", "train", "--minutes=1")

    def is_far_enough(found):
        is_training = found.get("train", {}).get("accuracy")
        return is_training and all(found[name]["result"] != "UNFINISHED" for name in ("parity", "sanitizer"))

    found = left_after_a_kill(process, tmp_path, is_far_enough)
    results = {name: stage["result"] for name, stage in found.items()}
    assert results == {"parity": "passed", "sanitizer": "passed", "train": "UNFINISHED"}
    assert found["train"]["accuracy"] == {"float32": 0.5}


def test_a_killed_benchmark_leaves_its_finished_cases(tmp_path):
    first = case("cnn", "bfloat16")
    stand_ins = {"benchmark-bfloat16": ([json.dumps(first)], True)}
    process = start(tmp_path, stand_ins, "benchmark", "--workloads", "cnn", "mlp", "--minutes=1")
    found = left_after_a_kill(process, tmp_path, lambda found: found.get("benchmark", {}).get("cases"))
    assert found["benchmark"]["cases"] == {"cnn:bfloat16": first}
    assert found["benchmark"]["result"] == "UNFINISHED"
    assert "not timed: mlp:bfloat16, cnn:default" in found["benchmark"]["summary"]


def test_the_tune_stage_writes_the_table_to_commit_and_names_a_wrong_kernel(tmp_path):
    line = {"architecture": "sm_90", "machine": MACHINE, "pass": "Conv", "microseconds": {"Im2col": 2.5}}
    lines = [json.dumps(line | {"rejected": {"WinogradConv": "wrong results"}})]
    process = start(tmp_path, {"tune": (lines, True)}, "tune", "--minutes=1")
    path = tmp_path / "gpu-rehearsal-timings.json"
    found = left_after_a_kill(process, tmp_path, lambda found: path.exists())
    assert "wrong results: WinogradConv for Conv" in found["tune"]["summary"]
    assert json.loads(path.read_text())["sm_90"]["timings"]["Conv"] == {"Im2col": 2.5}


def test_the_deadline_ends_a_run_and_fails_it(tmp_path):
    process = start(tmp_path, {"parity-mlp": ([], True)}, "parity", "--minutes=0.01")
    out, _ = process.communicate()
    assert process.returncode == 1 and "| parity | UNFINISHED | parity-mlp did not finish |" in out


@pytest.fixture
def on_a_gpu(monkeypatch):
    """Runs the check as on a GPU, but starts nothing. Returns the commands in the order they would start."""

    def run(*arguments, precisions=("float32", "tf32", "bfloat16")):
        started = []
        backend = SimpleNamespace(describe=lambda: MACHINE, precisions=precisions)
        monkeypatch.setattr(gpu_check, "get_backend", lambda name: backend)
        monkeypatch.setattr(gpu_check, "run_all", lambda commands, *_: started.extend(commands))
        gpu_check.main(list(map(str, arguments)))
        return started

    return run


def test_the_first_command_checks_correctness_and_names_the_second(on_a_gpu, tmp_path, capsys):
    names = [command.name for command in on_a_gpu("--results", tmp_path)]
    assert {"tests", "parity-resnet18", "train-bfloat16", "ranks"} <= set(names)
    assert not [name for name in names if name.startswith(("benchmark", "compile"))]
    assert f"python3 -m bench.gpu_check benchmark --results {tmp_path}\n" in capsys.readouterr().out


def test_the_benchmark_starts_with_the_resnets_in_bfloat16(on_a_gpu, tmp_path):
    commands = on_a_gpu("benchmark", "--results", tmp_path)
    timing = [command for command in commands if command.name.startswith("benchmark")]
    assert [c.name for c in timing] == ["benchmark-bfloat16", "benchmark-default", "benchmark-float32"]
    assert timing[0].arguments[3:5] == ["resnet18:bfloat16", "resnet9:bfloat16"]
    assert {"--profile", *FULL.peers} <= set(timing[0].arguments)


def test_a_gpu_without_bfloat16_records_nothing_under_that_name(on_a_gpu, tmp_path):
    commands = on_a_gpu("train", "benchmark", "--results", tmp_path, precisions=("float32",))
    assert commands and not [command.name for command in commands if "bfloat16" in command.name]


def test_speedup_is_bfloat16_over_the_fastest_mode(tmp_path):
    cases = [
        case("cnn", "bfloat16"),
        case("cnn", "default", STRONG | {"torch-graph": 3.0}),
        case("cnn", "float32", STRONG | {"torch-compiled-graph": 5.0}),
        case("mlp", "bfloat16", {"torch-eager": 10.0}),  # PyTorch's best modes did not run.
    ]
    record.Record(tmp_path / "gpu.json", MACHINE, None).update(timed(*cases))
    found = json.loads((tmp_path / "gpu.json").read_text())
    assert [found[f"speedup{kind}"] for kind in ("", "_default", "_float32", "_over_eager")] == [
        *({"cnn": 2.0}, {"cnn": 1.5}, {"cnn": 2.5}, {"cnn": 6.0, "mlp": 5.0})
    ]


@pytest.mark.parametrize(("machine", "tests_failed"), [(MACHINE, 0), ({"gpu": "another"}, None)])
def test_the_second_command_adds_to_the_tracked_file_of_the_same_gpu(
    machine, tests_failed, tmp_path, monkeypatch
):
    monkeypatch.setattr(record, "TRACKED", tmp_path / "tracked.json")
    record.Record(record.TRACKED, MACHINE, "abc").update({"tests": Verdict(PASSED, "", {"failed": 0})})
    record.Record(tmp_path / "gpu.json", machine, None).update(timed(case("cnn", "bfloat16")))
    found = json.loads((tmp_path / "gpu.json").read_text())
    assert (found["tests_failed"], found["speedup"]) == (tests_failed, {"cnn": 2.0})


def test_the_tracked_file_holds_only_what_a_gpu_measured():
    tracked = json.loads(record.TRACKED.read_text())
    assert record.headlines(tracked["stages"]).items() <= tracked.items()
    assert "compute capability" in tracked["machine"] if tracked["stages"] else tracked["gpu"] is None


def test_launches_stand_beside_pytorchs_layers(tmp_path):
    profile = {
        "launch_times": [["conv", "im2col", 3e-6], ["norm", "map", 1e-6], ["conv", "cuBLAS", 5e-6]],
        "layer_times": {"conv": 2e-6, "norm": 4e-6, "relu": 1e-6},
    }
    results = record.Record(tmp_path / "gpu.json", MACHINE, None)
    results.update(timed(case("cnn", "bfloat16") | profile))
    assert tables.launches(results)[0].markdown().splitlines()[4:9] == [
        "| conv | 8.0 | 2.0 | im2col | 3.0 |",
        "|  |  |  | cuBLAS | 5.0 |",
        "| norm | 1.0 | 4.0 | map | 1.0 |",
        "| relu | 0.0 | 1.0 |  |  |",
        "| **All** | 9.0 | 7.0 |  |  |",
    ]
    assert (
        tables.timings(results)[0].markdown().splitlines()[4]
        == "| cnn:bfloat16 | conv | 8.0 | 2.0 | cuBLAS |"
    )


@pytest.mark.cuda
def test_each_launch_is_timed_under_a_layer_that_pytorch_has_too(tmp_path, monkeypatch):
    for name in ("DLCORE_DEVICE", "TORCHINDUCTOR_CACHE_DIR"):  # The contenders set them.
        monkeypatch.setenv(name, "")
    lenet = Case("lenet", "epoch", 2, "cpu", "default")  # The device is PyTorch's.
    Reference(lenet, tmp_path)
    job = Job(lenet, tmp_path, dl.get_num_threads(), dropout=True)
    launches, layers = launch_times(job, 1), layer_times(job, 1)
    assert all(seconds > 0 for seconds in (*layers.values(), *(seconds for *_, seconds in launches)))
    assert {layer for layer, _, _ in launches} <= layers.keys() == {"", *map(str, range(12))}
    assert {layer for layer, kernel, _ in launches if "cuBLAS" in kernel} == {"0", "3", "7", "9", "11"}


@pytest.mark.slow
def test_the_rehearsal_passes(tmp_path):
    require_harness()
    assert gpu_check.main(["--rehearse", "--results", str(tmp_path)]) == 0
    found = json.loads((tmp_path / "gpu-rehearsal.json").read_text())
    assert found["stages"].keys() == stages.STAGES.keys() and found["tests_failed"] == 0
