"""The CPU's ceilings: the machine code, its measurement, and each case's share of them."""

import platform
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pytest

import jido
from jido.analysis import cpu_limits, rates
from jido.analysis.roofline import roofline
from jido.hardware.cpu import read_cpu
from jido.hardware.host import LiveHost
from jido.harness.cases import Observed, build_case
from jido.harness.disturbance import Watch
from jido.harness.session import execute
from jido.kernels import ceilings
from jido.schema.device import Device
from jido.schema.machine import CpuCeilings
from tests.support.made_up import CEILINGS, MIB, case, result
from tests.support.rigs import needs

CPU = read_cpu(LiveHost())
LOOPS = ceilings.all_loops()
ASSEMBLERS = {
    "x86_64": ["x86_64-linux-gnu-as", "-msyntax=intel", "-mnaked-reg"],
    "aarch64": ["aarch64-linux-gnu-as", "-march=armv8.2-a+fp16"],
}
# Calls the loop between two unmapped pages until an alarm stops it. It exits with 0 if the loop
# had by then walked its streams more than once.
ARM_CALLER = """
.global _start
_start:
mov x0, 0; ldr x1, ={bytes} + 8192; mov x2, 0; mov x3, 0x22; mov x4, -1; mov x5, 0
mov x8, 222; svc 0
add x19, x0, 4096
mov x0, x19; ldr x1, ={bytes}; mov x2, 3; mov x8, 226; svc 0
mov x0, 14; ldr x1, =action; mov x2, 0; mov x3, 8; mov x8, 134; svc 0
mov x0, 0; ldr x1, =timer; mov x2, 0; mov x8, 103; svc 0
mov x0, x19; mov x1, 4096; ldr x2, =state; bl loop
ldr x0, state; cmp x0, 8; cset x0, lo; mov x8, 93; svc 0
stop: ldr x0, =state; ldr x1, [x0]; cmp x1, 8; cset x1, hs; str x1, [x0, 8]; ret
loop: .byte {code}
.data
state: .quad 0, 0
action: .quad stop, 0, 0, 0
timer: .quad 0, 20000, 0, 20000
"""

on_x86 = pytest.mark.skipif("avx2" not in CPU.flags, reason="the CPU has no AVX2")


def assemble(architecture, source, folder):
    program, *options = ASSEMBLERS[architecture]
    command = [needs(program), *options, "-o", folder / "loop.o"]
    subprocess.run(command, input=source, text=True, check=True)
    return folder / "loop.o"


@pytest.mark.skipif(platform.system() != "Linux", reason="it needs GNU binutils")
@pytest.mark.parametrize("loop", LOOPS, ids=lambda loop: loop.name)
def test_the_code_is_the_assembly_and_does_the_work_that_it_counts(loop, tmp_path):
    built, tools = assemble(loop.architecture, loop.assembly, tmp_path), loop.architecture
    copy = [f"{tools}-linux-gnu-objcopy", "-O", "binary", "-j", ".text", built, tmp_path / "code"]
    subprocess.run(copy, check=True)
    code = (tmp_path / "code").read_bytes()
    assert bytes.fromhex(loop.code) == code, f"it should be {code.hex()}"

    listing = subprocess.check_output([f"{tools}-linux-gnu-objdump", "-d", built], text=True)
    products = sum(map(listing.count, ("vfmadd", "vdpbf16ps", "fmla")))
    vector_bytes = 64 if "zmm" in listing else 32 if "ymm" in listing else 16
    elements = vector_bytes // (4 if loop.measures == "fp32" else 2)
    assert loop.work == (1024 * loop.streams or 2 * products * elements)


@pytest.mark.parametrize(
    "loop", [each for each in LOOPS if each.architecture == "aarch64"], ids=lambda loop: loop.name
)
def test_an_arm_loop_runs_stays_in_its_buffer_and_stops(loop, tmp_path):
    code = ",".join(map(str, bytes.fromhex(loop.code)))
    source = ARM_CALLER.format(bytes=4096 * max(loop.streams, 1), code=code)
    built = assemble("aarch64", source, tmp_path)
    subprocess.run(["aarch64-linux-gnu-ld", built, "-o", tmp_path / "loop"], check=True)
    done = subprocess.run([needs("qemu-aarch64"), tmp_path / "loop"], timeout=60, check=False)
    assert done.returncode == 0


