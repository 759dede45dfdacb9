"""Real results of an H100, and what the same runs hold when CUPTI times them."""

import gzip
import json
import math
import random
import tarfile
from datetime import timedelta
from functools import cache
from statistics import median

from jido.analysis.derive import derive
from jido.schema.result import Result
from tests.support.made_up import CEILINGS
from tests.support.rigs import DATA

KERNEL = "nvjet_tst_128x256_64x4_2x1_v_bz_coopA_NNT"
_EVENTS_ADD_S = 3e-6


def recorded(name="default-run"):
    packed = DATA / "released-b654485" / "h100" / f"{name}.json.gz"
    return Result.model_validate_json(gzip.decompress(packed.read_bytes()))


def h100_files(folder):
    """A folder of all those results, with the machine's recording."""
    if not (own := folder / ".h100").exists():
        with tarfile.open(DATA / "gpu-checks" / "h100-runbook.tar.gz") as archive:
            archive.extractall(own, filter="data")
        for packed in (DATA / "released-b654485" / "h100").iterdir():
            (own / packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))
    return own


@cache
def _real_samples_s():
    """CUPTI's times of products of several sizes."""
    packed = DATA / "h100-traces" / "activity-records.json.gz"
    return [
        [sum(end - start for start, end, _ in sample) / 1e9 for sample in samples]
        for name, samples in json.loads(gzip.decompress(packed.read_bytes())).items()
        if name.startswith("matmul")
    ]


def _scattered(time_s, rng):
    """Gives samples that scatter as those of the real kernel that is nearest in time."""
    real_s = min(_real_samples_s(), key=lambda own: abs(math.log(median(own) / time_s)))
    return lambda _: time_s * rng.choice(real_s) / median(real_s)


def _retimed(timing, method, seconds):
    """`seconds` gives a sample from the recorded one."""
    rounds = [
        each.model_copy(update={"samples_s": list(map(seconds, each.samples_s))})
        for each in timing.rounds
    ]
    return timing.model_copy(update={"method": method, "rounds": rounds})


def _later(result, day):
    result.run_id, result.complete = f"{day:032x}", True
    result.created_at += timedelta(days=day)
    derive(result)
    return result


def by_cupti(name="default-run", day=1, change=lambda case: 1.0):
    """Each case has the kernel time of its task's baseline, and its own recorded call times."""
    result, rng, kernels_s = recorded(name), random.Random(day), {}
    for case in (case for case in result.results if case.timing):
        task = case.op, case.shape, case.dtype
        kernel_s = kernels_s.setdefault(task, case.timing.median_s - _EVENTS_ADD_S) * change(case)
        call = case.clock_timing or case.timing
        case.clock_timing = _retimed(call, "wall_clock+clean+rested", float)
        case.timing = _retimed(call, "cupti+clean+rested", _scattered(kernel_s, rng))
        case.kernels, case.held_clock_mhz = [KERNEL], 1980.0
    return _later(result, day)


def on_cpu(time_s=1e-3):
    """The smallest products of the default run, as that machine's CPU might take them."""
    result = recorded()
    result.results = [case for case in result.results if case.shape == "256x256x256"]
    result.ceilings = [CEILINGS]
    for case in result.results:
        case.case_id, case.device = case.case_id.replace("cuda:0", "cpu"), "cpu"
        case.threads, case.power_w, case.clock_timing = CEILINGS.threads, None, None
        case.timing = _retimed(case.timing, "wall_clock", lambda _: time_s)
    return _later(result, 9)
