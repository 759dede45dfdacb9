"""PyTorch modules in KernelBench's form, and their solutions."""

from pathlib import Path

import pytest

import jido
from jido.config.user_files import defines_module, paired
from jido.schema.settings import OpFile
from jido.server import intake
from tests.support.rigs import ROOT

FILE = """import torch
from torch import nn

class {kind}(nn.Module):
    def __init__(self):
        super().__init__()
        {init}

    def forward(self, {arguments}):
        {forward}

def get_inputs():
    return [{inputs}]

def get_init_inputs():
    return []
"""
QUICK = {"iterations": 2, "processes": 1, "save": False}


def write(path, forward, init="pass", inputs="torch.randn(16, 32)", arguments="x", kind="Model"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(FILE.format(**locals()))
    return path


def codes(case):
    return [each.code for each in case.warnings if each.code in ("weak_check", "unchecked")]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("problems")
    linear = "self.linear = nn.Linear(32, 32)"
    write(
        folder / "scalar.py",
        "return x * s + n",
        inputs="torch.rand(9, 4), 3.14, 2",
        arguments="x, s, n",
    )
    write(folder / "argmax.py", "return x.argmax(1)", inputs="torch.randint(99, (64, 32)).float()")
    write(
        folder / "masked.py",
        "return torch.cumsum(x * mask, 1), table[ids]",
        inputs="torch.rand(8, 8), torch.rand(8, 8) > 0.5, torch.randint(5, (3,)), torch.rand(5, 2)",
        arguments="x, mask, ids, table",
    )
    write(
        folder / "norm.py",
        "return self.layers(x.float())",
        "self.layers = nn.Sequential(nn.Linear(32, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))",
        "torch.randn(16, 32).cuda()",
    )
    through_lambda = "m = self.m = nn.Linear(32, 32); self.f = lambda y: m(y)"
    write(folder / "in_place.py", "return self.f(x.mul_(2))", through_lambda)
    write(
        folder / "stateful.py",
        "self.h = torch.tanh(self.linear(x) + self.h); return self.h + torch.zeros(32)",
        f"{linear}; self.h = torch.randn(16, 32)",
    )
    write(folder / "cancels.py", "y = self.linear(x); return (y - y.mean(1, True)).mean(1)", linear)
    write(folder / "random.py", "return x + torch.randn_like(x)")
    write(
        folder / "no_export.py",
        "return torch.cumprod(x, 1)",
        inputs="torch.rand(8, 8)",
    )
    write(folder / "huge.py", "return x + 1", inputs="torch.rand(1 << 20, 1 << 20)")
    write(folder / "broken.py", "return x.nonsense()")
    (folder / "helper.py").write_text("raise SystemExit\n")
    found = {}
    for case in jido.run(
        op=folder, backend="pytorch,onnxruntime,openvino", mode=None, **QUICK
    ).results:
        found.setdefault(case.op, {})[case.label] = case
    return found


@pytest.mark.slow
@pytest.mark.parametrize("name", ["scalar", "argmax", "masked", "norm", "in_place", "stateful"])
def test_a_module_is_right_on_every_engine(rows, name):
    assert list(rows[name]) == ["pytorch", "pytorch:compiled", "onnxruntime", "openvino"]
    for case in rows[name].values():
        assert (case.status, case.dtype, codes(case)) == ("ok", "fp32", []), case.reason
        assert case.error.relative < 3e-5


@pytest.mark.slow
def test_its_flops_are_counted_without_running_it(rows):
    case = rows["norm"]["pytorch"]
    assert case.tflops * 1e12 * case.timing.median_s == pytest.approx(2 * 16 * 32 * 8)
    assert rows["scalar"]["pytorch"].tflops is None


@pytest.mark.slow
def test_what_cannot_be_checked_says_so(rows):
    assert {(c.status, *codes(c)) for c in rows["cancels"].values()} == {("ok", "weak_check")}
    assert {(c.status, *codes(c)) for c in rows["random"].values()} == {("ok", "unchecked")}
    assert rows["random"]["pytorch"].error.relative is None


@pytest.mark.slow
def test_a_problem_that_cannot_run_costs_only_its_own_rows(rows):
    assert "helper" not in rows
    assert rows["no_export"]["pytorch"].status == "ok"
    for engine in ("onnxruntime", "openvino"):
        case = rows["no_export"][engine]
        assert (case.status, "cumprod" in case.reason) == ("unsupported", True), case.reason
    assert {case.status for case in rows["huge"].values()} == {"skipped"}
    assert "GiB" in rows["huge"]["pytorch"].reason
    assert rows["broken"]["openvino"].reason.startswith("the reference failed: AttributeError")


@pytest.mark.slow
def test_one_file_that_is_too_large_or_resized_is_refused(folder):
    write("huge.py", "return x[:1] @ x", inputs="torch.rand(1 << 20, 1 << 20)")
    with pytest.raises(jido.UsageError, match="GiB is free"):
        jido.run(op="huge.py")
    with pytest.raises(jido.UsageError, match="fixed by get_inputs"):
        jido.run(op="huge.py", shape="8x8")


@pytest.mark.slow
def test_a_folder_of_solutions_ends_with_its_shares(cli):
    linear = "self.linear = nn.Linear(32, 32)"
    for name in ("1_renamed", "2_wrong", "3_naive", "4_broken", "5_slowed", "6_unsolved"):
        slow = "import time; time.sleep(0.003); " if name == "5_slowed" else ""
        write(f"problems/{name}.py", f"{slow}return self.linear(x).softmax(1)", linear)
    right = "return self.linear(x).softmax(1)"
    solutions = {
        # It draws other weights, under other names.
        "level_1_problem_1_sample_0_kernel": (
            "return self.mine(x).softmax(1)",
            "torch.rand(1); self.mine = nn.Linear(32, 32)",
        ),
        "2_wrong": ("return self.linear(x).softmax(0)", linear),
        "3_naive_new": ("y = self.linear(x).exp(); return y / y.sum(1, True)", linear),
        "4_broken": ("return (", linear),
        "5_slowed": (right, linear),
    }
    for name, parts in solutions.items():
        write(f"solutions/{name}.py", *parts, kind="ModelNew")
    write("problems/3_naive.py", "return (9 * self.linear(x)).softmax(1)", linear)
    write(
        "solutions/3_naive_new.py",
        "y = (9 * self.linear(x)).exp(); return y / y.sum(1, True)",
        linear,
        kind="ModelNew",
    )
    done = cli(
        "run",
        "--op=problems",
        "--kernel=solutions",
        "--mode=eager",
        "--processes=2",
        "-o",
        "a.json",
        code=2,
    )
    own = {case.op: case for case in jido.load("a.json").results if case.backend == "ModelNew"}
    assert [case.status for case in own.values()] == [
        "ok",
        "incorrect",
        "incorrect",
        "crashed",
        "ok",
    ]
    assert own["3_naive"].reason.startswith("with its first input as large as 200")
    faster = sum(case.speedup.verdict == "faster" for case in own.values() if case.speedup)
    ending = " ".join(done.stdout.split()).rpartition("Solutions")[2]
    assert f"2 of 5 solutions right (40%); {faster} right and faster than pytorch" in ending
    assert ending.endswith("1 problem had no solution or did not run.")


@pytest.mark.slow
def test_the_example_solutions_have_the_right_gradients():
    examples = ROOT / "examples/modules"
    options = {"op": examples / "problems", "kernel": str(examples / "solutions"), **QUICK}
    cases = jido.run(backward=True, mode="eager", **options).results
    assert [(case.backend, case.reason) for case in cases] == [
        ("pytorch", None),
        ("ModelNew", None),
    ] * 2


@pytest.mark.slow
def test_a_module_in_bf16_is_held_to_pytorchs_own_error(folder):
    write(
        "deep.py",
        "return self.layers(x)",
        "self.layers = nn.Sequential(*[nn.Linear(32, 32) for _ in range(3)])",
    )
    cases = jido.run(
        op="deep.py", dtype="bf16", backend="pytorch,numpy", mode="eager", **QUICK
    ).results
    assert [case.reason for case in cases] == [None, "numpy cannot run a PyTorch module"]
    assert 1e-4 < cases[0].error.relative < 2e-2


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (b"\xef\xbb\xbfclass Model(nn.Module):\r\n", True),
        (b"from net import Net as Model\n", True),
        (b"class ModelNew(nn.Module):\n", False),
        (b"from jido.ops import Operation\nclass Model: ...\n", False),
    ],
)
def test_a_problem_file_is_known_without_running_it(source, expected):
    assert defines_module(source) is expected


