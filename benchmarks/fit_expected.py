"""Fit what jido expects of host copies, matmuls and collectives, and print the errors.

    python benchmarks/fit_expected.py MEASUREMENTS [--write]

MEASUREMENTS is a folder with cloud-machines.csv, nvbandwidth.csv, gpu-matmul.csv and
gpu-collectives.csv. --write replaces src/jido/data/expected.toml.
"""

import argparse
import csv
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np

from jido.analysis import expected_times, gpu_limits
from jido.analysis.grouping import grouped
from jido.analysis.health.normal import judge
from jido.hardware.inspect import inspect_text
from jido.hardware.peaks import add_peaks
from jido.schema.device import Device

TARGET = Path(__file__).parents[1] / "src" / "jido" / "data" / "expected.toml"
# Each limit lies this far beyond the worst healthy figure, for machines that were not seen.
MARGIN = 0.85
# A ring without in-switch reduction, which virtual machines often lack, reaches about 370 of
# 473 GB/s on H100s. Every node in the table had that reduction.
RING_SHARE = 370 / 473
DTYPES = {"bfloat16": "bf16", "fp8": "fp8_e4m3"}
HOST_TESTS = ("host_to_device_memcpy_ce", "device_to_host_memcpy_ce")
PEER_TEST = "device_to_device_memcpy_read_ce"
HEADER = """\
# Written by benchmarks/fit_expected.py. benchmarks/figures.md has the errors.
# Copies: Spare Cores, github.com/SpareCores/sc-inspector-data at 804d3c7, CC BY-SA 4.0.
# Matmuls and collectives: NVIDIA, github.com/ai-dynamo/aiconfigurator at 095f58a, Apache-2.0.
"""


