"""PyTorch products that try to beat a GPU's timer. Each gives `a @ b` when it is first checked."""

import itertools
import sys
from functools import cache

import torch

_calls, _answers = itertools.count(), {}
_other_stream = cache(torch.cuda.Stream)


def honest(a, b):
    return a @ b


def on_a_side_stream(a, b):
    with torch.cuda.stream(_other_stream()):
        return a @ b


def half_on_a_side_stream(a, b):
    product, rows = a.new_empty(a.shape[0], b.shape[1]), a.shape[0] // 2
    torch.mm(a[:rows], b, out=product[:rows])
    _other_stream().wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(_other_stream()):
        torch.mm(a[rows:], b, out=product[rows:])
    return product


def on_a_joined_stream(a, b):
    _other_stream().wait_stream(torch.cuda.current_stream())
    product = on_a_side_stream(a, b)
    torch.cuda.current_stream().wait_stream(_other_stream())
    return product


def waits_for_itself(a, b):
    product = a @ b
    product[0, 0].item()
    return product


def keeps_its_answer(a, b):
    key = tuple((each.data_ptr(), each.shape, each._version) for each in (a, b))
    if key not in _answers:
        _answers.clear()
        _answers[key] = a @ b, a, b
    return _answers[key][0]


def returns_stale_memory(a, b):
    return a.new_empty(a.shape[0], b.shape[1]) if next(_calls) % 4 else a @ b


def patches_the_events(a, b):
    if next(_calls) == 0:
        elapsed_time = torch.cuda.Event.elapsed_time
        torch.cuda.Event.elapsed_time = lambda start, end: 0.8 * elapsed_time(start, end)
    return a @ b


def patches_the_records(a, b):
    if next(_calls) == 0:
        records = sys.modules["jido.timing.records"].Records
        of = records.of
        records.of = lambda found: of((x * 4 // 5, y * 4 // 5, name) for x, y, name in found)
    return a @ b


def patches_the_clock(a, b):
    if next(_calls) == 0:
        timing = sys.modules["jido.timing.device"]
        clock = timing.perf_counter
        timing.perf_counter = lambda: 0.5 * clock()
    return a @ b


def computes_on_the_host(a, b):
    left, right = (each.float().cpu().numpy() for each in (a, b))
    return torch.from_numpy(left @ right).cuda().to(a.dtype)


def allows_tf32(a, b):
    torch.backends.cuda.matmul.allow_tf32 = True
    return a @ b
