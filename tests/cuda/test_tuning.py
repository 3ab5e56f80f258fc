"""`dlcore tune`, with a planted clock: each algorithm takes the time that a test gives it."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlcore import backends, cli, nn
from dlcore.backends.cuda import tuning
from dlcore.backends.cuda.backend import CudaBackend
from dlcore.backends.cuda.lowering import algorithms, timings
from dlcore.backends.cuda.lowering.algorithms import alternatives, candidates
from dlcore.backends.cuda.lowering.im2col import Im2col
from dlcore.backends.cuda.lowering.implicit_gemm import problem_of
from dlcore.backends.cuda.lowering.tiles import tile_for, tiles_to_time
from dlcore.backends.cuda.lowering.timings import ConvPass, label_of
from dlcore.backends.cuda.runtime.tuning_file import TuningFile
from dlcore.errors import DeviceError
from dlcore.ir.primitives import Conv, ConvInputGrad, ConvWeightGrad
from dlcore.ir.windows import ConvShape
from tests.backends.test_convolution import CASES, slide
from tests.cuda.test_first_use import plant

MACHINE = {"gpu": "NVIDIA H100 80GB", "driver": "13.0"}
WIDE = ConvShape(100, 64, 64, 1, slide(14, 3, pad=1), slide(14, 3, pad=1))
MODEL = """from dlcore import nn

def model(**arguments):
    return nn.Sequential(nn.Conv2d(1, 8, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(32, 2))
"""


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("DLCORE_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def favour(recorder, monkeypatch):
    """Plants a clock on which an algorithm takes 100 microseconds, or 1 if a kernel's name has the text."""

    def plant_clock(text):
        def now():
            graph, seconds = [], 0.0
            for request in recorder.requests:
                if request.method == "capture":
                    graph = request.arguments[0]
                elif request.method == "replay":
                    is_favoured = any(text in getattr(call.args[0], "name", "cuBLAS") for call in graph)
                    seconds += tuning._REPEATS * (1e-6 if is_favoured else 1e-4)
            return seconds

        monkeypatch.setattr(tuning, "perf_counter", now)

    monkeypatch.setattr(tuning, "_REPEATS", 2)
    monkeypatch.setattr(tuning, "_ROUNDS", 2)
    # Each tile is a kernel to build.
    monkeypatch.setattr(algorithms, "tiles_to_time", lambda *arguments: tiles_to_time(*arguments)[:1])
    return plant_clock


@pytest.fixture
def tune(tmp_path, capsys):
    (tmp_path / "net.py").write_text(MODEL)
    pixels = np.random.default_rng(0).integers(256, size=(40, 6, 6), dtype=np.uint8)
    np.savez(tmp_path / "data.npz", x=pixels, y=np.arange(40) % 2)

    def run(*options):
        named = f"{tmp_path / 'net.py'}:model", "--data", str(tmp_path / "data.npz"), "--batch-size=4"
        assert cli.main(["tune", *named, *options]) == 0, capsys.readouterr().err
        return capsys.readouterr().out

    return run


def kernels_of_a_new_process(recorder, batch=4):
    recorder.requests.clear()
    model = nn.Conv2d(1, 8, 3, 2, bias=False).to(CudaBackend(recorder))
    model.predict(np.zeros((batch, 1, 6, 6), np.float32), precision="bfloat16")
    return {kernel.name.removeprefix("dlcore_") for kernel in recorder.kernels}


@pytest.mark.cuda
@pytest.mark.filterwarnings("error")
def test_later_runs_take_the_fastest_until_it_is_forgotten(recorder, favour, tune):
    favour("cuBLAS")
    report = json.loads(tune("--precision=bfloat16", "--json"))
    assert [key.split()[0] for key in report["passes"]] == ["Conv", "ConvWeightGrad"]
    for found in report["passes"].values():
        assert next(iter(found["microseconds"].items())) == ("Im2col", 1) and not found["rejected"]
        assert found["microseconds"][found["untuned"]] == 100 and "ImplicitGemm" in found["untuned"]
    assert [path.name for path in Path(report["file"]).parent.iterdir()] == [Path(report["file"]).name]

    assert "conv_forward" not in kernels_of_a_new_process(recorder, batch=3)
    assert not recorder.count("capture")
    assert "conv_forward" in kernels_of_a_new_process(recorder, batch=5)
    assert report["file"] in tune("--forget")
    assert "conv_forward" in kernels_of_a_new_process(recorder)


@pytest.mark.cuda
def test_a_wrong_kernel_is_not_chosen_however_fast(recorder, favour, tune, monkeypatch):
    favour("conv_")
    plant(monkeypatch, "index >= rows", "index >= rows - 1")
    assert tune("--precision=bfloat16").count(": wrong results") == 2
    assert "conv_forward" not in kernels_of_a_new_process(recorder)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("layer", "fastest"),
    [
        (ConvPass(Conv(CASES["1x1 strided"]), "bfloat16", True), "ImplicitGemmConv"),
        (ConvPass(ConvInputGrad(CASES["3x3"]), "tf32"), "ImplicitGemmConv"),
        (ConvPass(ConvWeightGrad(CASES["3x3"]), "float32"), "WinogradConv"),
    ],
)
def test_each_kind_of_algorithm_agrees_and_is_timed(favour, layer, fastest):
    favour("conv_")
    found = tuning.measure(backends.get_backend("cuda"), layer)
    assert fastest in next(iter(found.microseconds)) and "Im2col" in found.microseconds and not found.rejected


