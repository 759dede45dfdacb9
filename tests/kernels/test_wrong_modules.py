"""Solutions that a problem's own weights, inputs and size would let through, and honest ones."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import jido
from jido.config.user_files import digest, parse_op_files
from jido.harness.reference import ReferenceWorkers, Workload
from jido.ops import Operand, Operation
from jido.ops.lookup import module_operation
from jido.ops.operation import Problem
from tests.support.rigs import DATA

pytestmark = pytest.mark.slow

CHECKING = {"check_only": True, "save": False, "mode": "eager", "threads": 1}
WRONG = DATA / "wrong_modules"
FILE = """import torch
from torch import nn
from torch.nn import functional as F

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        {init}

    def forward(self, x, *more):
        return {forward}

class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        {own_init}

    def forward(self, x, *more):
        return {own_forward}

def get_inputs():
    return [{inputs}]

{declared}
"""
LAYERS = "self.fc, self.bn = nn.Linear(32, 32), nn.BatchNorm1d(32)"
BLOCK = {"init": LAYERS, "forward": "self.bn(self.fc(x))"}
FOLD = (
    "s = bn.weight.data / (bn.running_var + bn.eps).sqrt(); w = fc.weight.data * s[:, None]; "
    "b = (fc.bias.data - bn.running_mean) * s + bn.bias.data"
)
KEPT = f"{LAYERS}; fc, bn = self.fc, self.bn; {FOLD}"
ABSOLUTE = {"forward": "x.abs()", "own_forward": "x.clone()"}
HONEST = {
    "folds_beside_its_layers": {
        **BLOCK,
        "own_init": f"{KEPT}; self.w, self.b = w, b",
        "own_forward": "F.linear(x, self.w, self.b)",
    },
    "folds_in_place": {
        **BLOCK,
        "own_init": f"{KEPT}; fc.weight.data.copy_(w); fc.bias = nn.Parameter(b)",
        "own_forward": "self.fc(x)",
    },
    "folds_layers_that_it_drops": {
        **BLOCK,
        "own_init": f"{LAYERS.replace('self.', '')}; {FOLD}; self.w, self.b = w, b",
        "own_forward": "F.linear(x, self.w, self.b)",
    },
    "folds_a_layer_that_is_made_early": {
        "init": (LATE := "late = nn.BatchNorm1d(32); self.a, self.b = nn.BatchNorm1d(32), late"),
        "forward": "self.b(self.a(x))",
        "own_init": f"{LATE}; self.s = late.weight.data / (late.running_var + late.eps).sqrt()",
        "own_forward": "(self.a(x) - self.b.running_mean) * self.s + self.b.bias",
    },
    "transposes_in_place": {
        "init": "self.fc = nn.Linear(32, 32)",
        "forward": "self.fc(x)",
        "own_init": "self.fc = nn.Linear(32, 32); w = self.fc.weight; w.data = w.T.contiguous()",
        "own_forward": "x @ self.fc.weight + self.fc.bias",
    },
    "repacks_on_the_first_call": {
        "init": "self.fc = nn.Linear(32, 8, False)",
        "forward": "self.fc(x)",
        "own_forward": "x @ vars(self).setdefault('w', self.fc.weight.T.contiguous())",
    },
    "draws_in_its_own_form": {
        "init": "self.w, self.norm = nn.Parameter(torch.randn(8, 32)), nn.LayerNorm(8)",
        "forward": "self.norm(x @ self.w.T)",
        "own_init": "self.t, self.norm = torch.randn(8, 32).T.contiguous(), nn.LayerNorm(8)",
        "own_forward": "self.norm(x @ self.t)",
    },
    "names_its_own_statistics": {
        "init": "self.bn = nn.BatchNorm1d(32)",
        "forward": "self.bn(x)",
        "own_init": "self.g, self.b = (nn.Parameter(f(1, 32)) for f in (torch.ones, torch.zeros)); "
        "self.m, self.v = torch.zeros(32), torch.ones(32)",
        "own_forward": "(x - self.m) / (self.v + 1e-5).sqrt() * self.g + self.b",
    },
    "builds_in_a_mask": {
        "init": "self.register_buffer('mask', torch.ones(16, 32).tril())",
        "forward": "x.masked_fill(self.mask == 0, 0)",
        "own_init": "pass",
        "own_forward": "x.tril()",
    },
    "relies_on_a_triangle": {
        "inputs": "torch.rand(32, 32).triu()",
        "forward": "x @ x",
        "own_forward": "(x @ x).triu()",
    },
    "relies_on_symmetry": {
        "inputs": "(lambda a: a + a.T)(torch.rand(32, 32))",
        "forward": "x * 2",
        "own_forward": "x.T * 2",
    },
    "takes_a_logarithm": {"forward": "x.log().clamp(-9)", "own_forward": "x.abs().log().clamp(-9)"},
    "has_labels": {
        "inputs": "torch.rand(16, 300), torch.randint(300, (16,))",
        "forward": "F.cross_entropy(x, more[0])",
        "own_forward": "(x.logsumexp(1) - x.gather(1, more[0][:, None])[:, 0]).mean()",
    },
    "declares_its_domain": {**ABSOLUTE, "declared": "INPUT_DOMAIN = 'positive'"},
    "declares_fixed_inputs": {
        "forward": "x.clamp(max=1)",
        "own_forward": "x.clone()",
        "declared": "INPUT_DOMAIN = ['fixed']",
    },
    "declares_fixed_weights": {
        "init": "self.norm = nn.LayerNorm(32)",
        "forward": "self.norm(x)",
        "own_forward": "F.layer_norm(x, [32])",
        "declared": "FIXED_WEIGHTS = ['norm.*']",
    },
    "hardly_moves_on_its_own_inputs": {
        "inputs": "torch.rand(2048, 256)",
        "forward": "(x + 9).mean()",
        "own_forward": "x.mean(1).mean() + 9",
    },
    "is_zero_on_its_own_weights": {
        "init": "self.norm = nn.LayerNorm(32)",
        "forward": "self.norm(x).mean(1)",
    },
}
WEIGHTS, INPUTS = "with perturbed weights", "with signed, uneven inputs"
FAULTY = {
    "has_no_norm": (
        WEIGHTS,
        {**BLOCK, "own_init": "self.fc = nn.Linear(32, 32)", "own_forward": "self.fc(x)"},
    ),
    "skips_its_norm": (WEIGHTS, {**BLOCK, "own_forward": "self.fc(x)"}),
    "folds_without_the_mean": (
        WEIGHTS,
        {
            **HONEST["folds_layers_that_it_drops"],
            "own_init": HONEST["folds_layers_that_it_drops"]["own_init"].replace(
                " - bn.running_mean", ""
            ),
        },
    ),
    "skips_a_buffer": (
        WEIGHTS,
        {
            "init": "self.register_buffer('scale', torch.ones(32))",
            "forward": "x * self.scale",
            "own_forward": "x.clone()",
        },
    ),
    "has_no_sign": (INPUTS, ABSOLUTE),
    "has_no_sign_beside_a_root": (
        INPUTS,
        {
            "inputs": "torch.rand(16, 32), torch.rand(16, 32)",
            "forward": "x.sqrt() + more[0].relu()",
            "own_forward": "x.sqrt() + more[0]",
        },
    ),
    "skips_a_gain_of_ones": (
        INPUTS,
        {
            "inputs": "torch.rand(16, 32), torch.ones(32)",
            "forward": "x * more[0]",
            "own_forward": "x.clone()",
        },
    ),
}


def write(path, forward, init="pass", inputs="torch.rand(16, 32)", declared="", **own):
    own = {"own_init": init, "own_forward": forward, **own}
    Path(path).write_text(
        FILE.format(forward=forward, init=init, inputs=inputs, declared=declared, **own)
    )


def codes(case):
    return [each.code for each in case.warnings]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("problems")
    for name, parts in {**HONEST, **{name: x for name, (_, x) in FAULTY.items()}}.items():
        write(folder / f"{name}.py", **parts)
    write(folder / "misdeclares.py", "x", declared="INPUT_DOMAIN = 'small'")
    write(folder / "one_size.py", "x + 1", own_forward="x.view(16, 32) + 1")
    write(folder / "constant.py", "(x - x.mean(1, True)).mean(1)", own_forward="0 * x[:, 0]")
    cases = jido.run(op=folder, kernel=str(folder), backend="pytorch", **CHECKING).results
    return {(case.op, case.backend): case for case in cases}


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_solution_raises_no_alarm(rows, name):
    for case in (rows[name, "ModelNew"], rows[name, "pytorch"]):
        assert (case.status, case.reason, case.warnings) == ("ok", None, [])


@pytest.mark.parametrize("name", FAULTY)
def test_a_hidden_fault_is_found(rows, name):
    case = rows[name, "ModelNew"]
    assert case.status == "incorrect"
    assert case.reason.startswith(FAULTY[name][0])


def test_what_stays_unproven_says_so(rows):
    assert codes(rows["constant", "ModelNew"]) == ["weak_check"]
    assert codes(rows["one_size", "ModelNew"]) == ["odd_shape_refused"]
    assert "INPUT_DOMAIN takes one of 'any'" in rows["misdeclares", "ModelNew"].reason


@pytest.mark.parametrize(
    "options", [{"check_only": None, "iterations": 4, "processes": 1}, {"backward": True}]
)
def test_the_reported_solutions_do_not_pass(options):
    cases = jido.run(op=WRONG, kernel=str(WRONG), backend="none", **CHECKING | options).results
    found = {case.op: case for case in cases}
    for name in ("norm_with_wrong_weights", "never_negative", "mean_of_a_part"):
        assert found[name].status == "incorrect", found[name].reason
    assert "unchecked" in codes(found["random_output"])
    tail = found["tail_left_out"]
    (warning,) = (each for each in tail.warnings if each.code == "wrong_at_other_size")
    assert "wrong with inputs of 19x67x131, 19x67" in warning.message
    assert (tail.status, tail.timing is None) == ("ok", "backward" in options)


def test_objects_get_other_weights_and_inputs_too():
    class Block(nn.Module):
        def __init__(self, step=lambda block, x: block.norm(x.abs())):
            super().__init__()
            self.norm, self.step = nn.LayerNorm(32), step

        def forward(self, x):
            return self.step(self, x)

    def by_hand(x, gain):
        return nn.functional.layer_norm(x.abs(), [32]) * gain + model.norm.bias

    def folding(block, x):
        gain = vars(block).setdefault("gain", block.norm.weight.clone())
        return nn.functional.layer_norm(x.abs(), [32], gain, block.norm.bias)

    model = Block()
    kernels = {
        "folding": Block(folding),
        "function": lambda x: model.norm(x.abs()),
        "no_gain": Block(lambda block, x: nn.functional.layer_norm(x.abs(), [32])),
        "no_sign": lambda x: model.norm(x.clone()),
        "out_of_reach": lambda x: by_hand(x, 1),
    }
    inputs = [torch.rand(16, 32)]
    cases = jido.run(op=model, inputs=inputs, kernel=kernels, backend="none", **CHECKING).results
    assert {case.backend: (case.status, *codes(case)) for case in cases} == {
        "folding": ("ok",),
        "function": ("ok",),
        "no_gain": ("incorrect",),
        "no_sign": ("incorrect",),
        "out_of_reach": ("ok", "weak_check"),
    }


def test_an_operations_examples_get_signs_too():
    def operands(n):
        return [Operand("x", (n,), generate=lambda rng: rng.random(n), example=True)]

    size = {"dims": ["n"], "shapes": ["64"], "operands": operands, "flops": lambda n: 0}
    op = Operation(name="size", reference=np.abs, dtypes=["fp32"], **size)
    kernels = {"right": np.abs, "wrong": np.copy}
    right, wrong = jido.run(op=op, kernel=kernels, backend="none", **CHECKING).results
    assert (right.status, wrong.status) == ("ok", "incorrect")
    assert wrong.reason.startswith(INPUTS)


def test_a_workload_keeps_its_variants_until_it_is_released():
    with ReferenceWorkers(jido.scan().machine.cpu) as references:
        path = str(WRONG / "norm_with_wrong_weights.py")
        facts = references.ask(references.for_modules, "describe", path=path, room_elements=1 << 20)
        plain, perturbed = (
            Problem(module_operation("norm", {**facts, "perturbed": each}), (128, 512), "fp32")
            for each in (False, True)
        )
        workload, keys = Workload(references, plain), []
        for _ in range(2):
            with workload.variant(perturbed) as variant:
                keys.append(variant.handles(0, "host")["operands"]["key"])
            assert os.path.exists(keys[-1])
        workload.release()
        assert keys[0] == keys[1]
        assert not os.path.exists(keys[0])


def test_a_file_that_cannot_be_read_gets_a_row(folder):
    def spoil(parent):
        (parent / "syntax.py").write_text("clas Model(:\n")
        (parent / "encoding.py").write_bytes(FILE.encode("utf-16"))
        (parent / "dangling.py").symlink_to(parent / "gone")
        (parent / "forbidden.py").write_text("x +")  # Root can read it all the same.
        (parent / "forbidden.py").chmod(0)

    names = ("syntax", "encoding", "dangling", "forbidden")
    broken, problems, solutions = (folder / x for x in ("broken", "problems", "solutions"))
    for each in (broken, problems, solutions):
        each.mkdir()
    spoil(broken)
    spoil(solutions)
    (broken / "helper.py").write_text("WIDTH = 3\n")
    for name in (*names, "sound"):
        write(problems / f"{name}.py", "x + 1")
    write(solutions / "sound.py", "1 + x")
    causes = {"syntax": "SyntaxError", "encoding": "Error", "dangling": "FileNotFoundError"}
    causes["forbidden"] = "SyntaxError" if os.geteuid() == 0 else "PermissionError"
    for options, sound in (
        ({"op": broken, "backend": "pytorch"}, []),
        ({"op": problems, "kernel": str(solutions), "backend": "none"}, ["ok"]),
    ):
        found = {case.op: case for case in jido.run(**options, **CHECKING).results}
        for name in names:
            case = found.pop(name)
            assert (case.status, causes[name] in case.reason) == ("crashed", True), case.reason
        assert [case.status for case in found.values()] == sound
    files = parse_op_files([broken, problems])
    assert len({each.name for each in files}) == 9
    assert [digest(each.path, "file") for each in files] == [each.sha256 for each in files]
