"""Breaks the kernels in one place at a time, and checks that the tests notice. It needs the host harness.

python -m tests.cuda.mutate [FILE ...]
"""

import os
import re
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

from dlcore.backends.cuda import kernel
from tests.cuda.harness import build
from tests.cuda.opening import has_gpu

_ROOT = Path(__file__).parents[2]
_SECONDS_BEFORE_A_HANG = 40
_DID_NOT_COMPILE = 99

_MERGING = [
    "cuda/test_merging.py::test_more_arrays_than_a_page_holds",
    "cuda/test_merging.py::test_a_chain_waits_for_what_other_threads_wrote",
]
_IMPLICIT_GEMM = ["cuda/test_implicit_gemm.py::test_each_tile"]
_LARGE = "cuda/test_large_launches.py::"
# The tests that must notice a fault in each file.
_TESTS = {
    "attention.cu": ["cuda/test_attention.py::test_each_variant"],
    "common.cuh": [
        "backends/test_convolution.py::test_convolution[cuda-first layer]",
        "backends/test_pooling.py",
        "backends/test_reductions.py",
        f"{_LARGE}test_ties_nans_and_infinities_find_their_winners[bfloat16]",
        "cuda/test_precision.py::test_conversion_rounds_as_pytorch_does",
        "cuda/test_precision.py::test_convolution_is_within_its_roundings[first layer-bfloat16]",
    ],
    "conv.cu": ["backends/test_convolution.py", "cuda/test_algorithms.py"],
    "depthwise.cu": ["cuda/test_depthwise.py"],
    "direct.cu": ["backends/test_convolution.py", "cuda/test_depthwise.py"],
    "direct.cuh": ["cuda/test_depthwise.py"],
    "copy.cu": ["backends/test_copies.py", f"{_LARGE}test_copies"],
    "gather.cu": ["backends/test_copies.py"],
    "gemm.cuh": _IMPLICIT_GEMM,
    "implicit_gemm.cu": _IMPLICIT_GEMM,
    "interleave.cu": [f"{_LARGE}test_planes_become_channels_last_as_a_formula_reads_them"],
    "lines.cuh": ["backends/test_reductions.py", "backends/test_softmax.py"],
    "merged.cu": _MERGING,
    "merged.cuh": _MERGING,
    "norm.cu": ["backends/test_reductions.py", f"{_LARGE}test_moments_of_bfloat16"],
    "pool.cu": [
        "backends/test_pooling.py",
        f"{_LARGE}test_ties_nans_and_infinities_find_their_winners",
        f"{_LARGE}test_max_pooling_with_a_formula_on_its_wide_side[unlike axes-bfloat16]",
    ],
    "small_gemm.cu": ["cuda/test_small_gemm.py::test_random_products"],
    "epilogue.cu": ["cuda/test_epilogues.py::test_random_layers"],
    "random.cu": ["backends/test_random.py", "cuda/test_inlining.py::test_dropout_draws_inside_its_formula"],
    "slice.cu": [
        "compiler/test_layout.py::test_formulas_read_slices_in_place",
        "cuda/test_inlining.py::test_a_formula_reads_flattened_images_in_place",
    ],
    "recurrent.cu": ["backends/test_recurrent.py"],
    "reduce.cu": ["backends/test_reductions.py"],
    "resample.cu": ["backends/test_resampling.py"],
    "scan.cu": ["backends/test_indexing.py"],
    "scatter.cu": ["backends/test_indexing.py"],
    "sliding.cuh": ["backends/test_convolution.py"],
    "softmax.cu": ["backends/test_softmax.py"],
    "sort.cu": ["backends/test_indexing.py"],
    "sum.cu": ["backends/test_reductions.py", "backends/test_elementwise.py::test_fused_sums"],
    "sweep.cuh": [f"{_LARGE}test_max_pooling_with_a_formula_on_its_wide_side[3x3-float32]"],
    "winograd.cu": ["backends/test_convolution.py", "cuda/test_algorithms.py"],
}