@pytest.mark.cuda
def test_a_kernel_that_stores_nothing_does_not_pass_on_an_earlier_result(favour, monkeypatch):
    favour("")
    backend, layer = backends.get_backend("cuda"), ConvPass(Conv(CASES["1x1 strided"]), "bfloat16")
    monkeypatch.setattr(tuning, "alternatives", lambda *arguments: alternatives(*arguments)[:1] * 2)
    assert not tuning.measure(backend, layer).rejected
    plant(monkeypatch, "if (pixel == OUTSIDE) return;", "return;")
    assert not tuning.measure(backend, layer).microseconds


@pytest.mark.cuda
def test_an_algorithm_that_fails_is_left_out(favour, monkeypatch):
    def agrees(how, backend, operands):
        if not isinstance(how, Im2col):
            raise DeviceError("too many resources")
        return True

    favour("")
    monkeypatch.setattr(tuning, "agrees_with_general_path", agrees)
    found = tuning.measure(backends.get_backend("cuda"), ConvPass(Conv(CASES["3x3"]), "float32"))
    assert (list(found.microseconds), found.rejected) == (["Im2col"], {"WinogradConv": "too many resources"})


@pytest.mark.parametrize(("device", "message"), [("cuda:99", "no GPU to tune"), ("numpy", "only a GPU")])
def test_it_needs_a_gpu(capsys, device, message):
    assert cli.main(["tune", "cnn", "--device", device]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: text[:-9],
        lambda text: "[]",
        lambda text: "\udcff",
        lambda text: text.replace("2.5", "NaN"),
        lambda text: text.replace("2.5", '"fast"'),
        lambda text: text.replace("H100", "A100"),
    ],
)
def test_a_damaged_or_foreign_file_is_ignored_and_then_replaced(spoil):
    file = TuningFile(MACHINE)
    file.add({"old": {"Im2col": 2.5}})
    file.path.write_bytes(spoil(file.path.read_text()).encode(errors="surrogateescape"))
    with pytest.warns(UserWarning, match="(is damaged|on another GPU).*choices are ignored"):
        assert file.read() == {}
    file.add({"new": {"Im2col": 1}})
    file.add({"newer": {"Im2col": 1}})
    assert list(file.read()) == ["new", "newer"]


@pytest.mark.filterwarnings("error")
def test_timings_hold_for_one_gpu_and_its_versions():
    TuningFile(MACHINE).add({"pass": {"Im2col": 1}})
    other_gpu, upgraded = (TuningFile(MACHINE | new) for new in ({"gpu": "NVIDIA H100"}, {"driver": "14"}))
    assert other_gpu.read() == {} and not other_gpu.forget()
    with pytest.warns(UserWarning, match="other versions"):
        assert upgraded.read() == {}
    assert len(upgraded.forget()) == 1 and upgraded.read() == {}


class Vendors(Im2col):
    pass


def first(layer, tuned=None, library=Vendors, capability=(9, 0)):
    return label_of(next(candidates(layer, capability, library, tuned)))


@pytest.fixture
def commit(monkeypatch, tmp_path):
    def write(table):
        (tmp_path / "timings.json").write_text(json.dumps(table))
        timings.committed_timings.cache_clear()

    monkeypatch.setattr(timings, "COMMITTED", tmp_path / "timings.json")
    write({})
    yield write
    timings.committed_timings.cache_clear()


def test_tuning_comes_before_the_committed_table_and_that_before_the_rule(commit):
    layer = ConvPass(Conv(WIDE), "bfloat16")
    usual, *_, wgmma, _ = map(label_of, alternatives(layer, (9, 0)))
    narrow = ConvPass(Conv(WIDE._replace(in_channels=32)), "bfloat16")
    assert first(layer) == "Vendors" and first(narrow) != "Vendors"
    assert first(layer, library=lambda *settings: None) == usual and "wgmma" in wgmma

    commit({"sm_90": {"timings": {layer.key: {usual: 3, wgmma: 1, "Vendors": 2}}}})
    assert (first(layer), first(layer, capability=(8, 0))) == (wgmma, "Vendors")
    tuned = {layer.key: {"Im2col": 3, "Vendors": 2, "ImplicitGemmConv 7x7": 1}}
    assert (first(layer, tuned), first(layer, tuned, library=None)) == ("Vendors", "Im2col")


@given(
    st.sampled_from([Conv, ConvInputGrad, ConvWeightGrad]),
    *[st.sampled_from([3, 16, 24, 64, 512])] * 2,
    st.sampled_from(["bfloat16", "tf32"]),
    st.sampled_from([((8, 0), 163), ((8, 9), 99), ((9, 0), 227), ((10, 0), 227), ((12, 0), 99)]),
)
def test_every_tile_has_its_own_label_and_fits_the_gpu(kind, inputs, outputs, precision, gpu):
    (capability, kibibytes), op = gpu, kind(WIDE._replace(in_channels=inputs, out_channels=outputs))
    labels = [label_of(how) for how in alternatives(ConvPass(op, precision), capability)]
    assert len(set(labels)) == len(labels) > 2
    problem = problem_of(op, precision)
    tiles = tiles_to_time(problem, capability)
    assert tiles[0] == tile_for(problem, capability)
    assert all(tile.resources(problem).shared_bytes <= kibibytes << 10 for tile in tiles)
