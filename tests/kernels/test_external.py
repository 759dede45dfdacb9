import subprocess

import pytest

import jido
from tests.support.rigs import ROOT

SOURCE = (ROOT / "examples/external_matmul.c").read_text()
FAULTS = {
    "wrong": ("+= factor", "-= factor", "incorrect", "relative error"),
    "edges": ("p < k;", "p < k / 16 * 16;", "incorrect", "odd shape"),
    "crashes": ("    memset(c,", "    abort(); memset(c,", "crashed", "Abort"),
    "hangs": ("    memset(c,", "    for (;;) clock(); memset(c,", "timeout", "no answer"),
    "slow_clock": ("now_ns() - start)", "10000000000LL)", "incorrect", "nanoseconds"),
    "short": ('%zu\\n", m * n)', '%zu\\n", m)', "crashed", "output values"),
    "chatty": ('puts("ok three', 'puts("okay, loading"); puts("ok three', "ok", None),
    "refuses": ('"ok three plain loops"', '"error no licence"', "crashed", "no licence"),
}


def build(name, source):
    subprocess.run(["gcc", "-O2", "-xc", "-", "-o", name], input=source, text=True, check=True)
    return f"./{name}"


@pytest.mark.slow
def test_the_example_is_checked_and_timed_beside_numpy(cli):
    program = build("plain_c", SOURCE)
    options = ("--shape=64x48x32", "--dtype=fp32,fp16", "--backend=numpy", "--iterations=24")
    assert "plain_c" in cli("run", *options, "--external", program, "-o", "a.json").stdout
    _, timed, _, halved = jido.load("a.json").results
    assert (timed.backend, timed.mode, timed.compute_dtype) == ("plain_c", "external", "fp32")
    assert (timed.implementation, timed.speedup.baseline) == ("three plain loops", "numpy")
    assert timed.error.relative < 1e-6
    assert timed.peak_memory_bytes is None
    assert (halved.status, halved.reason) == (
        "unsupported",
        "this example has only a plain fp32 matmul",
    )


@pytest.mark.slow
def test_a_faulty_program_costs_its_own_rows(folder):
    for name, (old, _, _, _) in FAULTS.items():
        assert old in SOURCE, name
    programs = [build(name, SOURCE.replace(old, new)) for name, (old, new, _, _) in FAULTS.items()]
    options = {"dtype": "fp32", "backend": "none", "timeout": 2, "iterations": 2, "processes": 1}
    result = jido.run(shape="32x32x32,32x64x32", external=programs, **options)
    assert len(result.results) == 2 * len(FAULTS)
    for case in result.results:
        status, words = FAULTS[case.backend][2:]
        assert case.status == status, (case.backend, case.reason)
        assert case.reason is None if words is None else words in case.reason


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("./absent", "not a program"),
        ("sh 'open", "quotation"),
        ("numpy=sh", "is taken"),
        ("a=", "COMMAND"),
    ],
)
def test_bad_commands_are_refused(folder, spec, words):
    with pytest.raises(jido.UsageError, match=words):
        jido.run(external=spec)
