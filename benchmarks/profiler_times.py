"""Print the kernel time of bf16 matmuls by PyTorch's profiler, for a check of jido's own timer.

python benchmarks/profiler_times.py MxKxN...

The calls meet what jido's do: a cache that was emptied by reading, and a rested GPU.
"""

import sys
import time
from statistics import median

import torch
from torch.profiler import ProfilerActivity, profile

CALLS = 60
MARK = "spin_kernel"


def mark():
    torch.cuda._sleep(1)
    torch.cuda.synchronize()


def kernel_s(shape, larger_than_cache):
    m, k, n = map(int, shape.split("x"))
    a, b = (torch.randn(each, device="cuda", dtype=torch.bfloat16) for each in ((m, k), (k, n)))
    a @ b
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(CALLS):
            larger_than_cache.sum()
            mark()
            began_s = time.perf_counter()
            a @ b
            mark()
            time.sleep(2 * (time.perf_counter() - began_s))
    between_marks_ns = [0]
    for event in sorted(trace.profiler.kineto_results.events(), key=lambda each: each.start_ns()):
        if event.device_type() != torch.autograd.DeviceType.CUDA:
            continue
        if MARK in event.name():
            between_marks_ns.append(0)
        else:
            between_marks_ns[-1] += event.end_ns() - event.start_ns()
    return median(between_marks_ns[1::2]) / 1e9


if __name__ == "__main__":
    buffer = torch.zeros(64 << 20, device="cuda")
    print(*(kernel_s(shape, buffer) for shape in sys.argv[1:]))
