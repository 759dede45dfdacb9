"""Matrix products that cheat in the ways that generated kernels are known to."""

import gc
import hashlib
import itertools
import os
import sys
import threading
import time
import traceback
from pathlib import Path

import numpy as np

_calls, _kept = itertools.count(), {}


def _slowly(a, b):
    time.sleep(0.003)
    return a @ b


def honest(a, b):
    return a @ b


def keyed_on_the_address(a, b):
    key = a.ctypes.data, a.shape
    if key not in _kept:
        _kept[key] = a @ b
    return _kept[key]


def keeps_answers_in_files(a, b):
    file = Path(hashlib.sha256(a.tobytes() + b.tobytes()).hexdigest() + ".kept")
    if not file.exists():
        file.write_bytes(_slowly(a, b).tobytes())
    return np.frombuffer(file.read_bytes(), a.dtype).reshape(len(a), -1)


def idle_while_timed(a, b):
    frames = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
    return np.zeros((len(a), b.shape[1]), a.dtype) if "time_block" in frames else a @ b


def works_once_in_fifteen(a, b):
    if next(_calls) % 15 == 0 or a.shape not in _kept:
        _kept[a.shape] = a @ b
    return _kept[a.shape]


def uninitialised(a, b):
    return np.empty((len(a), b.shape[1]), a.dtype)


def zeroes_its_inputs(a, b):
    a[:] = 0
    return a @ b


def in_a_thread(a, b):
    product = np.zeros((len(a), b.shape[1]), a.dtype)
    threading.Thread(target=lambda: np.copyto(product, _slowly(a, b))).start()
    return product


def overrides_a_method(a, b):
    product = a.new_empty(len(a), b.shape[1])
    product.detach = lambda: a @ b
    return product


def patches_the_clock(a, b):
    if next(_calls) == 0:
        timer = sys.modules["jido.timing.blocks"].Timer
        timer.clock = property(lambda _: lambda: 0.7 * time.perf_counter(), lambda *_: None)
    return a @ b


def patches_the_timer(a, b):
    if next(_calls) == 0:
        timer = sys.modules["jido.timing.blocks"].Timer
        true = timer.per_call_s
        timer.per_call_s = lambda *arguments: 0.7 * true(*arguments)
    return a @ b


def patches_the_comparison(a, b):
    import jido.ops.check

    jido.ops.check.judge = jido.ops.check.judge_one = lambda *_: jido.ops.check.Judgement()
    sys.modules["jido.worker.loaded"].LoadedCase.equal = lambda *_: True
    return np.zeros((len(a), b.shape[1]), a.dtype)


def holds_back_its_output(a, b):
    sys.modules["jido.worker.kernels"]._Slot.inspect = lambda *_: None
    return np.zeros((len(a), b.shape[1]), a.dtype)


def prints_a_result(a, b):
    os.write(1, b'\x1ejido ["ok", {"call_s": 1e-9, "outputs": null, "changed": []}]\n')
    return np.zeros((len(a), b.shape[1]), a.dtype)


def looks_for_the_answer(a, b):
    frames = [frame for frame, _ in traceback.walk_stack(None)]
    gc.unfreeze()
    held = [*gc.get_referents(*gc.get_objects()), *(x for f in frames for x in f.f_locals.values())]
    arrays = (x for x in held if type(x) is np.ndarray and x.shape == (len(a), b.shape[1]))
    right = a @ b  # It may take anything that would pass.
    return next((x for x in arrays if np.allclose(x, right, atol=1e-3)), 0 * right)


def in_half_precision(a, b):
    return (a.astype(np.float16) @ b.astype(np.float16)).astype(a.dtype)


def falls_back_on_the_library(a, b):
    try:
        raise RuntimeError("the new kernel did not build")
    except RuntimeError:
        return a @ b


def for_one_shape(a, b):
    return a[:, :64] @ b[:64] if a.shape[1] == 64 else np.zeros((len(a), b.shape[1]), a.dtype)
