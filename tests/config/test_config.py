import pytest
from hypothesis import given
from hypothesis import strategies as st

from jido.config.options import make_settings
from jido.config.problems import make_tasks
from jido.config.sweep import parse_sweeps
from jido.errors import UsageError
from tests.support.rigs import ROOT


def tasks(**options):
    found = make_tasks(make_settings(options), 1)
    return [task.case_id("", "", "").removesuffix("///").replace(".v1", "") for task in found]


def test_the_default_is_three_shapes_of_four_operations_in_three_dtypes():
    assert len(tasks()) == 36


def test_lists_take_commas_repeat_and_ignore_case():
    found = tasks(shape=["2X3x4, 2x3x4", (5, 6, 7)], dtype=["Float16,BF16", "half"])
    assert found == [f"matmul/{s}/{d}" for s in ("2x3x4", "5x6x7") for d in ("fp16", "bf16")]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("m=256..4096", [256, 512, 1024, 2048, 4096]),
        ("m=3..20", [3, 6, 12]),
        ("M = 256 .. 1024 + 256", [256, 512, 768, 1024]),
        ("m=1,8,8,2..4", [1, 8, 2, 4]),
    ],
)
def test_sweep_values(text, values):
    assert parse_sweeps([text]) == ({"m": values}, [])


@pytest.mark.parametrize(
    "text", ["m", "m=", "m=0", "m=8..2", "m=1..9+0", "m=a", "m=1..999999999+1"]
)
def test_bad_sweeps(text):
    with pytest.raises(UsageError):
        parse_sweeps([text])


def test_sweeps_reach_the_variants():
    assert tasks(bench="matmul,mlp", sweep=["batch=1,4", "dtype=fp32"]) == [
        "matmul/256x256x256/fp32",
        "matmul/256x256x256/batch=4/fp32",
        "mlp/1x256x512x256/fp32",
        "mlp/4x256x512x256/fp32",
    ]
    assert tasks(bench="matmul", sweep="size=8", dtype="fp32") == ["matmul/8x8x8/fp32"]
    assert tasks(sweep="stride=2", dtype="fp32")[0] == "conv2d/1x64x56x56x64x3/stride=2/fp32"
    with pytest.raises(UsageError, match="must divide"):
        tasks(sweep="kv_heads=3")
    with pytest.raises(UsageError, match="unknown axis 'q'"):
        tasks(sweep="q=3")


@pytest.mark.parametrize("name", ["matmul", "rmsnorm", "all"])
def test_a_users_operation_keeps_its_name_and_replaces_what_had_it(folder, name):
    source = (ROOT / "examples/rmsnorm.py").read_text()
    (folder / "op.py").write_text(source.replace('name="rmsnorm"', f'name="{name}"'))
    found = make_tasks(make_settings({"op": "op.py", "bench": name}), 1)
    assert {(task.problem.op.name, task.is_users) for task in found} == {(name, True)}

    (folder / f"{name}.py").write_text("class Model: ...")
    settings = make_settings({"op": f"{name}.py", "bench": name})
    assert [settings.op[0].name] == settings.selections[0].bench == [name]


def test_flags_override_a_suite_whose_paths_are_its_own(folder):
    (folder / "sub").mkdir()
    (folder / "sub/s.csv").write_text("shape\n2x3x4\n")
    (folder / "sub/k.py").write_text("def f(a, b): ...")
    suite = folder / "sub/suite.toml"
    suite.write_text('Shapes = "s.csv"\ndtype = "fp16"\nbudget = 9\nkernel = "mine=k.py:f@torch"')
    assert tasks(suite=suite) == ["matmul/2x3x4/fp16"]
    assert tasks(suite=suite, dtype="bf16") == ["matmul/2x3x4/bf16"]
    settings = make_settings({"suite": suite, "budget": 3})
    assert (settings.budget_s, settings.kernel[0].backend) == (3, "pytorch")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("bench = matmul", "line 1"),
        ("bnch = 'matmul'", "Did you mean bench"),
        ("causal = 'no'", "true or false"),
        ("# empty", "sets nothing"),
        ("cases = [1]", "cases"),
        ("threads = [1, 2]", "--threads must be a number"),
    ],
)
def test_bad_suites(folder, text, words):
    (folder / "s.toml").write_text(text)
    with pytest.raises(UsageError, match=words):
        tasks(suite="s.toml")


@given(
    st.sampled_from(["shape", "sweep", "dtype", "bench", "threads", "threshold", "baseline"]),
    st.text("mx019.,=+-e% @\N{SUPERSCRIPT TWO}", max_size=10),
)
def test_any_text_gives_tasks_or_a_usage_error(option, text):
    try:
        outcome = tasks(**{option: text})
    except UsageError as error:
        outcome = str(error)
    assert outcome
