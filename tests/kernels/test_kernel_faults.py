"""A faulty kernel costs its own row, with the right status and cause."""

import sys

import pytest

import jido
from jido.kernels import measurer
from tests.support.faulty_kernels import kernel, run

EXPECTED = {
    "right": ("ok", None),
    "zeros": ("incorrect", "relative error 1.0e+00"),
    "one_nan": ("incorrect", "1 of 1536 outputs are NaN"),
    "transposed": ("incorrect", "shape (32, 48), not (48, 32)"),
    "nothing": ("incorrect", "it returned None"),
    "remembers": ("incorrect", "on new operands"),
    "overwrites": ("incorrect", "overwrote its operand a"),
    "whole_tiles_only": ("incorrect", "at the odd shape 37x19x23"),
    "refuses_odd": ("ok", None),
    "declines": ("unsupported", "no such layout"),
    "raises": ("crashed", "no luck (kernels.py, line"),
    "exits": ("crashed", "SystemExit: 7"),
    "dies": ("crashed", "exited with status 9"),
    "segfaults": ("crashed", "SIGSEGV"),
    "fails_later": ("crashed", "SIGABRT"),
    "hangs": ("timeout", "no answer within 2 s"),
    "prints": ("ok", None),
    "scribbles": ("crashed", "pipe"),
    "too_large": ("out_of_memory", "Unable to allocate"),
}


@pytest.mark.slow
def test_each_fault_costs_its_own_row(cli):
    done = cli(
        *("run", "--shape=48x64x32,48x80x32", "--dtype=fp32", "--backend=numpy", "-o", "out.json"),
        *("--timeout=2", "--iterations=8", "--warmup=1", "--processes=1"),
        *(f"--kernel={kernel(name)}" for name in EXPECTED),
        code=2,
    )
    result = jido.load("out.json")
    assert result.complete
    assert len(result.results) == 2 * (len(EXPECTED) + 1)
    for case in result.results:
        status, words = EXPECTED.get(case.backend, ("ok", None))
        assert case.status == status, (case.backend, case.reason)
        assert case.reason is None if words is None else words in case.reason, case.reason
        assert (case.timing is not None) == (case.speedup is not None) == (status == "ok")
    warnings = {case.backend: [w.code for w in case.warnings] for case in result.results}
    assert "printed" in warnings["prints"]
    assert "printed" not in warnings["right"]
    assert "odd_shape_refused" in warnings["refuses_odd"]
    assert "rubbish" not in done.stdout + done.stderr
    assert "\x1b" not in done.stdout
    assert "[bold]no luck" in done.stdout
    assert max(map(len, done.stdout.splitlines())) <= 80


@pytest.mark.slow
def test_a_kernel_that_answers_fp16_in_fp32_is_emulated():
    cases = run(
        backend="none", kernel=[kernel("right"), kernel("widens")], dtype="fp16", shape=(8, 8, 8)
    )
    assert [(case.compute_dtype, case.emulated) for case in cases] == [
        (None, False),
        ("fp32", True),
    ]


@pytest.mark.slow
def test_a_runaway_is_stopped_before_it_takes_the_machine(monkeypatch):
    monkeypatch.setattr(measurer, "free_bytes", lambda: 200 << 20)
    good, leak = run(backend="numpy", kernel=kernel("leaks"), timeout=60)
    assert (good.status, leak.status) == ("ok", "out_of_memory")


def test_cases_that_cannot_share_memory_take_turns(monkeypatch):
    # Room for the parent's copies and for one worker's, but not for two.
    monkeypatch.setattr(measurer, "free_bytes", lambda: 3 * 32 * 32 * (16 + 12))
    cases = run(backend="numpy", kernel=kernel("right"))
    assert [case.timing.interleaved for case in cases] == [False, False]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset a high-water mark")
@pytest.mark.slow
def test_peak_memory_is_the_cases_own():
    shapes = ["128x128x128", "64x64x64"]
    large, small = run(backend="none", kernel=kernel("scratch_64_mib_if_large"), shape=shapes)
    assert 63 << 20 < large.peak_memory_bytes < 70 << 20
    assert small.peak_memory_bytes < 2 << 20


def test_a_file_that_fails_on_import_costs_its_rows(folder):
    (folder / "bad.py").write_text("import no_such_module\ndef f(a, b): ...")
    good, bad = run(backend="numpy", kernel="bad.py:f")
    assert (good.status, bad.status) == ("ok", "crashed")
    assert "while importing: ModuleNotFoundError" in bad.reason


@pytest.mark.slow
def test_a_rate_beyond_the_hardware_is_rejected(folder):
    (folder / "k.py").write_text(
        "kept = {}\n"
        "def f(a, b):\n"
        "    key = a.shape, float(a[0, 0]), float(a[-1, -1])\n"
        "    if key not in kept:\n"
        "        kept[key] = a @ b\n"
        "    return kept[key]\n"
    )
    (case,) = run(backend="none", kernel="k.py:f", shape="2048x2048x2048", iterations=200)
    assert (case.status, case.timing) == ("incorrect", None)
    assert "beyond this CPU" in case.reason