@pytest.fixture
def undisturbed(monkeypatch):
    """Other tests run beside these. Long windows give each thread some time on a core."""
    monkeypatch.setattr(Watch, "judge", lambda *arguments: None)
    monkeypatch.setattr(ceilings, "_PASSES", 1)
    monkeypatch.setattr(ceilings, "_WINDOW_S", 0.02)


@on_x86
@pytest.mark.alone
def test_a_run_measures_each_thread_count_once_and_saves_it(undisturbed, tmp_path):
    run = result()
    run.complete, run.machine.cpu = False, CPU

    def measure(session):
        session.begin()
        for threads in (1, 2, 1):
            ceilings.ensure_ceilings(session, threads)
        assert jido.load(tmp_path / "run.json").ceilings == run.ceilings

    execute(SimpleNamespace(result=run, measure=measure), tmp_path / "run.json")
    assert [each.threads for each in run.ceilings] == [1, 2]
    for found in run.ceilings:
        assert 0 < found.tflops["fp32"] < cpu_limits.ceiling_tflops(CPU, "fp32")
        assert found.triad_gbs > 0
        assert all(each.gbs > 0 for each in found.reads)
        assert found.reads[0].working_set_bytes == found.threads * 16384
        assert found.reads[-1].working_set_bytes >= 256 * MIB


@on_x86
@pytest.mark.slow
def test_a_ceiling_read_in_a_slow_spell_is_raised_before_any_share_is_given(
    undisturbed, monkeypatch
):
    measure = ceilings.measure_ceilings

    def slow_at_first(cpu, threads, compute_only=False):
        found = measure(cpu, threads, compute_only)
        return found if compute_only else found.model_copy(update={"tflops": {"fp32": 1e-4}})

    monkeypatch.setattr(ceilings, "measure_ceilings", slow_at_first)
    monkeypatch.setattr(ceilings, "_RECHECK_EVERY_S", 0)
    run = jido.run(shape="256x256x256", dtype="fp32", backend="numpy", iterations=4, save=False)
    (only,), limit = run.results, run.ceilings[0].tflops["fp32"]
    assert limit > 1e-3
    assert only.peak_share_pct == pytest.approx(100 * only.tflops / limit, abs=0.01)


@on_x86
def test_an_illegal_instruction_costs_only_its_own_ceiling(undisturbed, monkeypatch):
    broken = [replace(each, code="0f0b") if each.name == "AVX2 FMA" else each for each in LOOPS]
    monkeypatch.setattr(ceilings, "all_loops", lambda: broken)
    found = ceilings.measure_ceilings(CPU, 1)
    assert found.tflops["fp32"] is None
    assert "the AVX2 FMA loop failed" in found.reasons["fp32"]
    assert "SIGILL" in found.reasons["fp32"]
    assert found.triad_gbs > 0


@on_x86
def test_nothing_is_a_ceiling_if_every_burst_was_disturbed(undisturbed, monkeypatch):
    monkeypatch.setattr(Watch, "judge", lambda *arguments: "steal_time")
    found = ceilings.measure_ceilings(CPU, 1)
    assert {*found.tflops.values(), found.triad_gbs, *(each.gbs for each in found.reads)} == {None}
    assert found.reasons["fp32"] == "every burst was disturbed (steal_time)"


@on_x86
def test_a_faster_unit_and_too_little_memory_leave_their_ceilings_null(undisturbed, monkeypatch):
    monkeypatch.setattr(ceilings, "free_bytes", lambda: 4 * MIB)
    found = ceilings.measure_ceilings(CPU.model_copy(update={"flags": [*CPU.flags, "amx_bf16"]}), 1)
    assert (found.tflops["bf16"], found.reasons["bf16"]) == (None, "jido has no loop for amx_bf16")
    assert (found.triad_gbs, found.reads[-1].working_set_bytes) == (None, MIB)
    assert "too little memory" in found.reasons["triad"]
    assert found.tflops["fp32"] > 0


