"""A node of NVIDIA GPUs for `jido qualify`.

NVML is the C stand-in, behind the real bindings and probes. PyTorch cannot compute on that, so
the workers answer with a real H100's recorded rates, and have NVML show the temperature, power and
clock that it had in that step. All else is jido's own code.
"""

import os
import random
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import SimpleNamespace

from click.testing import CliRunner

import jido
from jido.cli.main import group
from jido.harness import process
from jido.wire import Message
from jido.worker.runbook.sampling import Measured
from tests.support.recorded_node import RecordedTimes, conditions_of, idle
from tests.support.rigs import H100

# The recorded GPU was healthy. This is about where an H100 slows itself.
TOO_HOT_C = 87
POWER_CAP, HEAT, SLOWING = 0x4, 0x20, 0x2 | 0x8 | 0x20 | 0x80


@dataclass
class StandinNode:
    folder: Path
    libraries: Path
    monkeypatch: object
    speed: object = lambda gpu, request: 1.0
    """A factor for one request. It may also raise `Failure`, or change the node."""
    clock: object = lambda gpu, request: 1.0
    """The share of its recorded clock that a planted slowdown leaves it."""
    times: object = field(default_factory=RecordedTimes)
    facts: object = lambda gpu, request: {}
    """Fields of a reply that differ from a healthy GPU's."""
    requests: list = field(default_factory=list)
    variables: dict = field(default_factory=dict)
    """Those of the worker that is answering."""
    notes: dict = field(default_factory=dict)
    planted_reasons: dict = field(default_factory=dict)

    def build(self, gpus, row=H100):
        (self.folder / "bin").mkdir(exist_ok=True)
        self.program("dmesg", f"cat {self.folder}/dmesg")
        self.log("[    0.000000] Linux version 6.8.0")
        self.note("lost", 0, 0)
        for gpu in range(gpus):
            self._show(gpu, *idle(), 0)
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
        self.monkeypatch.setattr("jido.harness.group.Worker", self._worker)
        usage = SimpleNamespace(free=8 << 30)
        self.monkeypatch.setattr("jido.hardware.node_health.disk_usage", lambda path: usage)
        return self

    def _worker(self, python, variables, server, *others):
        if server == "storage":
            return process.Worker(python, variables, server, *others)
        return Worker(self, variables)

    def program(self, name, script):
        path = self.folder / "bin" / name
        path.write_text(script if name.endswith(".py") else f"#!/bin/sh\n{script}\n")
        path.chmod(0o644 if name.endswith(".py") else 0o755)

    def note(self, what, gpu, value=1):
        if what == "reasons":
            self.planted_reasons[gpu] = value
        if self.notes.get((what, gpu)) != value:
            self._write(what, gpu, value)

    def _write(self, what, gpu, value):
        self.notes[what, gpu] = value
        with (self.folder / "notes").open("a") as file:
            print(what, gpu, value, file=file)

    def _show(self, gpu, temperature_c, power_w, clock_mhz, reasons):
        shown = {"temperature_c": temperature_c, "power_w": power_w, "clock_mhz": clock_mhz}
        for what, value in {**shown, "reasons": reasons | self.planted_reasons.get(gpu, 0)}.items():
            if self.notes.get((what, gpu)) != round(value):
                self._write(what, gpu, round(value))

    def load(self, gpu, request, speed=1.0):
        """As in the recording. What is planted on the GPU lowers its clock by `speed`."""
        seen, planted = (
            conditions_of(request.kind, request.fields),
            self.planted_reasons.get(gpu, 0),
        )
        limit_w, (_, idle_w, _) = self.notes.get(("limit_w", gpu), 700), idle()
        share = speed if planted & SLOWING or seen.power_w > limit_w else 1.0
        power_w = idle_w + (seen.power_w - idle_w) * (share if planted & SLOWING else 1.0)
        capped = power_w > limit_w or (seen.reasons.get("power_cap", 0) > 0.5 and share == 1)
        heat_c = TOO_HOT_C if planted & HEAT else seen.temperature_c
        self._show(gpu, heat_c, min(power_w, limit_w), seen.clock_mhz * share, POWER_CAP * capped)

    def log(self, line):
        with (self.folder / "dmesg").open("a") as file:
            print(line, file=file)

    def qualify(self, *arguments, code=0, to="node.json"):
        command = ["qualify", "-o", str(self.folder / to), *map(str, arguments)]
        done = CliRunner().invoke(group, command, standalone_mode=False, catch_exceptions=False)
        self.exit_code = done.return_value or 0
        assert code in (self.exit_code, None), done.output
        self.printed, self.output = done.stdout, " ".join(done.output.split())
        return jido.load(self.folder / to) if (self.folder / to).exists() else None


class Worker:
    pid, pids = -1, ()

    def __init__(self, node, variables):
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
        if request.kind not in ("open", "join"):
            self.node.load(self.gpu, request, self.node.clock(self.gpu, request))

    def collect(self, limit_s, tick):
        kind, fields = self.request.kind, self.request.fields
        if kind == "open":
            self.gpu = self.visible[fields["index"]]
            return Message("ok", {"version": "2.13.0+standin"})
        if kind == "transfer" and "cpu" in fields["routes"][0]:
            (end,) = {*fields["routes"][0]} - {"cpu"}
            assert self.visible[int(end.partition(":")[2])] == self.gpu
        if kind == "join":
            self.ranks = min(fields["ranks"], 8)
            self.slowdown = 1 if isinstance(fields["address"], str) else 4  # Between nodes.
            return Message("ok")
        gpu = self.gpu
        if kind == "transfer" and "cpu" not in fields["routes"][0]:
            gpu = self.visible[int(fields["routes"][0][0].partition(":")[2])]
        self.node.requests.append((gpu, self.request))
        self.node.variables, times = self.variables, self.node.times
        speed, facts = self.node.speed(gpu, self.request), self.node.facts(gpu, self.request)
        if kind == "test_memory":
            size = fields["size_bytes"] - (1 << 30)
            found = Measured([], compared=size // 4, exact=True, covered_bytes=size)
            return Message("ok", {**asdict(found), **facts})
        if kind == "gradients":
            return Message("ok", {**asdict(Measured([], digests=["right"] * 2)), **facts})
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
            digests=["exchanged"],
        )
        return Message("ok", {**asdict(found), **facts})


def sampled():
    """Long enough for the telemetry to see a step."""
    time.sleep(1.2)
