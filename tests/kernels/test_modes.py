import pytest

import jido
from jido.kernels.job import make_job

pytestmark = pytest.mark.slow

SUITE = """
dtype = "fp32"
iterations = 2
processes = 1
[[cases]]
shape = ["9x17x5", "1x3x9x8x4x2"]
[[cases]]
bench = "mlp"
shape = "5x24x40x17"
[[cases]]
bench = "attention"
shape = "2x4x19x16"
sweep = { causal = true, kv_heads = 2, queries = 5 }
"""


def test_both_modes_of_pytorch_and_jax_are_right(cli, folder):
    (folder / "s.toml").write_text(SUITE)
    done = cli(
        "run", "--suite=s.toml", "--backend=pytorch,jax", "--mode=Eager,compiled", "-o", "a.json"
    )
    cases = jido.load("a.json").results
    assert [(case.status, case.reason) for case in cases] == [("ok", None)] * 16
    assert {case.label for case in cases} == {"pytorch", "pytorch:compiled", "jax", "jax:eager"}
    assert {case.speedup.baseline for case in cases} == {"pytorch"}
    assert all((case.compile_s is not None) == (case.mode == "compiled") for case in cases)
    assert "pytorch:compiled" in done.stdout


@pytest.mark.parametrize(
    ("options", "labels", "baseline"),
    [
        (
            {"mode": "eager"},
            ["numpy", "pytorch", "jax:eager", "tensorflow:eager", "llama.cpp"],
            "pytorch",
        ),
        ({"mode": "eager", "xla": True, "backend": "jax"}, ["jax", "jax:eager"], "jax"),
        (
            {"mode": "compiled", "backend": "jax,pytorch"},
            ["jax", "pytorch:compiled"],
            "pytorch:compiled",
        ),
        (
            {"mode": "eager,compiled", "backend": "jax", "baseline": "jax:eager"},
            ["jax", "jax:eager"],
            "jax:eager",
        ),
    ],
)
def test_who_takes_part(options, labels, baseline):
    plan = make_job(options).plans[-1]
    assert [implementation.label for implementation in plan.implementations] == labels
    assert plan.baseline_of(plan.implementations[0]) == baseline


def test_tensorflow_is_right_in_its_three_modes():
    options = {"shape": "5x24x40x17", "bench": "mlp", "dtype": "fp32", "check_only": True}
    cases = jido.run(backend="tensorflow", mode="eager,compiled", xla=True, save=False, **options)
    assert {case.label: case.status for case in cases.results} == dict.fromkeys(
        ["tensorflow", "tensorflow:eager", "tensorflow:xla"], "ok"
    )


def test_the_usual_mode_has_the_same_id_whether_or_not_it_is_named():
    usual, named = (
        make_job({"backend": "pytorch", "mode": mode}).forecast()[0] for mode in (None, "eager")
    )
    assert usual == named


def test_a_named_backend_without_that_mode_is_refused():
    with pytest.raises(jido.UsageError, match="numpy has no compiled mode"):
        make_job({"backend": "numpy", "mode": "compiled"})
