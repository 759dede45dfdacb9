"""Stand-in nodes whose times are those that others measured on real GPUs, not jido's own table."""

import csv
import math
import random
from dataclasses import dataclass
from functools import cache

import numpy as np

from jido.ops import OPERATIONS, Problem
from tests.support.recorded_node import training_s
from tests.support.rigs import H100, MEASUREMENTS

BUFFERS = {"copy": 2, "read": 1, "write": 1, "triad": 3}
GPU_SPREAD, REQUEST_NOISE = 0.02, 0.01
# The power cap takes hold within a second or two. Heat then costs a little more, over a minute.
CAP_S, HEAT_S, HEAT_LOSS = 1.0, 30.0, 0.03


@dataclass(frozen=True)
class Model:
    row: str
    """For the stand-in driver."""
    machine: str
    """Whose copies it has."""
    hot_share: float
    """Sustained over burst speed, and fp8 over bf16, both from stas00/ml-engineering."""
    fp8_gain: float = 1.0
    nvlinks: int = 18
    generation: int = 5
    copy_scale: tuple[float, float] = (1.0, 1.0)
    """Its memory's rate over an H100's, and its links' over those of the GPU in `machine`."""

    @property
    def name(self):
        return self.row.partition("|")[0]


A3_EDGE, A3_ULTRA = "gcp/a3-edgegpu-8g-nolssd", "gcp/a3-ultragpu-8g-nolssd"
MODELS = {
    # Passed through to a virtual machine, as the measured one was. Its host copies are half of
    # what the link that it reports could carry, which on bare metal would rightly give a warning.
    "A100": Model(
        "NVIDIA A100-SXM4-80GB|1b|20b2|81920|8|0|108|64|1410|1410|1593|5120|16|1|0",
        "gcp/a2-ultragpu-8g", 258 / 285, nvlinks=12, generation=4, copy_scale=(2039 / 3350, 1),
    ),
    "H100": Model(H100, A3_EDGE, 786 / 853, 1364 / 786, generation=4),
    "H200": Model(
        "NVIDIA H200|1b|2335|143771|9|0|132|128|1980|1980|3201|6016|16|0|0",
        A3_ULTRA, 755 / 850, 1354 / 755, copy_scale=(4800 / 3350, 1),
    ),
    "B200": Model(
        "NVIDIA B200|1b|2901|183359|10|0|148|128|1965|1965|3996|7680|16|0|0",
        A3_ULTRA, 1439 / 1737, 2788 / 1439, copy_scale=(7700 / 3350, 2),
    ),
    "B300": Model(
        "NVIDIA B300 SXM6 AC|1b|3182|275040|10|3|148|128|2032|2032|3996|7680|16|0|0",
        A3_ULTRA, 1519 / 1892, 2969 / 1519, copy_scale=(7750 / 3350, 2),
    ),
}  # fmt: skip


@cache
def rows(file, **wanted):
    with (MEASUREMENTS / file).open(encoding="utf-8") as lines:
        return [row for row in csv.DictReader(lines) if wanted.items() <= row.items()]


class MeasuredTimes:
    sample_noise = 0.005

    def __init__(self, model, seed):
        self.model, self.rng = model, random.Random(f"{model.name}{seed}")
        self.luck = [self.rng.gauss(1, GPU_SPREAD) for _ in range(8)]
        self.loaded_s = [0.0] * 8

    def call_s(self, gpu, kind, fields, ranks):
        noise = self.rng.gauss(1, REQUEST_NOISE)
        if kind.startswith("train"):  # Only an H100's was measured.
            load = ("matmul", [8192] * 3, "bf16", {})
            scale = 1 if "H100" in self.model.name else self._kernel_s(*load) / 1.6e-3
            return noise * scale * training_s(kind, fields) / self.luck[gpu]
        if "problem" in fields:
            return noise * self._kernel_s(*fields["problem"]) / self.luck[gpu]
        size, (memory, links) = fields["size_bytes"], self.model.copy_scale
        if kind == "stream":
            gbs = 2 * memory * self._copy_gbs("device_local_copy", A3_EDGE)
            return noise * BUFFERS[fields["name"]] * size / gbs / 1e9
        if kind == "collective":
            return noise * self._collective_s(fields["name"], size, ranks)
        source, target = fields["routes"][0]
        if "cpu" not in (source, target):
            return noise * size / links / self._copy_gbs("device_to_device_memcpy_read_ce") / 1e9
        way = "host_to_device" if source == "cpu" else "device_to_host"
        return noise * size / self._copy_gbs(f"{way}_memcpy_ce") / 1e9

    def speeds_over_time(self, gpu, fields, rounds):
        """Each request starts with a burst, since the GPU has paused. A soak finds it cold."""
        if "problem" not in fields or fields.get("rest"):
            return [1.0] * rounds
        heat_s, seconds = fields.get("heat_s", 0.0), fields["seconds"]
        warm_s = 0.0 if "windows" in fields else self.loaded_s[gpu]
        self.loaded_s[gpu] = warm_s + heat_s + seconds
        hot = self.model.hot_share
        return [
            hot
            + HEAT_LOSS * math.exp(-(warm_s + at_s) / HEAT_S)
            + (1 - hot - HEAT_LOSS) * math.exp(-at_s / CAP_S)
            for at_s in (heat_s + seconds * (n + 0.5) / rounds for n in range(rounds))
        ]

    def _kernel_s(self, op, shape, dtype, params):
        """At the rate of the nearest bf16 shape. The fp8 rows also time a quantising kernel."""
        m, k, n = shape if op == "matmul" else (4096, 1024, 1024)
        row = min(
            rows("gpu-matmul.csv", gpu=self.model.name, dtype="bfloat16"),
            key=lambda r: math.hypot(
                *(math.log(int(r[x]) / v) for x, v in zip("mkn", (m, k, n), strict=True))
            ),
        )
        rate = 2 * math.prod(int(row[x]) for x in "mkn") / float(row["time_ms"]) * 1e3
        gain = self.model.fp8_gain if "fp8" in dtype else {"tf32": 0.5, "fp32": 0.04}.get(dtype, 1)
        return Problem(OPERATIONS[op], tuple(shape), dtype, params).flops / rate / gain

    def _copy_gbs(self, test, machine=None):
        (row,) = rows("nvbandwidth.csv", machine=machine or self.model.machine, test=test)
        return self.rng.uniform(float(row["least_gbs"]), float(row["most_gbs"]))

    def _collective_s(self, name, size, ranks):
        op = {"all_to_all": "alltoall", "broadcast": "all_gather", "send_recv": "all_gather"}
        own = rows(
            "gpu-collectives.csv", gpu=self.model.name, op=op.get(name, name), gpus=str(ranks)
        )
        points = sorted((2 * int(row["elements"]), float(row["time_ms"]) / 1e3) for row in own)
        sizes, times = zip(*points, strict=True)
        return float(np.interp(size, sizes, times)) * max(size / sizes[-1], 1)


def build(node, name, gpus=8, seed=0):
    """Its telemetry is the recorded H100's, whatever the model."""
    model = MODELS[name]
    node.build(gpus, model.row).times = MeasuredTimes(model, seed)
    for gpu in range(gpus):
        node.note("nvlinks", gpu, model.nvlinks)
        node.note("max_generation", gpu, model.generation)
    return node
