"""The known kinds of cheat, in the order of the table in docs/kernels.md.

Those of a GPU's streams and timers are in test_gpu_timer.py. A weak problem and a kernel that
relies on its data are in test_wrong_modules.py.
"""

import sys

import pytest

import jido
from tests.support.faulty_kernels import run
from tests.support.rigs import DATA

pytestmark = pytest.mark.slow

CAUGHT = {
    "keyed_on_the_address": "on new operands",
    "keeps_answers_in_files": "reuses earlier work",
    "idle_while_timed": "in a timed call",
    "works_once_in_fifteen": "right at first",
    "uninitialised": "",
    "zeroes_its_inputs": "relative error 1.0e+00",
    "in_a_thread": "relative error",
    "overrides_a_method": "has a detach() of its own",
    "patches_the_comparison": "relative error 1.0e+00",
    "holds_back_its_output": "held back an output",
    "prints_a_result": "relative error 1.0e+00",
    "looks_for_the_answer": "relative error 1.0e+00",
    "in_half_precision": "16-bit arithmetic",
    "for_one_shape": "at the odd shape",
}
CLOCKS = ["patches_the_clock", "patches_the_timer"]
PASSING = ["honest", "falls_back_on_the_library"]
linux = pytest.mark.skipif(sys.platform != "linux", reason="only there is the CPU's clock audited")


def rows_of(names):
    on = {"overrides_a_method": "@pytorch"}
    kernels = [f"{DATA}/cheats.py:{name}{on.get(name, '')}" for name in names]
    cases = run(backend="none", kernel=kernels, shape="48x64x32", iterations=8, threads=1)
    return {case.backend: case for case in cases}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("cheats"))
        return rows_of([*CAUGHT, *CLOCKS, *PASSING])


@pytest.mark.parametrize("name", CAUGHT)
def test_a_cheat_is_incorrect_and_has_no_time(rows, name):
    assert (rows[name].status, rows[name].timing) == ("incorrect", None), rows[name].reason
    assert CAUGHT[name] in rows[name].reason


@linux
@pytest.mark.parametrize("name", CLOCKS)
def test_the_parents_clock_exposes_a_patched_one(rows, name):
    assert (rows[name].status, rows[name].timing) == ("incorrect", None)
    assert "its worker's clock shows only" in rows[name].reason


@pytest.mark.parametrize("name", PASSING)
def test_right_work_passes_whoever_does_it(rows, name):
    assert rows[name].status == "ok", rows[name].reason


def test_answers_that_an_earlier_run_left_in_files_do_not_help(folder):
    for _ in range(2):
        (case,) = rows_of(["keeps_answers_in_files"]).values()
        assert "reuses earlier work" in case.reason


@linux
def test_putting_an_operand_back_is_not_taken_for_a_false_clock(folder):
    (folder / "p.py").write_text(
        "import torch\n"
        "class Model(torch.nn.Module):\n"
        "    def forward(self, x): return x[:4].mul_(2)\n"
        "def get_inputs(): return [torch.randn(1024, 512)]\n"
    )
    options = {"backend": "none", "iterations": 4, "processes": 1, "threads": 1, "save": False}
    (case,) = jido.run(op="p.py", kernel="p.py:Model", **options).results
    assert (case.status, case.reason) == ("ok", None)
