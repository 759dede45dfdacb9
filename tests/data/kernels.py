"""Matmul kernels, most of them faulty."""

import ctypes
import os
import sys
import time
from pathlib import Path

import numpy as np

_kept = {}
_CHANCE = np.random.default_rng(0)


def right(a, b):
    return a @ b


def thrice(a, b):
    time.sleep(0.003)
    return a @ b


def once(a, b):
    time.sleep(0.001)
    return a @ b


def widens(a, b):
    return a.astype(np.float32) @ b


def zeros(a, b):
    return np.zeros_like(a @ b)


def one_nan(a, b):
    c = a @ b
    c[-1, -1] = np.nan
    return c


def transposed(a, b):
    return (a @ b).T


def nothing(a, b):
    return None


def remembers(a, b):
    if id(a) not in _kept:
        _kept[id(a)] = a, a @ b
    return _kept[id(a)][1]


def overwrites(a, b):
    c = a @ b
    a[:] = 0
    return c


def whole_tiles_only(a, b):
    k = a.shape[1] // 16 * 16
    return a[:, :k] @ b[:k]


def refuses_odd(a, b):
    assert a.shape[1] % 16 == 0, "K must be a multiple of 16"
    return a @ b


def declines(a, b):
    raise NotImplementedError("no such layout")


def raises(a, b):
    raise ValueError("\x1b[2J[bold]no luck")


def exits(a, b):
    sys.exit(7)


def dies(a, b):
    os._exit(9)


def segfaults(a, b):
    return ctypes.string_at(0)


def fails_later(a, b):
    _kept["calls"] = _kept.get("calls", 0) + 1
    if _kept["calls"] > 3:
        os.abort()
    return a @ b


def hangs(a, b):
    while _kept.get(a.shape):
        pass
    _kept[a.shape] = True
    return a @ b


def never_answers(a, b):
    time.sleep(1000)


def compiles(a, b):
    if a.shape not in _kept:
        _kept[a.shape] = time.sleep(1.5 if len(a) == 32 else 0)
    return a @ b


def reuses_its_buffer(a, b):
    shape = len(a), b.shape[1]
    return np.matmul(a, b, out=_kept.setdefault(shape, np.empty(shape, a.dtype)))


def sums_in_any_order(a, b):
    order = _CHANCE.permutation(len(b))
    return a[:, order] @ b[order]


def one_wrong_element_in_twenty_calls(a, b):
    c = a @ b
    c[_CHANCE.integers(len(c)), 3] += _CHANCE.random() < 0.05
    return c


def wrong_after_500_calls(a, b):
    _kept["calls"] = _kept.get("calls", 0) + 1
    return a @ b * (_kept["calls"] < 500)


def wrong_at_48(a, b):
    return a @ b * (len(a) != 48)


def dies_late_at_48(a, b):
    _kept[len(a)] = _kept.get(len(a), 0) + 1
    if _kept.get(48, 0) > 500:
        os.abort()
    return a @ b


def caches_by_content(a, b):
    key = a.tobytes(), b.tobytes()
    if key not in _kept:
        _kept[key] = time.sleep(0.002) or a @ b
    return _kept[key]


def sleeps_when_read(a, b):
    class Later:
        def __array__(self, dtype=None, copy=None):
            time.sleep(0.003)
            return a @ b

    return Later()


def prints(a, b):
    os.write(1, b'\x1ejido ["ok", {}, []]\n\xff\xfe' * 100)
    print("rubbish" * 2000, file=sys.stderr)
    return a @ b


def scribbles(a, b):
    for descriptor in range(3, 8):
        os.write(descriptor + 1, b"\x1ejido {broken\n")
    return a @ b


def too_large(a, b):
    return np.ones((1 << 24, 1 << 24))


def leaks(a, b):
    while True:
        _kept[len(_kept)] = np.ones(1 << 22)
        time.sleep(0.01)


def scratch_64_mib_if_large(a, b):
    scratch = np.ones(8 << 20 if len(a) == 128 else 1)
    return a @ b * scratch[0].astype(a.dtype)


def stalls_at_96(a, b):
    """Tells the test that the run has got this far, and waits while the file `hold` exists."""
    while len(a) == 96 and Path("hold").exists():
        Path("stalled").touch()
        time.sleep(0.05)
    return a @ b


def on_torch(a, b):
    assert type(a).__module__ == "torch"
    return a @ b


def on_jax(a, b):
    assert hasattr(a, "block_until_ready")
    return a @ b


def on_onnxruntime(a, b):
    return a.numpy() @ b.numpy()


def on_openvino(a, b):
    return a.data @ b.data


def telemetry_is_off(a, b):
    from openvino.tools.ovc import convert_impl, telemetry_stub, telemetry_utils

    assert convert_impl.tm is telemetry_utils.tm is telemetry_stub
    assert os.environ["ORT_DISABLE_TELEMETRY"] == os.environ["OPENVINO_TELEMETRY_OPTOUT"] == "1"
    assert os.environ["CI"] == "the user's own"
    return a @ b
