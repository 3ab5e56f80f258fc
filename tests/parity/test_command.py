"""`dlcore parity`, and its records."""

import json
from pathlib import Path

import pytest
from safetensors import safe_open

import dlcore as dl
from dlcore import nn
from dlcore.parity.record import FORMAT
from dlcore.storage import container
from tests.cli.conftest import command  # noqa: F401  (a fixture)
from tests.parity import faults
from tests.parity.cases import small_cnn
from tests.parity.faults import Faulty, Twin, a_thousandth_more, changing, is_second_conv

NETWORK = """
from dlcore import nn

class Network(nn.Module):
    def __init__(self):
        self.head = nn.Linear(784, 10)

    def forward(self, x):
        return self.head(x.flatten(1))

def broken():
    return nn.Linear(3, "ten")
"""


@pytest.fixture
def parity(command, monkeypatch):  # noqa: F811
    """Runs the command on a small batch, with `on` as the default device. The folder `run` holds a model."""
    Path("network.py").write_text(NETWORK)
    save(small_cnn(), "run")
    faults.install(monkeypatch, Twin())

    def run(*arguments, on="twin"):
        if isinstance(on, Twin):
            faults.install(monkeypatch, on)
        monkeypatch.setenv("DLCORE_DEVICE", getattr(on, "name", on))
        return command("parity", "--batch-size", "8", *arguments)

    return run


def save(model, folder):
    Path(folder).mkdir(exist_ok=True)
    dl.save(model, Path(folder, "model.safetensors"))


def refusal(result):
    status, output, errors = result
    assert (status, output) == (1, "") and "Traceback" not in errors
    return errors


def test_a_model_on_the_default_device(parity):
    status, output, _ = parity("run", on="cpu")
    assert status == 0
    assert "cpu and numpy agree" in output and "conv2" in output and output.endswith("passed\n")


def test_in_bfloat16(parity):
    assert parity("run", "--precision", "bfloat16")[0] == 0
    faulty = Faulty(changing(is_second_conv, faults.one_nan))
    status, output, _ = parity("run", "--precision", "bfloat16", on=faulty)
    assert status == 1 and "Conv giving bfloat16" in output.splitlines()[-1]


def test_no_arguments_check_every_built_in_model(parity, monkeypatch):
    for name in ("cnn", "resnet9", "resnet18"):
        monkeypatch.setitem(dl.models.BY_NAME, name, small_cnn)
    status, output, _ = parity("--json")
    report = json.loads(output)
    assert status == 0 and report["passed"]
    assert list(report["models"]) == list(dl.models.BY_NAME)
    assert report["models"]["mlp"]["devices"] == ["twin", "numpy"]
    assert report["models"]["mlp"]["layers"][2]["backward"]["tolerance"] == 1e-4


def test_a_failure_is_named_and_sets_the_status(parity):
    faulty = Faulty(changing(is_second_conv, a_thousandth_more))
    status, output, _ = parity("run", on=faulty)
    assert status == 1 and "layer 'conv2'" in output.splitlines()[-1]
    status, output, _ = parity("run", "--json", "--devices", "twin", "faulty")
    assert status == 1
    assert json.loads(output)["models"]["saved model"]["first_failure"]["layer"] == "conv2"


def test_a_model_of_ones_own(parity):
    assert parity("network.py:Network")[0] == parity("--model", "network.py:Network")[0] == 0
    assert "line 12" in refusal(parity("network.py:broken"))


def test_a_folder_that_needs_code(parity):
    namespace = {"__name__": "network"}
    exec(NETWORK, namespace)
    save(nn.Sequential(nn.Standardize(72, 90), namespace["Network"]()), "own")
    assert "--model file.py:function" in refusal(parity("own"))
    assert parity("own", "--model", "network.py:Network")[0] == 0


def test_a_required_device_is_the_one_checked(parity):
    status, output, _ = parity("run", "--require", "twin", on="numpy")
    assert status == 0 and "twin and numpy agree" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "two different devices, got numpy and numpy"),
        (["run", "--devices", "twin", "twin"], "two different devices"),
        (["run", "--devices", "tpu", "numpy"], "got 'tpu'"),
        (["run", "--require", "cuda:99"], "dlcore: error:"),
        (["run", "--require", "cuda:99", "--record", "record"], "dlcore: error:"),
        (["run", "--require", "cpu", "--devices", "twin", "numpy"], "not among --devices"),
        (["nowhere"], "expected a folder with a model.safetensors"),
        (["mlp", "--model", "network.py:Network"], "is itself a model"),
        (["run", "--record", "nowhere/record"], "no folder nowhere"),
        (["run", "--record", "run/model.safetensors"], "exists, and is no parity record"),
        (["run", "--against", "nothing"], "nothing"),
        (["run", "--against", "run/model.safetensors"], "is no parity record"),
        (["run", "--against", "network.py"], "damaged, or is no safetensors file"),
    ],
)
def test_refusals(parity, arguments, message):
    assert message in refusal(parity(*arguments, on="numpy"))


