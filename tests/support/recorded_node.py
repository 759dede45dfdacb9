"""A stand-in H100 whose matmuls follow what real ones did under their power cap."""

import math
import random
import tarfile
from functools import cache

from jido.schema.result import Result
from tests.support.rigs import DATA
from tests.support.standin_node import ProfileTimes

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


class RecordedTimes(ProfileTimes):
    """Copies are the profile's."""

    def __init__(self, seed):
        real, self.rng = recording(), random.Random(seed)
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
        if fields.get("problem", [None])[0] != "matmul":
            return super().call_s(gpu, kind, fields, ranks)
        _, shape, dtype, _ = fields["problem"]
        return 2 * math.prod(shape) / 1e12 / self._tflops(kind, tuple(shape), dtype, fields)

    def _tflops(self, kind, shape, dtype, fields):
        if kind == "load":
            return self.cases["soak" if fields["seconds"] > 20 else "sustained"].tflops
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
    node.note("reasons", 0, 0x4)
    return node
