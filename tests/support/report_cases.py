"""Made-up results of the kinds that reports must show."""

from datetime import timedelta
from itertools import product

from jido.schema.model import ModelFacts
from jido.schema.profile import ModelProfile, Operator, Phase
from jido.schema.record import Notice
from jido.schema.result import Metric, Result, Speedup
from jido.schema.settings import Selection
from jido.schema.tuning import Candidate, Tuning
from jido.wording import SMALLEST_SHAPE_ONLY
from tests.support.made_up import case, result, rounds, timing

NASTY = '=1+1 <script>alert(1)</script><img src="x.png">'
NASTY += " $\\frac{$ \x1b[31m\u202e|`[a](b) @me {{ 7*7 }} 한"


def over(baseline, ratio, verdict="faster"):
    return Speedup(ratio=ratio, ci95=(ratio * 0.9, ratio * 1.1), verdict=verdict, baseline=baseline)


def mixed():
    """One winner, one that is slower, and two that look faster than either and must not rank."""
    return result(
        case("steady", 2e-3, speedup=over("steady", 1.0, "same")),
        case("quick", 1e-3, speedup=over("steady", 2.0)),
        case("widened", 1e-4, emulated=True, compute_dtype="bf16", speedup=over("steady", 20.0)),
        case("wrong", 1e-5).model_copy(update={"status": "incorrect", "reason": "all zeros"}),
    )


def swept(values=(64, 128, 256, 512)):
    cases = [
        case(backend, scale * m * 1e-6, f"{m}x256x256", device="cpu")
        for m in values
        for backend, scale in (("numpy", 2), ("pytorch", 1))
    ]
    return result(*cases, selections=[Selection(sweep={"m": list(values)})])


def on_day(day, *cases, host="one"):
    made = result(*cases, host=host)
    made.run_id, made.created_at = f"day-{day}", made.created_at + timedelta(days=day)
    return made


def models(names=("small.gguf", "large.gguf")):
    made = result()
    made.kind = "model"
    for size, name in enumerate(names, start=1):
        made.models.append(
            ModelFacts(name=name, format="gguf", size_bytes=size << 30, quantization="Q4_K_M")
        )
        for tokens in (128, 512):
            for op, metric in (
                ("prompt", "prompt_tokens_per_s"),
                ("generate", "generation_tokens_per_s"),
            ):
                params = {"model": name, "prompt_tokens": tokens, "batch": 1, "new_tokens": 32}
                row = case("llama.cpp", size * 0.5, None, op=op, dtype="Q4_K_M", params=params)
                row.case_id, row.tflops = f"{op}/{name}/{tokens}", None
                rate = (tokens if op == "prompt" else 32) / (size * 0.5)
                first = Metric(
                    name="time_to_first_token", value=size * 0.5, unit="s", higher_is_better=False
                )
                row.metrics = [first] * (op == "prompt")
                row.metrics += [
                    Metric(name=metric, value=rate, unit="tokens/s", higher_is_better=True)
                ]
                made.results.append(row)
    return made


