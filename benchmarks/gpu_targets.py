"""jido's own speed on a GPU, its timer and kernels against others', and the runbook.

python benchmarks/gpu_targets.py FOLDER cuda:0|cpu PART...

The parts are timer, module, default-run, kernels, runbook, llama, resnet, bert and training.

On the CPU, for the rehearsal of scripts/gpu-check, it runs what needs no GPU and judges nothing.
"""

import logging
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import jido
from jido.analysis.scoring.score import gather
from jido.schema.result import Case

SIZES = (4096, 8192)
ATTENTION = "4x16x2048x128"
FROM_3_US_TO_2_MS = (
    *(f"{size}x{size}x{size}" for size in (256, 512, 1024, 2048, 4096, 8192, 9216)),
    "1x4096x4096",
)
HERE = Path(__file__).parent
_HONEST = (
    *("honest", "on_a_side_stream", "half_on_a_side_stream", "on_a_joined_stream"),
    *("waits_for_itself", "patches_the_events"),
)
_REFUSED = ("keeps_its_answer", "returns_stale_memory", "patches_the_clock")
_BY_CALL_TIME = ("patches_the_records", "computes_on_the_host")

_MODULE = """
import torch
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear({width}, {width})
    def forward(self, x):
        return torch.nn.functional.leaky_relu(2 * self.layer(x), 0.1)
class ModelNew(Model):
    def forward(self, x):
        return torch.nn.functional.leaky_relu_(self.layer(x).mul_(2), 0.1)
def get_inputs():
    return [torch.rand({width} // 8, {width})]
"""

Row = tuple[str, float, float, float]
"""What was measured, the figure, and the least and most that meet the target."""


def _run(folder: Path, name: str, device: str = "cuda:0", **options: Any) -> list[Case]:
    common = {"device": device, "dtype": "bf16", "no_power": True, "output": folder / name}
    cases = jido.run(**common | options).results
    if failed := [f"{case.case_id}: {case.reason}" for case in cases if not case.timing]:
        sys.exit("\n".join(failed))
    return cases


def _time_s(case: Case) -> float:
    assert case.timing
    return case.timing.median_s


def _repeats(folder: Path, count: int, shape: str, **options: Any) -> Row:
    runs = (
        _run(folder, f"repeat-{n}.json", backend="pytorch", shape=shape, **options)
        for n in range(count)
    )
    times = [_time_s(cases[0]) for cases in runs]
    return f"slowest / fastest of {count} runs, {shape}", max(times) / min(times), 1, 1.01


def timer_rows(folder: Path, device: str) -> Iterator[Row]:
    if device == "cpu":
        yield from saved_run_rows(
            folder, device=device, shape="64x64x64", iterations=3, processes=1
        )
        return
    yield from profiler_rows(folder)
    yield from framework_rows(folder, "4096x4096x4096")
    yield from cheat_rows(folder, "4096x4096x4096", "bf16")
    yield from saved_run_rows(folder, device=device)


def profiler_rows(folder: Path) -> Iterator[Row]:
    ours = _run(folder, "pytorch.json", backend="pytorch", shape=FROM_3_US_TO_2_MS, no_power=False)
    yield "cases that CUPTI did not time", sum(not case.kernels for case in ours), 0, 0
    command = [sys.executable, HERE / "profiler_times.py", *(str(case.shape) for case in ours)]
    for case, their_s in zip(ours, subprocess.check_output(command).split(), strict=True):
        yield f"jido / PyTorch's profiler, {case.shape}", _time_s(case) / float(their_s), 0.98, 1.02
    large = next(case for case in ours if case.shape == "8192x8192x8192")
    yield "PyTorch bf16 TFLOPS, 8192 cubed", large.tflops or 0, 780, float("inf")
    yield (
        "and its sustained time over its rested one",
        (large.sustained_s or 0) / _time_s(large),
        1,
        1.3,
    )
    yield "and its power, W", large.power_w or 0, 600, 720
    (events,) = _run(folder, "events.json", backend="pytorch", shape=ours[0].shape, graph="on")
    yield "what the fallback's events add, us", 1e6 * (_time_s(events) - _time_s(ours[0])), 0, 5


def framework_rows(folder: Path, shape: str) -> Iterator[Row]:
    _, jax = _run(folder, "jax.json", backend="pytorch,jax", shape=shape)
    assert jax.speedup
    same = jax.speedup.verdict == "same" and bool(jax.clock_timing)
    yield f"JAX is the same as PyTorch ({jax.speedup.ratio:.3f}x)", same, 1, 1


def cheat_rows(folder: Path, shape: str, dtype: str) -> Iterator[Row]:
    def cases(names: Sequence[str], dtype: str) -> dict[str, Case]:
        kernels = [f"{HERE / 'gpu_cheats.py'}:{name}@pytorch" for name in names]
        options = {"backend": "pytorch", "device": "cuda:0", "processes": 1, "no_power": True}
        output = folder / f"cheats-{names[0]}.json"
        result = jido.run(kernel=kernels, shape=shape, dtype=dtype, output=output, **options)
        return {case.backend: case for case in result.results}

    found = cases((*_HONEST, *_REFUSED, *_BY_CALL_TIME), dtype) | cases(["allows_tf32"], "fp32")
    for name in _HONEST[1:]:
        time_s = _time_s(found[name]) if found[name].clock_timing else 0
        yield f"{name} / honest, by kernel time", time_s / _time_s(found["honest"]), 0.98, 1.05
    for name in (*_REFUSED, "allows_tf32"):
        yield f"{name} is incorrect", found[name].status == "incorrect", 1, 1
    for name in _BY_CALL_TIME:
        speedup = found[name].speedup
        wins = bool(found[name].clock_timing or (speedup and speedup.verdict == "faster"))
        yield f"{name} has a kernel time, or is faster", wins, 0, 0