_SWAPS = {
    " + ": " - ",
    " - ": " + ",
    " += ": " -= ",
    " * ": " + ",
    " / ": " % ",
    " % ": " / ",
    "__syncthreads();": "",
}
_STORE = re.compile(r"\](?= = )")


class Mutant(NamedTuple):
    file: str
    source: str
    description: str


def _changes(code: str) -> Iterator[tuple[int, int, str]]:
    """Each sign and each step of index arithmetic swapped, each barrier dropped, and each store moved."""
    for match in re.finditer("|".join(map(re.escape, _SWAPS)), code):
        yield *match.span(), _SWAPS[match[0]]
    if not re.match(r"\s*\w+ \w+\[", code):  # There, the brackets hold an array's size.
        for match in _STORE.finditer(code):
            yield *match.span(), " + 1]"


def mutants(file: str) -> Iterator[Mutant]:
    lines = kernel.read_file(file).split("\n")
    for number, line in enumerate(lines):
        for start, stop, replacement in _changes(line.partition("//")[0]):
            changed = line[:start] + replacement + line[stop:]
            source = "\n".join([*lines[:number], changed, *lines[number + 1 :]])
            yield Mutant(file, source, f"{file}:{number + 1}: {changed.strip()}")


def _run_tests(mutant: Mutant) -> int:
    """In a child process. Only the host builds a mutant: a refusal by NVRTC would prove nothing."""
    original, compile_on_host = kernel.read_file, build.run_compiler

    def compile_or_exit(*arguments, **options):
        try:
            return compile_on_host(*arguments, **options)
        except AssertionError:
            os._exit(_DID_NOT_COMPILE)

    kernel.read_file = lambda name: mutant.source if name == mutant.file else original(name)
    build.run_compiler, build.compile_for_every_gpu = compile_or_exit, lambda *source: None
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    signal.setitimer(signal.ITIMER_VIRTUAL, _SECONDS_BEFORE_A_HANG)  # CPU time: a busy machine is no hang.
    tests = [str(_ROOT / "tests" / name) for name in _TESTS[mutant.file]]
    return pytest.main(
        [*tests, "-x", "-m", "cuda", "--tb=no", "-p", "no:cacheprovider", "-p", "no:faulthandler"]
    )


def _outcome(mutant: Mutant) -> str:
    sys.stdout.flush()
    child = os.fork()
    if child == 0:
        try:
            os._exit(_run_tests(mutant))
        finally:
            os._exit(pytest.ExitCode.INTERNAL_ERROR)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    # A signal is a hang, or a division by zero.
    outcomes = {
        pytest.ExitCode.OK: "survived",
        pytest.ExitCode.TESTS_FAILED: "caught",
        _DID_NOT_COMPILE: "invalid",
    }
    return "caught" if code < 0 else outcomes[code]


def _check_file(file: str) -> bool:
    unchanged = Mutant(file, kernel.read_file(file), "")
    assert _outcome(unchanged) == "survived", f"the tests of {file} fail with no mutation"
    outcomes = []
    for mutant in mutants(file):
        outcomes.append(_outcome(mutant))
        if outcomes[-1] == "survived":
            print(f"survived: {mutant.description}")
    print(
        f"{file}:", ", ".join(f"{outcomes.count(name)} {name}" for name in ("caught", "survived", "invalid"))
    )
    return "caught" in outcomes and "survived" not in outcomes


def main(files: list[str]) -> int:
    if has_gpu():
        sys.exit("mutants run only on the host harness: hide the GPU with CUDA_VISIBLE_DEVICES=")
    # A cache of their own, since mutants skip NVRTC and are never needed again.
    with tempfile.TemporaryDirectory() as cache, mock.patch.object(build, "CACHE", Path(cache)):
        results = [_check_file(file) for file in files or _TESTS]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
