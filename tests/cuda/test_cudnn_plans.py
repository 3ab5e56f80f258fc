"""The real cuDNN, as far as it goes with no GPU: its header, and its execution plans."""

import pytest

from bench.paper import step_program
from bench.workloads import STANDARD
from dlcore.backends.cuda.lowering.cudnn import conv_pass_of
from dlcore.backends.cuda.runtime import cudnn_api
from dlcore.ir.primitives import Conv, ConvInputGrad, ConvWeightGrad
from dlcore.ir.windows import ConvShape
from tests.backends.test_convolution import CASES, slide
from tests.cuda.cudnn_planner import planned
from tests.cuda.harness.cudnn_header import constants, documented_types, prototype
from tests.cuda.opening import require_harness

ENUMERATIONS = {
    cudnn_api.DescriptorType: "BACKEND_{}_DESCRIPTOR",
    cudnn_api.AttributeType: "TYPE_{}",
    cudnn_api.CudnnDataType: "DATA_{}",
    cudnn_api.HeurMode: "HEUR_MODE_{}",
    cudnn_api.NumericalNote: "NUMERICAL_NOTE_{}",
}


def test_every_constant_is_the_headers():
    ours = {name: value for name, value in vars(cudnn_api).items() if type(value) is int and name[0] != "_"}
    ours |= {f"ATTR_{name}": number for name, (number, _) in cudnn_api.ATTRIBUTES.items()}
    for enumeration in cudnn_api.IntEnum.__subclasses__():
        if enumeration.__module__ == cudnn_api.__name__:
            ours |= {ENUMERATIONS[enumeration].format(member.name): member.value for member in enumeration}
    assert ours == {name: constants()[name] for name in ours}


def test_every_prototype_is_the_headers():
    assert {name: prototype(name) for name in cudnn_api.PROTOTYPES} == cudnn_api.PROTOTYPES


def test_attributes_have_the_types_that_the_header_documents():
    """cuDNN itself checks the others, as it builds plans."""
    documented = {name: kind for name, kind in documented_types().items() if name in cudnn_api.ATTRIBUTES}
    assert len(documented) > 40
    assert documented == {name: cudnn_api.ATTRIBUTES[name][1].name for name in documented}


def passes_of(convolutions):
    return {
        conv_pass_of(kind(conv), precision, "float32" if kind is ConvWeightGrad else dtype)
        for conv in convolutions
        for kind in (Conv, ConvInputGrad, ConvWeightGrad)
        for precision, dtype in (("bfloat16", "bfloat16"), ("tf32", "float32"))
    }


def check_plans(convolutions, scratch):
    require_harness()
    banned = ("NONDETERMINISTIC", "REDUCED_PRECISION_REDUCTION", "DOWN_CONVERT_INPUTS", "WINOGRAD", "FFT")
    for (gpu, conv_pass), (engine, notes) in planned(passes_of(convolutions), scratch).items():
        assert engine is not None, (gpu, conv_pass)
        assert not {constants()[f"NUMERICAL_NOTE_{name}"] for name in banned} & set(notes), (gpu, engine)
        if min(conv_pass.conv.in_channels, conv_pass.conv.out_channels) >= 64:
            assert constants()["NUMERICAL_NOTE_TENSOR_CORE"] in notes, (gpu, engine)


def test_deterministic_plans_build_for_a_sample_of_layers(tmp_path):
    stem = ConvShape(256, 3, 64, 1, *[slide(224, 7, 2, 3)] * 2)
    wide = ConvShape(256, 64, 128, 1, *[slide(56, 3, 2, 1)] * 2)
    check_plans([stem, wide], tmp_path)


@pytest.mark.slow
def test_deterministic_plans_build_for_every_convolution_of_the_workloads(tmp_path):
    programs = [step_program(workload, "tf32") for workload in STANDARD.values()]
    algorithms = [getattr(op.primitive, "op", None) for program in programs for op in program.ops]
    convolutions = {op.conv for op in algorithms if isinstance(op, Conv)}
    assert len(convolutions) >= 20
    check_plans(convolutions, tmp_path)


@pytest.mark.slow
def test_an_odd_shape_is_planned_or_declined_and_is_no_failure(tmp_path):
    """A failure would switch cuDNN off for all layers."""
    require_harness()
    assert planned(passes_of(conv for conv in CASES.values() if conv.batch) - {None}, tmp_path)