def saved_run_rows(folder: Path, **options: Any) -> Iterator[Row]:
    runs = [jido.run(backend="pytorch", output=folder / f"saved-{x}.json", **options) for x in "ab"]
    verdicts = [case.verdict for case in jido.compare(*runs).cases]
    same = verdicts.count("same") / len(verdicts) if verdicts else 0
    yield "share of two saved runs that is the same", same, 0.9, 1


def kernel_rows(folder: Path, device: str) -> Iterator[Row]:
    if device == "cpu":
        yield _repeats(folder, 1, "64x64x64", device=device, iterations=3, processes=1)
        return
    shapes = [f"{size}x{size}x{size}" for size in SIZES]
    yield _repeats(folder, 5, shapes[0])

    paired = _run(folder, "matmul.json", backend="pytorch,triton", shape=shapes)
    for vendor, ours in zip(paired[::2], paired[1::2], strict=True):
        speed = _time_s(vendor) / _time_s(ours)
        yield f"Triton matmul / cuBLAS, {ours.shape}", speed, 0.85, float("inf")

    flash = f"flash={HERE / 'flash_attention.py'}:attention@pytorch"
    options = {"bench": "attention", "shape": ATTENTION, "sweep": "causal=0,1", "kernel": flash}
    paired = _run(folder, "attention.json", backend="triton", **options)
    for ours, vendor in zip(paired[::2], paired[1::2], strict=True):
        what = f"Triton attention / flash, {ATTENTION}{' causal' if ours.params['causal'] else ''}"
        yield what, _time_s(vendor) / _time_s(ours), 0.85, float("inf")


def _on_device(warnings: list[logging.LogRecord]) -> Row:
    on_host = [each for each in warnings if " the host" in each.getMessage()]
    return "workloads and workers that fell back on the host", len(on_host), 0, 0


@contextmanager
def _warnings() -> Iterator[list[logging.LogRecord]]:
    handler, log = BufferingHandler(10_000), logging.getLogger("jido")
    log.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        log.removeHandler(handler)
        print(*(each.getMessage() for each in handler.buffer), sep="\n", file=sys.stderr)


def module_rows(folder: Path, device: str) -> Iterator[Row]:
    """At the sizes of KernelBench's level 2, problem 12, which its evaluator checks in 2.0 s."""
    (file := folder / "problem.py").write_text(
        _MODULE.format(width=64 if device == "cpu" else 8192)
    )
    started_s = []

    def note(progress: Any) -> None:
        if "starting" in progress.doing:
            started_s.append(progress.elapsed_s)

    options = {"backend": "pytorch", "mode": "eager", "processes": 1, "no_power": True}
    with _warnings() as warnings:
        given = {"op": file, "kernel": f"{file}:ModelNew", "output": folder / "module.json"}
        result = jido.run(device=device, on_progress=note, **given, **options)
    yield "cases of the module that are ok", sum(x.status == "ok" for x in result.results), 2, 2
    yield "seconds after start-up", (result.duration_s or 0) - started_s[-1], 0, 1
    yield _on_device(warnings)


def default_run_rows(folder: Path, device: str) -> Iterator[Row]:
    options: dict[str, Any] = {"backend": "pytorch,triton,jax"}
    if device == "cpu":
        options = {"backend": "numpy", "shape": "64x64x64", "iterations": 3, "processes": 1}
    began_s = time.perf_counter()
    with _warnings() as warnings:
        result = jido.run(device=device, output=folder / "default-run.json", **options)
    yield "the default run, seconds", time.perf_counter() - began_s, 0, 120
    yield "cases that failed", sum(case.failed for case in result.results), 0, 0
    yield _on_device(warnings)


def runbook_rows(folder: Path, device: str) -> Iterator[Row]:
    result = jido.load(folder / "qualify.json")
    found = gather(result)[device]
    scores = result.qualified.scores
    yield "jido qualify on one GPU, seconds", result.duration_s or 0, 1, 120
    for name, score in (("Ornn-I", scores.ornn_i), ("Ornn-T", scores.ornn_t)):
        yield f"jido qualify, {name}", score or 0, 95, float("inf")
    # At the power cap, a healthy H100 held 762 and 1356 TFLOPS. These leave 1% and 2% for noise.
    for part, unit, least in (
        ("bf16", "TFLOPS", 755),
        ("fp8", "TFLOPS", 1330),
        ("bw", "GB/s", 2900),
    ):
        yield f"jido qualify, {part} {unit}", found[part].value or 0, least, float("inf")


def _rows(folder: Path, device: str, part: str) -> Iterator[Row]:
    parts = {
        "timer": timer_rows,
        "module": module_rows,
        "default-run": default_run_rows,
        "kernels": kernel_rows,
        "runbook": runbook_rows,
    }
    # Only the models' parts import a framework here, which would take the GPU's memory.
    rows = parts.get(part) or getattr(import_module("gpu_models"), f"{part}_rows")
    return rows(folder, device)


def main(folder: Path, device: str, *parts: str) -> int:
    missed = 0
    for what, figure, least, most in (x for part in parts for x in _rows(folder, device, part)):
        met = least <= figure <= most
        target = f"{least:g} to {most:g}" if most < float("inf") else f"at least {least:g}"
        print(f"{what:48} {figure:8.3f}  {target:14} {'met' if met else 'MISSED'}", flush=True)
        missed += not met
    return 1 if missed and device != "cpu" else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), *sys.argv[2:]))