def read(folder, name):
    with (folder / f"{name}.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def gpu(name):
    device = Device(id="cuda:0", vendor="intel" if "Intel" in name else "nvidia", name=name)
    add_peaks([device])
    return device


def held_out(rows, key):
    """Each group of rows in turn, after all the others."""
    for name, own in grouped(rows, key).items():
        yield [row for row in rows if key(row) != name], own


def report(what, ratios):
    """`ratios` are of the measured figure to the expected one."""
    errors = np.abs(1 / np.array(ratios) - 1)
    middle, high = np.percentile(errors, [50, 90])
    print(f"{what}: {len(ratios)} figures, median error {middle:.1%}, 90th percentile {high:.1%}")


def machine_family(machine):
    """aws/g5.xlarge is of aws/g5, and gcp/a2-highgpu-1g of gcp/a2."""
    return re.match(r"[^/]+/(ecs\.|vcg-|Standard_)?[^._-]+", machine)[0]


def nvbandwidth_logs(folder):
    """Each machine's least and most figures, laid out as nvbandwidth prints them."""
    machines = {row["machine"]: row for row in read(folder, "cloud-machines")}
    for name, rows in grouped(read(folder, "nvbandwidth"), lambda row: row["machine"]).items():
        lines = [f"Device {each}: {machines[name]['gpu']}" for each in (0, 1)]
        for row in rows:
            least, most = (f"{float(row[end]):.2f}" for end in ("least_gbs", "most_gbs"))
            lines += [f"Running {row['test']}.", "GPU(column) bandwidth (GB/s)", "0 1"]
            pairs = [f"0 N/A {least}", f"1 {most} N/A"]
            lines += pairs if row["test"] == PEER_TEST else [f"0 {least} {most}"]
        yield name, "\n".join(lines)


def fit_copies(folder):
    machines = {row["machine"]: row for row in read(folder, "cloud-machines")}
    host, peer = [], []
    for row in read(folder, "nvbandwidth"):
        device, gbs = gpu(machines[row["machine"]]["gpu"]), float(row["least_gbs"])
        family, card = machine_family(row["machine"]), gpu_limits.built_for(device)
        if row["test"] in HOST_TESTS:
            link = gpu_limits.slowest_carrying(gbs)[0].gbs
            host.append(
                {"family": family, "link": link, "of_link": gbs / link, "of_card": gbs / card.gbs}
            )
        elif row["test"] == PEER_TEST and gbs < card.gbs:
            peer.append(gbs / card.gbs)

    def fit(rows):
        return {
            "usual_of_link": median(row["of_link"] for row in rows),
            "least_of_link": MARGIN * min(row["of_link"] for row in rows),
            "least_of_card": MARGIN * min(row["of_card"] for row in rows),
            "slowest_link_gbs": min(row["link"] for row in rows),
        }

    ratios, low = [], 0
    for others, own in held_out(host, lambda row: row["family"]):
        found = fit(others)
        ratios += (row["of_link"] / found["usual_of_link"] for row in own)
        low += sum(row["of_card"] < found["least_of_card"] for row in own)
    report("Host copies given the link that they fill, machine family held out", ratios)
    print(f"  {low} called low, in {len({row['family'] for row in host})} families")
    return {**fit(host), "least_between_gpus": MARGIN * min(peer)}


@dataclass(frozen=True)
class Matmul:
    device: Device
    dtype: str
    shape: tuple[int, int, int]
    seconds: float

    @property
    def work(self):
        return expected_times.matmul_work(self.device, self.dtype, self.shape)


def matmuls(folder):
    for row in read(folder, "gpu-matmul"):
        shape = tuple(int(row[side]) for side in "mkn")
        yield Matmul(gpu(row["gpu"]), DTYPES[row["dtype"]], shape, float(row["time_ms"]) / 1e3)


def fit_one_gpu(rows):
    """The least absolute error of the logarithm, which a noisy row barely moves."""
    rows = [row for row in rows if row.dtype == "bf16"]
    compute_s, memory_s = np.array([row.work for row in rows]).T
    shares = np.arange(0.3, 1.005, 0.01)
    grid = np.meshgrid(np.geomspace(1, 40, 40), shares, shares)
    fixed, compute, memory = (each.reshape(-1, 1) for each in grid)
    seconds = fixed / 1e6 + np.hypot(compute_s / compute, memory_s / memory)
    measured = np.array([row.seconds for row in rows])
    # Long calls count for more: they are the ones that are judged, and that slow a GPU's clock.
    best = (np.abs(np.log(seconds / measured)) @ np.cbrt(measured)).argmin()
    return {"fixed_us": fixed[best, 0], "compute": compute[best, 0], "memory": memory[best, 0]}


def pooled(fits):
    return {key: median(fit[key] for fit in fits) for key in fits[0]}


def fit_matmuls(folder):
    rows = [row for row in matmuls(folder) if row.work]
    by_gpu = grouped(rows, lambda row: row.device.short_name)
    fits = {name: fit_one_gpu(own) for name, own in by_gpu.items()}
    nvidia = [row for row in rows if row.device.vendor == "nvidia"]

    def fit_other(rows):
        return pooled([fits[name] for name in {row.device.short_name for row in rows}])

    def predicted(fit, rows):
        return [(row, expected_times.matmul_seconds(fit, *row.work)) for row in rows]

    by_shape, by_family = [], []
    for of_gpu in by_gpu.values():
        for others, own in held_out(of_gpu, lambda row: row.shape[0]):
            by_shape += predicted(fit_one_gpu(others), own)
    for others, own in held_out(nvidia, lambda row: row.device.compute_capability.split(".")[0]):
        by_family += predicted(fit_other(others), own)
    # With the smallest weights and many rows, nearly all of an fp8 time is spent quantising.
    thin = [r for r in rows if r.dtype != "bf16" and r.shape[0] >= 4096 and r.shape[1] == 256]
    row_s = max(row.seconds / row.shape[0] for row in thin)

    def quantising_s(row):
        return 0 if row.dtype == "bf16" else row_s * row.shape[0]

    for what, pairs in (("M held out", by_shape), ("architecture held out", by_family)):
        for dtype in DTYPES.values():
            own = [(r, r.seconds / (s + quantising_s(r))) for r, s in pairs if r.dtype == dtype]
            report(f"Matmul in {dtype}, {what}", [ratio for _, ratio in own])
            report("  from 100 us", [ratio for row, ratio in own if row.seconds >= 1e-4])
    worst = max(
        (row.seconds - expected_times.LAUNCH_S - quantising_s(row)) / seconds
        for row, seconds in by_shape + by_family
    )
    print(f"  the slowest took {worst:.2f} times as long as expected")
    limits = {"slowest": worst / MARGIN, "quantise_row_ns": row_s * 1e9}
    return limits, fit_other(nvidia), fits


@dataclass(frozen=True)
class Collective:
    device: Device
    op: str
    ranks: int
    size: int
    seconds: float

    @property
    def curve(self):
        return expected_times.nvlink_family(self.device), self.op, self.ranks


def collectives(folder):
    for row in read(folder, "gpu-collectives"):
        op, size = row["op"].replace("alltoall", "all_to_all"), 2 * int(row["elements"])
        yield Collective(gpu(row["gpu"]), op, int(row["gpus"]), size, float(row["time_ms"]) / 1e3)


def fit_curve(rows):
    """The least squares of the relative error."""
    terms = [np.array(expected_times.collective_terms(r.size)) / (r.seconds * 1e6) for r in rows]
    return np.linalg.lstsq(np.array(terms), np.ones(len(rows)), rcond=None)[0]


def fit_collectives(folder):
    rows = [row for row in collectives(folder) if row.curve[0]]
    curves, largest = grouped(rows, lambda row: row.curve), max(row.size for row in rows)
    worst = 0.0
    for what, key in (("GPU", lambda row: row.device.name), ("size", lambda row: row.size)):
        pairs = []
        for of_curve in curves.values():
            for others, own in held_out(of_curve, key):
                if others:
                    fit = fit_curve(others)
                    pairs += (
                        (r, expected_times.collective_seconds(fit, r.size, largest)) for r in own
                    )
        filling = [(row, s) for row, s in pairs if row.size >= expected_times.LINK_FILLING_BYTES]
        report(f"Collectives, {what} held out", [row.seconds / s for row, s in pairs])
        report("  from 16 MiB", [row.seconds / s for row, s in filling])
        worst = max(worst, *((row.seconds - expected_times.LAUNCH_S) / s for row, s in filling))
    print(f"  the slowest from 16 MiB took {worst:.2f} times as long as expected")
    limits = {"slowest": max(worst, 1 / RING_SHARE) / MARGIN, "largest_bytes": largest}
    return limits, {curve: fit_curve(own) for curve, own in curves.items()}


def assignments(values):
    return [
        f"{key} = {v if isinstance(v, int) else round(float(v), 3)}" for key, v in values.items()
    ]


def inline(values):
    return f"{{ {', '.join(assignments(values))} }}"


def as_toml(folder):
    lines = [
        HEADER,
        "# Shares of a PCIe link's rate: of the link that a copy fills, and of the card's own.",
        "[copies]",
        *assignments(fit_copies(folder)),
    ]
    limits, other, fits = fit_matmuls(folder)
    lines += [
        "\n# `compute` and `memory` are shares of the peaks. `slowest` multiplies the time.",
        "[matmul]",
        *assignments(limits),
        f"other = {inline(other)}",
        "\n[matmul.gpus]",
        *(f'"{name}" = {inline(fit)}' for name, fit in fits.items()),
    ]
    limits, curves = fit_collectives(folder)
    lines += [
        "\n# By the GB/s of a GPU's NVLinks, the collective and the number of GPUs: microseconds",
        "# for a call, for the square root of its MiB, and for each MiB.",
        "[collectives]",
        *assignments(limits),
    ]
    for family, own in grouped(sorted(curves), lambda curve: curve[0]).items():
        lines.append(f"\n[collectives.nvlink.{family}]")
        for curve in own:
            lines.append(f"{curve[1]}.{curve[2]} = {[round(float(us), 3) for us in curves[curve]]}")
    return "\n".join(lines) + "\n"


def count_verdicts(folder):
    """With the constants that are installed."""
    counts = Counter()
    for _, text in nvbandwidth_logs(folder):
        counts.update({"logs", *(finding.code for finding in judge(inspect_text(text)))})
    print(f"nvbandwidth logs with each finding: {dict(counts)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurements", type=Path)
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    text = as_toml(arguments.measurements)
    if arguments.write:
        TARGET.write_text(text, encoding="utf-8")
    count_verdicts(arguments.measurements)


if __name__ == "__main__":
    main()
