"""What the parent makes of a GPU's records, and the kernels that mark them."""

import ctypes
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jido.backends.cuda_cache import PTX
from jido.harness.process import Failure
from jido.kernels.device_clock import AuditedBurst, DeviceClock
from jido.timing.device import Burst
from jido.timing.records import CLOSE, OPEN, BadRecords, Records, busy_s, calls_in
from tests.data.standin_modules.recorded_kernels import RECORDS
from tests.support.rigs import packaged

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVIDIA's wheels are for Linux")


def marked(name):
    """A worker's reply with those recorded calls."""
    activities, at = [], RECORDS["matmul 64x64x64"][0][0][0]
    for call in RECORDS[name]:
        start, at = (call[0][0], call[-1][1]) if call else (at + 9000, at + 9000)
        activities += [(start - 4000, start - 2000, OPEN), *call, (at + 2000, at + 4000, CLOSE)]
    count = len(RECORDS[name])
    recorded = {"fault": None, "records": Records.of(activities), "calls": count}
    return {"samples_s": [1e-3] * count, "waited_s": 0, "recorded": recorded}


def armed():
    clock = DeviceClock()
    clock.arm("cupti+clean+rested", "wall_clock+clean+rested")
    return clock


@given(st.lists(st.tuples(st.integers(1, 60), st.integers(0, 20)), max_size=8))
def test_each_busy_moment_counts_once(spans):
    activities = sorted((start, start + length, "k") for start, length in spans)
    moments = {ns for start, end, _ in activities for ns in range(start, end)}
    assert busy_s(activities) == len(moments) / 1e9


@pytest.mark.parametrize("name", ["honest", "side_stream", "half_aside", "joined_stream", "syncs"])
def test_an_h100s_records_of_one_product_give_one_time_on_any_stream(name):
    clock = armed()
    block = clock.read(marked(f"sly {name}"))
    assert all(173e-6 < each < 179e-6 for each in block.samples_s)
    assert (block.clock_samples_s, clock.doubt) == ([1e-3] * 5, None)


def test_an_h100s_records_show_the_calls_that_launched_nothing():
    with pytest.raises(Failure, match="launched nothing on the GPU in 4 of 5 calls"):
        armed().read(marked("sly stale_memory"))
    clock = armed()
    assert clock.read(marked("sly by_address")).samples_s == [1e-3] * 5
    assert clock.doubt.code == "no_kernels"


@pytest.mark.parametrize(
    "activities",
    [
        [],
        [(1, 2, OPEN), (3, 4, "k")],
        [(1, 2, OPEN), (0, 0, "k"), (5, 6, CLOSE)],
        [(1, 2, OPEN), (3, 4, CLOSE), (5, 6, "hidden"), (7, 8, OPEN), (9, 10, CLOSE)],
    ],
)
def test_missing_or_extra_marks_and_unfinished_records_give_no_time(activities):
    with pytest.raises(BadRecords):
        calls_in(Records.of(activities), 1)


def test_workers_that_time_a_case_differently_leave_it_only_the_call_time():
    clock = armed()
    clock.arm("device_events+clean+rested", "wall_clock+clean+rested")
    assert clock.doubt.code == "no_cupti"


@pytest.mark.parametrize(
    ("call_us", "launch_us", "kernels_us", "kernels", "explained"),
    [
        (93, 93, 3.3, 1, True),  # JAX on an H100, at 256 cubed
        (358, 358, 172, 2, True),  # and at 4096 cubed.
        (129, 129, 13.5, 5, True),  # A backward pass there.
        (175, 15, 140, 2, False),  # Records that were cut by a fifth.
        (900, 900, 3, 1, False),
    ],
)
def test_a_burst_must_be_explained_by_kernels_and_launching(
    call_us, launch_us, kernels_us, kernels, explained
):
    burst = Burst(1000, 0, launch_us / 1e3, call_us / 1e3)
    audit = AuditedBurst(
        burst, burst.seconds + 5e-4, kernels_us / 1e3, 1000 * kernels, burst.seconds
    )
    assert (audit.clock_is_true, audit.records_are_true) == (True, True)
    assert audit.is_explained(1.0) == explained


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90", "sm_120"])
def test_the_sweep_compiles_and_keeps_its_load(folder, architecture):
    (folder / "sweep.ptx").write_text(PTX)
    ptxas, nvdisasm = (packaged("triton", name) for name in ("ptxas", "nvdisasm"))
    subprocess.run([ptxas, f"-arch={architecture}", "sweep.ptx", "-o", "sweep.cubin"], check=True)
    code = subprocess.check_output([nvdisasm, "-c", "sweep.cubin"], text=True)
    assert (code.count("LDG.E.128"), code.count("STG")) == (1, 0)


def test_nvidias_library_has_every_function_of_the_stand_in(libraries):
    listing = ["nm", "-D", "--defined-only", "-j", libraries / "nvidia/cu13/lib/libcupti.so.13"]
    names = [x for x in subprocess.check_output(listing, text=True).split() if "cupti" in x]
    real = ctypes.CDLL(packaged("nvidia-cuda-cupti", "libcupti.so.13"))
    assert len(names) == 6
    assert all(hasattr(real, name) for name in names)
