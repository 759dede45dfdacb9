"""What a real H100 did in the runbook: its rates, and its temperature, power and clock."""

import math
import random
import tarfile
from functools import cache

from jido.analysis.rates import bus_factor
from jido.analysis.runbook import DECODER, decoder_flops
from jido.schema.result import Result
from tests.support.rigs import DATA

SETTLES_S = 0.8
# Between blocks of one shape: of a rested GPU, and of a large shape at the power cap.
RESTED_SCATTER, CAPPED_SCATTER, BLOCK_S = 0.002, 0.03, 0.06
MOST_ERROR_OF_A_FIRST_BLOCK = 0.16

# TFLOPS on H100 SXM cards at 700 W: with a sleep after each call, and by events with a written
# cache after 0.8 s of the same load.
RESTED = {
    (2048, 13312, 2048): 819,
    (4096, 4096, 4096): 791,
    (6912, 14336, 3072): 830,
    (8192, 8192, 8192): 798,
}
HOT = {
    "bf16": {
        (2048, 13312, 2048): 762,
        (4096, 4096, 4096): 722,
        (6912, 14336, 3072): 697,
        (8192, 8192, 8192): 684,
    },
    "fp8_e4m3": {
        (1536, 12288, 2816): 1356,
        (2048, 13312, 2048): 1349,
        (19968, 18432, 4864): 1272,
        (8192, 8192, 8192): 1241,
    },
}
# The recording is of one GPU. These are published figures for nodes of them, in GB/s.
PEER_GBS, BUS_GBS = 383, {2: 340, 3: 350, 4: 363.3, 8: 473.1}
PUBLISHED = {(2048, 13312, 2048), (1536, 12288, 2816)}


@cache
def _recorded_text():
    with tarfile.open(DATA / "gpu-checks/h100-runbook.tar.gz") as archive:
        return archive.extractfile("./qualify.json").read()


def recording():
    """A healthy H100's qualification, whose search read each shape for 40 ms without a rest."""
    return Result.model_validate_json(_recorded_text())


def _like(rates, shape):
    """A shape that was not measured is a little slower than the nearest one that was.

    None is given a published shape's rate, so a search gains nothing that no GPU has shown.
    """

    def distance(other):
        return math.dist(map(math.log, shape), map(math.log, other))

    nearest = shape if shape in rates else min(rates.keys() - PUBLISHED, key=distance)
    return rates[nearest] * (1 - 0.02 * distance(nearest))


def _sides(text):
    return tuple(map(int, text.split("x")))


@cache
def _shared_recording():
    return recording()


def benchmark_of(kind, fields):
    """The step of the recording that is most like this request."""
    if kind == "load":
        return "soak" if fields["heat_s"] > 1 else "sustained"
    if "problem" in fields:
        op, shape, dtype, params = fields["problem"]
        shaped = (
            c for c in _shared_recording().results if c.shape and _sides(c.shape) == tuple(shape)
        )
        alike = (
            c
            for c in shaped
            if (c.op, c.dtype) == (op, dtype) and params.items() <= c.params.items()
        )
        named = [
            c.params["benchmark"] for c in alike if c.params.get("causal") == params.get("causal")
        ]
        fixed = (name for name in named if name not in ("soak", "sustained"))
        return next(fixed, f"matmul_max_{dtype}")
    if kind == "transfer":
        ways = {tuple(end == "cpu" for end in route) for route in fields["routes"]}
        single = "host_to_device" if (True, False) in ways else "device_to_host"
        return "host_both_ways" if len(ways) > 1 else single
    others = {
        "stream": fields.get("name"),
        "test_memory": "memory_test",
    }
    return others.get(kind, "attention" if "shape" in fields else "copy")


def conditions_of(kind, fields):
    name = benchmark_of(kind, fields)
    step = next(s for s in _shared_recording().qualification.steps if s.benchmark == name)
    return step.conditions["cuda:0"]


def training_s(kind, fields):
    """An H100 gave 54,400 tokens a second. An exchange of its 4.8 GB adds 18 ms at most."""
    batch, *others = fields["shape"]
    work = batch * others[0] * decoder_flops(*others) / decoder_flops(*DECODER[1:])
    return work / 54_400 * (1.12 if kind == "train_together" else 1)


def idle():
    """Its temperature, power and clock before the first step."""
    (trace,) = _shared_recording().qualification.traces
    return trace.temperature_c[0], trace.power_w[0], trace.clock_mhz[0]


class RecordedTimes:
    sample_noise = 0.001

    def __init__(self, seed=0):
        real, self.rng = _shared_recording(), random.Random(seed)
        self.cases = {case.params["benchmark"]: case for case in real.results}
        self.hot = {}
        for case in (each for each in real.results if each.op == "matmul"):
            self.hot.setdefault(case.dtype, {})[_sides(case.shape)] = case.tflops
        for dtype, rates in HOT.items():
            self.hot[dtype] |= rates
        self.first_blocks = {
            (search.dtype, _sides(shape)): rate
            for search in real.qualification.searches
            for shape, rate in search.tflops.items()
        }
        self.clock_share = 1.0

    def call_s(self, gpu, kind, fields, ranks):
        if kind.startswith("train"):
            return training_s(kind, fields)
        if kind == "collective":
            moved = fields["size_bytes"] * bus_factor(fields["name"], ranks)
            return 2e-5 + moved / BUS_GBS[ranks] / 1e9
        if kind == "transfer" and "cpu" not in fields["routes"][0]:
            return fields["size_bytes"] / PEER_GBS / 1e9
        case = self.cases[name := benchmark_of(kind, fields)]
        if "problem" not in fields:
            recorded_bytes = 4 << 30 if kind == "stream" else 512 << 20
            return case.timing.median_s * fields["size_bytes"] / recorded_bytes
        if kind != "try_shape" and not name.startswith("matmul_max"):
            return case.timing.median_s
        _, shape, dtype, _ = fields["problem"]
        return 2 * math.prod(shape) / 1e12 / self._tflops(tuple(shape), dtype, fields)

    def speeds_over_time(self, gpu, fields, rounds):
        return [1.0] * rounds

    def _tflops(self, shape, dtype, fields):
        hot = _like(self.hot[dtype], shape)
        # Only bf16 was measured rested. The other dtypes gain what it does at that shape.
        share = _like(self.hot["bf16"], shape) / _like(RESTED, shape)
        rested, left_by_the_last, self.clock_share = hot / share, self.clock_share, share
        if fields.get("rest", 0) >= 1:
            self.clock_share = 1.0
            return rested * self.rng.gauss(1, RESTED_SCATTER)
        if fields.get("heat_s", 0) >= SETTLES_S:
            # The published shapes scattered no more than a rested GPU does.
            scatter = RESTED_SCATTER if shape in PUBLISHED else CAPPED_SCATTER
            return hot * self.rng.gauss(1, scatter * math.sqrt(BLOCK_S / fields["seconds"]))
        # A first block runs at the clock that the load before it left.
        rate = rested * left_by_the_last * self.rng.gauss(1, CAPPED_SCATTER)
        error = min(max(rate / hot - 1, -MOST_ERROR_OF_A_FIRST_BLOCK), MOST_ERROR_OF_A_FIRST_BLOCK)
        return self.first_blocks.pop((dtype, shape), hot * (1 + error))


def build(node, seed=0):
    node.build(1).times = RecordedTimes(seed)
    return node