def test_solutions_go_to_the_problem_that_they_are_named_after():
    names = ("1_MLP", "1_MLP_wide", "19_ReLU")
    problems = [OpFile(path=f"/level1/{name}.py", sha256="", name=name) for name in names]
    files = ["1_mlp_wide_v2.py", "1_MLP.py", "level_1_problem_19_sample_0_kernel.py"]
    stray = ["level_2_problem_19_sample_0_kernel.py", "1_MLPs.py"]
    found = dict(paired(problems, list(map(Path, files + stray))))
    assert found == dict(zip(("1_MLP_wide", "1_MLP", "19_ReLU"), map(Path, files), strict=True))
    with pytest.raises(jido.UsageError, match="both solve 19_ReLU"):
        list(paired(problems, [Path("19_ReLU_a.py"), Path("19_ReLU_b.py")]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "forward",
    [
        "return x[x > 1]",
        "assert x.max() < 50; return x * 2",
        "return x * 2 if x.max() < 50 else __import__('os').abort()",  # As an assertion on CUDA.
    ],
)
def test_large_inputs_fail_no_solution_that_is_right(folder, forward):
    write("p.py", forward, inputs="torch.randn(100_000)")
    write("s.py", forward, kind="ModelNew")
    result = jido.run(op="p.py", kernel="s.py:ModelNew", backend="pytorch", mode="eager", **QUICK)
    assert [(case.status, case.reason) for case in result.results] == [("ok", None)] * 2


@pytest.mark.slow
def test_a_solution_may_simplify_the_algebra(folder):
    sizes = "self.w = nn.Parameter(torch.randn(64, 1 << 15))", "torch.randn(2048, 64)"
    write("p.py", "return (x @ self.w).sum(1)", *sizes)
    write("s.py", "return x @ self.w.sum(1)", *sizes, kind="ModelNew")
    result = jido.run(op="p.py", kernel="s.py:ModelNew", backend="pytorch", mode="eager", **QUICK)
    problem, solution = result.results
    assert (problem.status, solution.status) == ("ok", "ok")
    assert solution.timing.median_s < problem.timing.median_s
    # A CPU with enough cores could have done it all.
    assert (solution.tflops is None) == ("less_work" in [each.code for each in solution.warnings])


@pytest.mark.slow
def test_a_check_that_rounding_makes_lax_is_weak(folder):
    init = "self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(3))"
    forward = "for layer in self.layers: x = torch.sin(30 * layer(x))\n        return x"
    write("siren.py", forward, init)
    asked = {"backend": "pytorch", "mode": "eager", "check_only": True, "save": False}
    result = jido.run(op="siren.py", dtype="bf16", backward=True, **asked)
    (case,) = result.results
    assert (case.status, set(codes(case))) == ("ok", {"weak_check"})
    assert any("wider dtype" in each.message for each in case.warnings)
    assert intake.take_in(result.model_dump_json().encode()).audit.status == "matches"
    case.warnings, case.error.relative = [], 0.9
    assert intake.take_in(result.model_dump_json().encode()).audit.status == "mismatch"
    result.environment.jido = "0.1.0"
    assert intake.take_in(result.model_dump_json().encode()).audit.status == "matches"