def test_the_three_modes_exclude_each_other(parity):
    assert parity("--record", "a", "--against", "b")[0] == 2


def test_a_record_from_one_device_passes_on_another(parity, device):
    assert parity("run", "--record", "record", on=device)[0] == 0
    Path("run").rename("moved")
    status, output, _ = parity("moved", "--against", "record")
    assert status == 0 and f"twin and {device} (recorded) agree" in output


def test_a_record_is_small_safetensors_with_a_version(parity):
    parity("mlp", "--record", "record")
    assert Path("record").stat().st_size < 40_000  # The weights alone take 940,000 bytes.
    with safe_open("record", framework="numpy") as file:
        assert sorted(file.keys()) == ["mlp/anchors", "mlp/residuals"]
        assert json.loads(file.metadata()["dlcore"])["description"]["parity_format"] == 1


@pytest.mark.parametrize("side", ["recording", "comparing"])
@pytest.mark.parametrize(
    ("fault", "layer"),
    [
        (changing(is_second_conv, a_thousandth_more), "conv2"),
        (changing(is_second_conv, faults.one_nan), "conv2"),
        (faults.last_of_equals_wins, "pool"),
    ],
    ids=["thousandth", "nan", "tie"],
)
def test_a_fault_on_either_machine_is_named(parity, fault, layer, side):
    recording, comparing = (Faulty(fault), "twin") if side == "recording" else ("twin", Faulty(fault))
    assert parity("run", "--record", "record", on=recording)[0] == (side == "recording")
    status, output, _ = parity("run", "--against", "record", on=comparing)
    assert status == 1 and f"layer '{layer}'" in output.splitlines()[-1]


def edit_record(change):
    arrays, description = container.read(Path("record"))
    change(arrays, description)
    container.write(Path("record"), arrays, description)


def test_the_recorded_numbers_alone_show_a_fault(parity):
    parity("run", "--record", "record", on=Faulty(changing(is_second_conv, a_thousandth_more)))
    edit_record(lambda _, description: description["models"]["saved model"].update(failure=None))
    _, output, _ = parity("run", "--against", "record", "--json")
    failure = json.loads(output)["models"]["saved model"]["first_failure"]
    assert (failure["layer"], failure["trial"]) == ("conv2", "recorded")
    assert failure["error"] == pytest.approx(1e-3, rel=0.4)


def test_a_record_of_something_else_is_refused(parity):
    parity("run", "--record", "record", on="numpy")
    assert "agrees with itself" in refusal(parity("run", "--against", "record", on="numpy"))
    assert "no record of mlp, only of saved model" in refusal(parity("mlp", "--against", "record"))
    assert "a batch of 8" in refusal(parity("run", "--against", "record", "--batch-size", "4"))
    model = dl.load("run/model.safetensors")
    model.conv2.weight.data = model.conv2.weight.numpy() * 1.001
    save(model, "run")
    assert "differs in 'conv2.weight'" in refusal(parity("run", "--against", "record"))
    model.relu2 = nn.Tanh()
    save(model, "run")
    assert "has other operations" in refusal(parity("run", "--against", "record"))


@pytest.mark.parametrize(("version", "shown"), [(None, "an earlier one"), ("9.9", "9.9")])
def test_another_versions_record_is_compared_only_if_the_programs_match(parity, version, shown):
    parity("run", "--record", "record", on="numpy")
    edit_record(lambda _, description: description.update(version=version))
    assert parity("run", "--against", "record")[0] == 0
    edit_record(lambda _, description: description["models"]["saved model"].update(program="another"))
    message = refusal(parity("run", "--against", "record"))
    assert shown in message and "the two versions' programs cannot be compared" in message


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda arrays, description: description.update(parity_format=FORMAT + 1), "same version of dlcore"),
        (lambda arrays, description: description.update(models=[1]), "malformed"),
        (lambda arrays, description: arrays.pop("saved model/anchors"), "malformed"),
        (lambda arrays, description: arrays.update({key: arrays[key][:0] for key in arrays}), "malformed"),
        (
            lambda arrays, _: arrays.update({"saved model/residuals": arrays["saved model/residuals"][1:]}),
            "lacks a sketch",
        ),
    ],
)
def test_a_malformed_record_is_refused(parity, change, message):
    parity("run", "--record", "record", on="numpy")
    edit_record(change)
    assert message in refusal(parity("run", "--against", "record"))


def test_a_damaged_record_is_refused(parity):
    parity("run", "--record", "record", on="numpy")
    whole = Path("record").read_bytes()
    for damaged in (whole[:-100], whole[:-1] + bytes([whole[-1] ^ 1])):
        Path("record").write_bytes(damaged)
        assert "damaged" in refusal(parity("run", "--against", "record"))
