"""Results with chosen times, for testing what is computed from them."""

import random
from datetime import datetime, timezone

from jido.analysis.stats import summarize
from jido.schema.machine import Cpu, CpuCeilings, Environment, Machine, ReadRate
from jido.schema.record import Notice
from jido.schema.result import Case, Result, Round
from jido.schema.settings import Settings


def rounds(time_s, noise=0.01, count=24, processes=2, luck=0.0, seed=0):
    rng = random.Random(seed)
    offsets = [rng.lognormvariate(0, luck) for _ in range(processes)]
    return [
        Round(
            round=number,
            process=number % processes,
            samples_s=[time_s * offsets[number % processes] * rng.lognormvariate(0, noise)] * 5,
        )
        for number in range(count)
    ]


def timing(entries, calibration=100.0, **facts):
    facts = {"method": "wall_clock", "interleaved": True, "calls_per_sample": 1, **facts}
    return summarize(entries, yardstick_gflops=calibration, **facts)


def case(backend="numpy", time_s=1e-3, shape="8x8x8", seed=0, calibration=100.0, **fields):
    fields = {"status": "ok", "dtype": "fp32", "op": "matmul", **fields}
    if fields["status"] == "ok":
        fields.setdefault("timing", timing(rounds(time_s, seed=seed), calibration))
        fields["tflops"] = 1e-3 / time_s
    case_id = f"matmul.v1/{shape}/{fields['dtype']}/{backend}/eager/cpu"
    return Case(case_id=case_id, shape=shape, backend=backend, **fields)


def result(*cases, host="one", **settings):
    return Result(
        run_id="made-up",
        created_at=datetime(2026, 1, 1, tzinfo=timezone.utc),
        complete=True,
        settings=Settings(**settings),
        machine=Machine(fingerprint="f" * 64, host_id=host, cpu=Cpu(usable_cores=2)),
        environment=Environment(),
        results=list(cases),
    )


CONTENDED = [Notice(code="contended", message="Other processes used the cores.")]


MIB = 1 << 20


CEILINGS = CpuCeilings(
    threads=2,
    tflops={"fp32": 0.2, "bf16": 0.4},
    loops={"fp32": "AVX2 FMA", "bf16": "AVX-512 BF16"},
    triad_gbs=20,
    reads=[
        ReadRate(working_set_bytes=size * MIB, gbs=gbs)
        for size, gbs in ((1, 200), (4, 100), (16, 50), (256, 25))
    ],
)
