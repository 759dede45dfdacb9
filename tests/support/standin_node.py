"""A node of NVIDIA GPUs for `jido qualify`.

NVML is the C stand-in, behind the real bindings and probes. PyTorch cannot compute on that, so
the workers are replaced by a model of a GPU's speed. All else is jido's own code.
"""

import math
import os
import random
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import SimpleNamespace

from click.testing import CliRunner

import jido
from jido.analysis.rates import bus_factor
from jido.cli.main import group
from jido.ops import OPERATIONS, Problem
from jido.wire import Message
from jido.worker.runbook.sampling import Measured
from tests.support.rigs import H100

TFLOPS = {"bf16": 794.5, "fp16": 770, "fp8_e4m3": 1402.6, "fp8_e5m2": 1380, "tf32": 400, "fp32": 52}
BUS_GBS = {2: 340, 3: 350, 4: 363.3, 8: 473.1}
BUFFERS = {"copy": 2, "read": 1, "write": 1, "triad": 3}


class ProfileTimes:
    """The figures of the profile h100-sxm, so that a node scores exactly 100."""

    sample_noise = 0.001

    def call_s(self, gpu, kind, fields, ranks):
        if "problem" in fields:
            op, shape, dtype, params = fields["problem"]
            best = [1024, 14336, 9216] if "fp8" in dtype else [2048, 13312, 2048]
            share = 1.0 if list(shape) == best else 0.8 + 0.1 * math.sin(sum(shape)) ** 2
            flops = Problem(OPERATIONS[op], tuple(shape), dtype, params).flops
            return flops / (TFLOPS[dtype] * share * 1e12)
        size = fields["size_bytes"] / 1e9
        if kind == "stream":
            return BUFFERS[fields["name"]] * size / 2981
        if kind == "transfer":
            return size / (55 if "cpu" in fields["routes"][0] else 383)
        return 2e-5 + size * bus_factor(fields["name"], ranks) / BUS_GBS[ranks]

    def speeds_over_time(self, gpu, fields, rounds):
        return [1.0] * rounds


@dataclass
class StandinNode:
    folder: Path
    libraries: Path
    monkeypatch: object
    speed: object = lambda gpu, request: 1.0
    """A factor for one request. It may also raise `Failure`, or change the node."""
    times: object = field(default_factory=ProfileTimes)
    facts: object = lambda gpu, request: {}
    """Fields of a reply that differ from a healthy GPU's."""
    requests: list = field(default_factory=list)
    variables: dict = field(default_factory=dict)
    """Those of the worker that is answering."""

    def build(self, gpus, row=H100):
        (self.folder / "bin").mkdir(exist_ok=True)
        self.program("dmesg", f"cat {self.folder}/dmesg")
        self.log("[    0.000000] Linux version 6.8.0")
        self.note("lost", 0, 0)
        variables = {
            "LD_LIBRARY_PATH": self.libraries,
            "PATH": f"{self.folder}/bin:{os.environ['PATH']}",
            "STANDIN_GPUS": ";".join(row.replace("|1b|", f"|{0x10 + n:x}|") for n in range(gpus)),
            "STANDIN_CUDA": "01234567"[:gpus],
            "STANDIN_STATE": self.folder / "gpu",
            "STANDIN_NOTES": self.folder / "notes",
            "COLUMNS": 80,
        }
        for name, value in variables.items():
            self.monkeypatch.setenv(name, str(value))
        self.monkeypatch.setattr("jido.harness.group.Worker", lambda *given: Worker(self, *given))
        usage = SimpleNamespace(free=8 << 30)
        self.monkeypatch.setattr("jido.hardware.node_health.disk_usage", lambda path: usage)
        return self

    def program(self, name, script):
        path = self.folder / "bin" / name
        path.write_text(script if name.endswith(".py") else f"#!/bin/sh\n{script}\n")
        path.chmod(0o644 if name.endswith(".py") else 0o755)

    def note(self, what, gpu, value=1):
        with (self.folder / "notes").open("a") as file:
            print(what, gpu, value, file=file)

    def log(self, line):
        with (self.folder / "dmesg").open("a") as file:
            print(line, file=file)

    def qualify(self, *arguments, code=0, to="node.json"):
        command = ["qualify", "-o", str(self.folder / to), *map(str, arguments)]
        done = CliRunner().invoke(group, command, standalone_mode=False, catch_exceptions=False)
        assert code in (done.return_value or 0, None), done.output
        self.printed, self.output = done.stdout, " ".join(done.output.split())
        return jido.load(self.folder / to) if (self.folder / to).exists() else None


class Worker:
    pid, pids = -1, ()

    def __init__(self, node, python, variables, server, rank, cores, forked):
        self.node, self.alive, self.rng = node, True, random.Random(len(node.requests))
        self.variables, self.ranks, self.slowdown = variables, None, 1
        self.visible = [
            int(u[4:6], 16) - 0x10 for u in variables["CUDA_VISIBLE_DEVICES"].split(",")
        ]

    def cpu_s(self):
        return 0.0

    def enforce_memory_limit(self):
        pass

    def close(self):
        self.alive = False

    kill = close

    def submit(self, request):
        self.request = request

    def collect(self, limit_s, tick):
        kind, fields = self.request.kind, self.request.fields
        if kind == "open":
            self.gpu = self.visible[fields["index"]]
            return Message("ok", {"version": "2.13.0+standin"})
        if kind == "join":
            self.ranks = min(fields["ranks"], 8)
            self.slowdown = 1 if isinstance(fields["address"], str) else 4  # Between nodes.
            return Message("ok")
        gpu = self.gpu
        if kind == "transfer" and len(self.visible) > 1:
            gpu = self.visible[int(fields["routes"][0][0].partition(":")[2])]
        self.node.requests.append((gpu, self.request))
        self.node.variables, times = self.variables, self.node.times
        speed, facts = self.node.speed(gpu, self.request), self.node.facts(gpu, self.request)
        if kind == "test_memory":
            size = fields["size_bytes"] - (1 << 30)
            found = Measured([], compared=size // 4, exact=True, covered_bytes=size)
            return Message("ok", {**asdict(found), **facts})
        call_s = self.slowdown * times.call_s(gpu, kind, fields, self.ranks)
        count = 1 if kind == "try_shape" else fields.get("windows", 8)
        speeds = speed if isinstance(speed, list) else [speed]
        rounds_s = [
            call_s / speeds[n * len(speeds) // count] / warmth
            for n, warmth in enumerate(times.speeds_over_time(gpu, fields, count))
        ]
        if kind == "try_shape":
            return Message("ok", {"call_s": rounds_s[0]})
        found = Measured(
            [[s * self.rng.gauss(1, times.sample_noise) for _ in range(3)] for s in rounds_s],
            compute_dtype=fields["problem"][2] if "problem" in fields else None,
            compared=round(fields["seconds"] / call_s) if kind == "load" else 0,
            exact=True,
        )
        return Message("ok", {**asdict(found), **facts})


def sampled():
    """Long enough for the telemetry to see a step."""
    time.sleep(1.2)