def test_an_unknown_cpu_has_no_ceilings():
    found = ceilings.measure_ceilings(CPU.model_copy(update={"architecture": "riscv64"}), 1)
    assert (set(found.tflops.values()), found.triad_gbs, found.reads) == ({None}, None, [])
    assert found.reasons["read"] == "jido has no loop for this CPU"


def built(shape, time_s, dtype="fp32", ran_as=None, limits=CEILINGS, device=None, **fields):
    named = case(time_s=time_s, shape=shape, dtype=dtype, threads=2, **fields)
    named.timing.median_s, named.device = time_s, device.id if device else "cpu"
    machine = result().machine
    machine.devices = [device] if device else []
    found = Observed(compute_dtype=ran_as)
    return build_case(named, found, machine, named.timing, rates.problem_of(named), limits)


@pytest.mark.parametrize(
    ("arguments", "share", "bound"),
    [
        (("1000x1000x1000", 0.02), 50, "compute"),
        (("1000x1000x1000", 0.02, "bf16"), 25, "compute"),
        (("1000x1000x1000", 0.02, "bf16", "fp32"), 50, "compute"),
        (("1000x1000x1000", 0.02, "fp16"), 50, "compute"),
        (("1000x1000x1000", 0.0095), 105.26, "compute"),
        (("1x2048x1000", 1e-4), 82.04, "memory"),  # Its 8.2 MB are in a cache of 100 GB/s.
        (("1x10000x10000", 0.02), 80.02, "memory"),
    ],
)
def test_a_case_is_held_against_the_limit_that_binds_it(arguments, share, bound):
    found = built(*arguments)
    assert (found.peak_share_pct, found.bound, found.warnings) == (share, bound, [])


@pytest.mark.parametrize("arguments", [("1000x1000x1000", 0.008), ("1x2048x1000", 6e-5)])
def test_a_case_well_above_its_ceiling_has_a_warning_and_no_share(arguments):
    found = built(*arguments)
    assert (found.peak_share_pct, found.bound) == (None, None)
    assert [each.code for each in found.warnings] == ["above_ceiling"]


def test_a_convolution_may_pass_the_ceiling_by_what_winograd_saves():
    shape = "1x256x56x56x256x3"
    at_limit_s = rates.problem_of(case(op="conv2d", shape=shape)).flops / 0.2e12
    assert built(shape, at_limit_s / 2, op="conv2d").peak_share_pct == 200
    assert built(shape, at_limit_s / 7, op="conv2d").peak_share_pct is None


def test_an_unknown_ceiling_gives_no_share_unless_the_other_must_bind():
    amx = CEILINGS.model_copy(update={"tflops": {"fp32": 0.2, "bf16": None}})
    no_memory = CEILINGS.model_copy(update={"triad_gbs": None})
    for unknown in (
        built("1000x1000x1000", 0.001, "bf16", limits=amx),
        built("1x10000x10000", 0.02, limits=no_memory),
        built("1000x1000x1000", 0.02, limits=None),
    ):
        assert (unknown.peak_share_pct, unknown.bound, unknown.warnings) == (None, None, [])
    assert built("1x2048x1000", 1e-4, "bf16", limits=amx).bound == "memory"


def test_an_accelerators_share_stays_that_of_its_compute_peak():
    gpu = Device(id="cuda:0", vendor="nvidia", peak_tflops={"fp32": 50}, peak_bandwidth_gbs=2000)
    square, thin = (built(s, 1e-3, device=gpu) for s in ("1000x1000x1000", "1x10000x10000"))
    assert (square.peak_share_pct, square.bound) == (4, "compute")
    assert (thin.peak_share_pct, thin.bound) == (0.4, "memory")


def test_the_roofline_of_a_lone_thin_product_is_the_cpus_own():
    cases = [built("1x2048x1000", 1e-4)]
    found = roofline(cases, cases, "cpu", [CEILINGS])
    assert (found.tflops["fp32"].value, found.bandwidth_gbs.value) == (0.2, 25)
    assert found.tflops["fp32"].source == "this run's AVX2 FMA loop on 2 threads"
    assert roofline(cases, cases, "cpu", [CpuCeilings(threads=2)]).tflops == {}
    assert roofline(cases, cases, "cpu").tflops["fp32"].case is cases[0]
