"""The sections that time contenders side by side."""

import platform
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import geometric_mean
from typing import NamedTuple

import torch

import dlcore as dl
from bench.case import Case, Contender
from bench.contenders import ours
from bench.options import Options
from bench.processes import probe
from bench.race import Result
from bench.random_networks import random_names, workload_named
from bench.reference import step_flops
from bench.report import Figure, Row, Table, verdict
from bench.workloads import FINE_TUNING, STANDARD

_UNCOMPILED = ("torch-eager", "torch-channels-last")
# Compiling takes most of the benchmark's time, so only `step` does it in both layouts unless asked.
_TORCH, _OTHER_LAYOUT = (*_UNCOMPILED, "torch-compiled-channels-last"), ("torch-compiled",)
_SMALL_ENOUGH_FOR_NUMPY = ("mlp", "lenet", "cnn")
_HELD_TO_AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+bmi,+bmi2,+cx16,+f16c,+fma,+lzcnt,+movbe,+popcnt,+sse4.2,+xsave",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


class Target(NamedTuple):
    """A speed-up over the fastest peer whose name starts with `peer`."""

    factor: float
    peer: str = ""

    def __str__(self) -> str:
        return f"{self.factor:g}x {self.peer or 'fastest peer'}"

    def speedup(self, result: Result, results: Sequence[Result]) -> float | None:
        peers = [r for r in results if not r.contender.is_ours and r.contender.name.startswith(self.peer)]
        return min(peer.seconds for peer in peers) / result.seconds if peers else None


def _case(network: str, task: str = "step", device: str = "cpu") -> Case:
    workload = workload_named(network)
    return Case(network, task, workload.gpu_batch if device == "cuda" else workload.batch, device)


def _row(case: Case, result: Result) -> Row:
    return {
        "Workload": case.network,
        "Batch": str(case.batch),
        "Contender": result.contender.name,
        "ms": Figure(1e3 * result.seconds, "{:.4g}"),
        "First call, s": Figure(result.first_call, "{:.2f}"),
        "Peak MB": Figure(result.peak_megabytes, "{:.0f}"),
    }


def _rows(case: Case, results: Sequence[Result], *targets: Target, is_judged: bool = True) -> list[Row]:
    rows = [_row(case, result) for result in results]
    for row, result in zip(rows, results, strict=True):
        reached = {target: speedup for target in targets if (speedup := target.speedup(result, results))}
        if result.contender.is_ours and reached:
            row["Speed-up"] = ", ".join(f"{speedup:.2f}x" for speedup in reached.values())
            if is_judged and result.contender.options["device"] == "cpu":
                is_met = all(speedup >= target.factor for target, speedup in reached.items())
                row |= verdict(", ".join(map(str, reached)), is_met)
    return rows


def _mean_rows(races: Sequence[Sequence[Result]], target: Target) -> list[Row]:
    """The geometric mean of the speed-ups of each race's first contender."""
    speedups = [speedup for results in races if (speedup := target.speedup(results[0], results))]
    if len(speedups) < 2:
        return []
    mean = geometric_mean(speedups)
    row: Row = {"Workload": f"geometric mean of {len(speedups)}", "Speed-up": Figure(mean, "{:.2f}x")}
    return [row | verdict(str(target), mean >= target.factor)]


def _with_share(rows: list[Row], case: Case, results: Sequence[Result], peak: float) -> list[Row]:
    least_seconds = step_flops(case) / peak
    return [
        row | {"Share of peak": Figure(least_seconds / result.seconds, "{:.0%}")}
        for row, result in zip(rows, results, strict=True)
    ]


def _peak_note(peak: float) -> str:
    return (
        f"A large float32 matrix product ran at {peak / 1e9:.0f} GFLOP/s. A share of that peak counts the "
        "arithmetic of direct convolution, so Winograd's algorithm can pass 100%."
    )


def step(options: Options) -> Iterator[Table]:
    """The training step of every device, as a built-in model and as a user's own subclass."""
    if options.devices != ["cuda"]:
        yield _host_step(options)
    if "cuda" in options.devices:
        yield _gpu_step(options)


def _host_step(options: Options) -> Table:
    peak, device = probe("peak_flops", "numpy", gpu=False), options.host_device
    table, convolutional = Table("Training step on the CPU", notes=[_peak_note(peak)]), []
    for network in options.networks(STANDARD):
        contenders = [ours(device), ours(device, subclass=True)]
        if device == "cpu" and "numpy" in options.devices and network in _SMALL_ENOUGH_FOR_NUMPY:
            contenders.append(ours("numpy"))
        case = _case(network)
        results = options.race(case, contenders + options.rivals((*_TORCH, *_OTHER_LAYOUT, "jax")))
        targets = (Target(1.5, "jax"), Target(3, "torch")) if network == "mlp" else (Target(2),)
        table.rows += _with_share(_rows(case, results, *targets), case, results, peak)
        if network != "mlp":
            convolutional.append(results)
    table.rows += _mean_rows(convolutional, Target(3))
    return table


def _gpu_step(options: Options) -> Table:
    title = "Training step on the GPU"
    if not torch.cuda.is_available():
        return Table(title, notes=["Left out: this build of PyTorch cannot use the GPU."])
    peak = probe("peak_flops", "cuda", gpu=True)
    table = Table(title, notes=[_peak_note(peak)])
    peers = options.rivals((*_TORCH, *_OTHER_LAYOUT, "torch-reduce-overhead"))
    for network in options.networks(STANDARD):
        case = _case(network, device="cuda")
        results = options.race(case, [ours("cuda"), ours("cuda", subclass=True), *peers])
        table.rows += _with_share(_rows(case, results, Target(1), is_judged=False), case, results, peak)
    return table


