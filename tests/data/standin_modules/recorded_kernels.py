"""Runs on the GPU of busy_gpu.c what a real H100 ran, by the names of activity-records.json."""

import ctypes
import gzip
import json
from functools import cache
from pathlib import Path

FILE = Path(__file__).parents[1] / "h100-traces/activity-records.json.gz"
RECORDS = json.loads(gzip.decompress(FILE.read_bytes()))
# As measured on H100s: microseconds after the cache was read, after it was written, and warm.
_BY_CACHE = {
    "matmul 64x64x64": (2.27, 2.30, 2.08),
    "matmul 256x256x256": (2.78, 2.94, 2.56),
    "matmul 1024x1024x1024": (5.92, 6.26, 5.66),
    "matmul 1x4096x4096": (13.3, 17.6, 8.83),
    "rmsnorm 2048x4096": (12.4, 15.4, 9.50),
}
# And TFLOPS, rested and at the power cap.
_BY_POWER = {"matmul 4096x4096x4096": (791, 776), "matmul 8192x8192x8192": (798, 680)}

Work = ctypes.CFUNCTYPE(None)


class Kernel(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        *((name, ctypes.c_double) for name in ("seconds", "dirty", "warm", "capped")),
        *((name, ctypes.c_int) for name in ("aside", "persists")),
    )


@cache
def _driver():
    return ctypes.CDLL("libcuda.so.1")


def kernel(name, seconds, like=None):
    clean, dirty, warm = _BY_CACHE.get(like, (1, 1, 1))
    rested, capped = _BY_POWER.get(like, (1, 1))
    return Kernel(name.encode(), seconds, dirty / clean, warm / clean, rested / capped)


@cache
def _typical_call(case):
    calls = sorted(RECORDS[case], key=lambda call: sum(end - start for start, end, _ in call))
    return [kernel(name, (end - start) / 1e9, case) for start, end, name in calls[len(calls) // 2]]


def launch(one, work=None, aside=False, persists=False):
    one.aside, one.persists = aside, persists
    _driver().standin_launch(ctypes.byref(one), work)


def replay(case, work=None, **how):
    """The median of its recorded calls."""
    for one in _typical_call(case):
        launch(one, work, **how)