def timed(time_s, samples):
    """In rounds of five samples."""
    return timing(rounds(time_s, noise=0.05, count=samples // 5))


def forward(calls=(300, 50)):
    """One model on two engines, of which the second is twice as fast."""
    made = result()
    made.kind, made.models = "model", [ModelFacts(name="net", format="onnx", size_bytes=1 << 20)]
    for speed, (engine, count) in enumerate(zip(("pytorch", "openvino"), calls, strict=True), 1):
        row = case(engine, shape=None, op="infer", timing=timed(0.01 / speed, count))
        row.params, row.tflops, row.samples_per_call = {"model": "net", "batch": 1}, None, 1
        row.device, row.speedup = "cpu", over("pytorch", speed)
        rate = {"value": 100 * speed, "unit": "samples/s", "higher_is_better": True}
        row.metrics = [Metric(name="samples_per_s", **rate)]
        made.results.append(row)
    return made


def tuned():
    """The faster engine was tried only briefly, and was over the limit on the error."""
    made = forward()
    candidates = [
        Candidate(
            **{"mode": "eager", "dtype": "fp32", "threads": 2, "streams": 1, "batch": 1},
            **row.model_dump(include={"backend", "case_id", "device"}),
            **row.timing.model_dump(include={"p99_s", "median_s"}),
            label=row.label,
            samples_per_s=row.metrics[0].value,
            samples=5 * len(row.timing.rounds),
            error=error,
            standing=standing,
        )
        for row, error, standing in zip(
            made.results, (0.0, 0.5), ("chosen", "over_error"), strict=True
        )
    ]
    made.tuning = Tuning(
        model="net", max_p99_s=0.05, max_error=0.02, choice=candidates[0], candidates=candidates
    )
    return made


def profiled(count=14):
    rows = [
        Operator(
            **{"op": "matmul", "dtype": "fp32", "phase": "forward", "calls": 1, "bytes": 1e6},
            shape=f"{n}x64x64",
            time_s=0.1 / n,
            share=1 / count,
            flops=n * 1e6,
            replayable=True,
            not_replayed="the budget was spent" if n > 2 else None,
            layers=[f"encoder.layers.{n}.attention.output.dense (Linear)"],
        )
        for n in range(1, count + 1)
    ]
    made, total_s = result(), sum(row.time_s for row in rows)
    made.kind = "profile"
    made.profile = ModelProfile(
        **{"model": "net", "backend": "pytorch", "device": "cpu"},
        from_trace=False,
        is_local=True,
        total_s=total_s,
        phases=[Phase(name="forward", total_s=total_s, profiled_s=total_s, passes=3)],
        operators=rows,
    )
    return made


def hostile(name=NASTY):
    """The name is wherever a file has text that a report shows."""
    made = models((name, "plain"))
    made.machine.cpu.model = made.environment.os = name
    made.environment.findings = [Notice(code=name, message=name)]
    warned = {"warnings": [Notice(code=name, message=name)], "speedup": over(name, 2.0)}
    for size in (64, 128, 256):
        shape = f"{size}x{size}x{size}"
        made.results += [case(name, 2e-3, shape), case(f"{name}2", shape=shape, **warned)]
    made.results += [
        case(op=name, dtype=name, shape=name, device=name, params={name: name}, **warned),
        case("broken", status="crashed", reason=name),
    ]
    return made


FIVE = ("pytorch", "numpy", "onnxruntime", "openvino", "jax")


SEVEN = (*FIVE, "tensorflow", "tinygrad")


OPS = ("matmul", "attention", "conv2d", "mlp")


CEILINGS = {
    "threads": 2,
    "tflops": {"fp32": 0.25, "bf16": None},
    "triad_gbs": 20.0,
    "reads": [{"working_set_bytes": 1 << 28, "gbs": 24.0}],
}


def large(backends=FIVE, ops=OPS, devices=("cpu",), crashing=()):
    """Like a default run: fp32 is native, and the others are emulated and mostly skipped."""
    cases = []
    for device, op, dtype, size in product(devices, ops, ("fp32", "fp16", "bf16"), (8, 16, 32)):
        for number, backend in enumerate(backends):
            own = {"op": op, "dtype": dtype, "device": device, "emulated": dtype != "fp32"}
            if backend in crashing:
                own.update(status="crashed", reason="the worker ended with signal 11. " * 5)
            elif own["emulated"] and size == 32:
                own.update(status="skipped", reason=SMALLEST_SHAPE_ONLY)
            elif dtype == "fp32":
                own.update(peak_share_pct=80 / (1 + number), bound="compute")
            cases.append(case(backend, 5e-3 * (1 + number), f"{size}x8x8", len(cases), **own))
    cases[0].warnings = [Notice(code="contended", message="Other programs used the cores.")]
    return Result.model_validate({**result(*cases).model_dump(), "ceilings": [CEILINGS]})