def _against_peers(
    options: Options,
    cases: Sequence[Case],
    peers: Sequence[Contender],
    target: Target,
    environment: dict[str, str] | None = None,
) -> tuple[list[Row], list[list[Result]]]:
    races = [options.race(case, [ours(options.host_device), *peers], environment) for case in cases]
    return [row for pair in zip(cases, races, strict=True) for row in _rows(*pair, target)], races


def random_networks(options: Options) -> Iterator[Table]:
    """The training step of ten networks drawn from --seed."""
    cases = [_case(network) for network in options.networks(random_names(options.seed))]
    rows, races = _against_peers(options, cases, options.rivals((*_TORCH, "jax"), _OTHER_LAYOUT), Target(1.2))
    yield Table("Training step of random networks", rows + _mean_rows(races, Target(2)))


def avx2(options: Options) -> Iterator[Table]:
    """The training step with every contender held to AVX2."""
    title = "Training step, held to AVX2"
    if platform.machine().lower() not in ("x86_64", "amd64"):
        yield Table(title, notes=["Left out: this is no x86 processor."])
        return
    cases = [_case(network) for network in options.networks(("cnn", "resnet9"))]
    peers = options.rivals((*_TORCH, "jax"), _OTHER_LAYOUT)
    yield Table(title, _against_peers(options, cases, peers, Target(2), environment=_HELD_TO_AVX2)[0])


def predict(options: Options) -> Iterator[Table]:
    """Inference at batches of 1 and 256."""
    cases = [Case(network, "predict", batch) for network in options.networks(STANDARD) for batch in (1, 256)]
    peers = options.rivals((*_TORCH, "onnxruntime"), _OTHER_LAYOUT)
    rows, races = _against_peers(options, cases, peers, Target(2, "torch"))
    first_rows = [row for row in rows if row["Contender"] == ours(options.host_device).name]
    for row, results in zip(first_rows, races, strict=True):
        if speedup := Target(1, "onnxruntime").speedup(results[0], results):
            row["Over ONNX Runtime"] = Figure(speedup, "{:.2f}x")
    yield Table("Prediction", rows)


def fine_tuning(options: Options) -> Iterator[Table]:
    """The step of a ResNet that is frozen but for its head, and the step and inference of ResNet-50."""
    networks, peers = options.networks(FINE_TUNING), options.rivals(_UNCOMPILED, (*_TORCH, *_OTHER_LAYOUT))
    yield Table("Fine-tuning step", _against_peers(options, list(map(_case, networks)), peers, Target(2))[0])
    cases = [Case(name, "predict", batch) for name in networks if "frozen" not in name for batch in (1, 8)]
    peers += options.rivals(["onnxruntime"])
    yield Table("Prediction", _against_peers(options, cases, peers, Target(2, "torch"))[0])


def eager(options: Options) -> Iterator[Table]:
    """A hand-written loop of zero_grad, backward and step."""
    cases = [_case(network, "eager") for network in options.networks(("cnn", "resnet9"))]
    rows, _ = _against_peers(options, cases, options.rivals(_UNCOMPILED), Target(1.3, "torch-eager"))
    yield Table("A hand-written eager loop", rows)


def compiled(options: Options) -> Iterator[Table]:
    """A hand-written loop under dl.compile, against Trainer.step."""
    table, device = Table("A hand-written loop under dl.compile"), options.host_device
    for network in options.networks(("mlp", "cnn", "resnet9")):
        results = options.race(_case(network), [ours(device), ours(device, compiled_loop=True)])
        trainer, loop = (result.seconds for result in results)
        limit = 1.3 if network == "mlp" else 1.05
        row: Row = {
            "Workload": network,
            "Trainer.step, ms": Figure(1e3 * trainer, "{:.4g}"),
            "dl.compile, ms": Figure(1e3 * loop, "{:.4g}"),
            "Ratio": Figure(loop / trainer, "{:.2f}x"),
        }
        table.rows.append(row | verdict(f"at most {limit}x", loop / trainer <= limit))
    yield table


def memory(options: Options) -> Iterator[Table]:
    """The peak memory of a process that trains, against PyTorch's leanest mode."""
    table = Table("Peak memory of training")
    contenders = [ours(options.host_device), *options.rivals(_UNCOMPILED, (*_TORCH, *_OTHER_LAYOUT))]
    for network in options.networks(STANDARD):
        results = replace(options, rounds=0).race(_case(network), contenders)
        row: Row = {"Workload": network}
        row |= {f"{r.contender.name}, MB": Figure(r.peak_megabytes, "{:.0f}") for r in results}
        is_lowest = all(results[0].peak_megabytes < peer.peak_megabytes for peer in results[1:])
        table.rows.append(row | verdict("below PyTorch", is_lowest) if results[1:] else row)
    yield table


def threads(options: Options) -> Iterator[Table]:
    """The training step on two threads against one."""
    table = Table("Two threads against one")
    if dl.get_num_threads() < 2:
        yield replace(table, notes=["Left out: only one core is available."])
        return
    contenders = [replace(ours(options.host_device), name=f"{n} x dlcore", threads=n) for n in (1, 2)]
    for network in options.networks(("cnn", "resnet9")):
        one, two = (result.seconds for result in options.race(_case(network), contenders))
        row: Row = {
            "Workload": network,
            "One thread, ms": Figure(1e3 * one, "{:.4g}"),
            "Two threads, ms": Figure(1e3 * two, "{:.4g}"),
            "Speed-up": Figure(one / two, "{:.2f}x"),
        }
        table.rows.append(row | verdict("1.8x", one / two >= 1.8))
    yield table
