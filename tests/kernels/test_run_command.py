import json
import statistics
import subprocess
import sys
import venv
from pathlib import Path

import jsonschema
import numpy as np
import pytest

import jido
from jido.backends import ON_CPU
from tests.support.rigs import DATA, ROOT

SMALL = ("--shape=64x64x64", "--dtype=fp32")
QUICK = (*SMALL, "--iterations=4", "--processes=1")


@pytest.mark.slow
def test_all_backends_are_found_interleaved_and_saved(cli, folder):
    done = cli(
        "run", "--bench=MatMul", "--cpu", "--shape=128x96x64", "--dtype=float32", "--iterations=24"
    )
    (path,) = folder.glob("jido-results/*/*")
    document = json.loads(path.read_text())
    jsonschema.validate(document, json.loads((ROOT / "docs/result.schema.json").read_text()))
    assert path.parent.name == document["machine"]["fingerprint"][:12]
    assert document["machine"] == json.loads(cli("info", "--json").stdout)["machine"]
    assert [case["backend"] for case in document["results"]] == list(ON_CPU)
    for position, case in enumerate(document["results"]):
        timing = case["timing"]
        samples = [sample for entry in timing["rounds"] for sample in entry["samples_s"]]
        assert len(samples) == 24
        assert {entry["process"] for entry in timing["rounds"]} == ({0, 1} if position < 5 else {0})
        assert timing["median_s"] == statistics.median(samples)
        assert timing["p99_s"] == pytest.approx(np.percentile(samples, 99))
        assert timing["trimmed_mean_s"] == pytest.approx(np.mean(sorted(samples)[2:-2]))
        assert case["tflops"] == pytest.approx(2 * 128 * 96 * 64 / timing["median_s"] / 1e12)
        assert case["speedup"]["baseline"] == "pytorch"
    assert done.stdout.index("Fastest") < done.stdout.index("speed-up")
    assert done.stdout == cli("report", path, "--plain").stdout
    assert json.loads(cli("report", path, "--json").stdout) == document


@pytest.mark.slow
def test_quiet_prints_no_table_and_the_adaptive_rule_batches_short_calls(cli):
    done = cli("run", "--shape=4x4x4", "--dtype=fp32", "--backend=numpy", "--quiet", "-o", "a.json")
    assert done.stdout == ""
    timing = jido.load("a.json").results[0].timing
    assert timing.calls_per_sample > 1
    assert len(timing.rounds) >= 4
    assert timing.yardstick_gflops > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--backend=pytroch"], "Did you mean pytorch? Choose from: numpy, pytorch"),
        (["--backend=vllm"], "no adapter"),
        (["--backend="], "--backend is empty"),
        (["--bench=matmull"], "matmul, attention, conv2d, mlp"),
        (["--dtype=int3"], "fp32, fp16, bf16"),
        (["--shape=512x512"], "matmul takes MxKxN"),
        (["--shape=0x4x4"], "above 0"),
        (["--shape=1x8x64x64"], "ambiguous"),
        (["--shape=900000x900000x900000"], "GiB of memory"),
        (["--bench=mlp", "--causal"], "attention only"),
        (["--threads=0"], "--threads must be a number from 1"),
        (["--budget=nan"], "--budget must be a number"),
        (["--iterations=2.5"], "whole number"),
        (["--stat=mode"], "median, trimmed-mean"),
        (["--backend=numpy", "--baseline=jax"], "Choose from: numpy."),
        (["-o", "absent/out.json"], "does not exist"),
        (["-o", "/dev/null"], "not an ordinary file"),
        (["-o", "/proc/out.json"], "cannot write"),
        (["--kernel=nothing"], "FILE.py:FUNC"),
        (["--kernel=absent.py:f"], "No such file"),
        ([f"--kernel={DATA}/kernels.py:right"], "which operation"),
        ([f"--kernel=numpy={DATA}/kernels.py:right"], "is taken"),
        ([f"--kernel={DATA}/kernels.py:rihgt", *SMALL, "--backend=none"], "It has: Path, right"),
        (["--env=new=/no/python"], "not a program"),
        (["--sweep=m=1..100000+1", "--sweep=n=1..100000+1"], "at most 100,000"),
        (["--backend=numpy", "--fail-on-slower"], "two things"),
        (["--nonsense"], "See jido run --help"),
    ],
)
def test_bad_requests_are_refused_before_any_timing(cli, folder, arguments, words):
    done = cli("run", *arguments, code=2)
    assert words in done.stderr
    assert len(done.stderr.splitlines()) <= 2
    assert done.stdout == ""
    assert not list(folder.rglob("*.json"))


def test_a_file_that_is_no_result_is_not_overwritten(cli, folder):
    (folder / "notes.txt").write_text("precious")
    assert "exists" in cli("run", "-o", "notes.txt", code=2).stderr
    assert (folder / "notes.txt").read_text() == "precious"


@pytest.mark.slow
def test_broken_frameworks_are_unavailable_with_their_errors(cli, folder):
    broken = {
        "torch": "raise ImportError('libtorch_cpu.so: cannot open shared object file')",
        "jax": "import os; os.abort()",
        "openvino": "raise OSError('no plug-in')",
        "onnxruntime": "raise SystemExit(3)",
        "tensorflow": "raise ImportError('DLL load failed')",
        "ggml": "raise OSError('libggml.so')",
    }
    (folder / "site").mkdir()
    for module, source in broken.items():
        (folder / "site" / f"{module}.py").write_text(source)
    env = {"PYTHONPATH": str(folder / "site")}
    done = cli("run", *QUICK, "-o", "a.json", env=env)
    assert "pytorch is unavailable: ImportError: libtorch_cpu.so" in done.stderr
    result = jido.load("a.json")
    backends = result.environment.backends
    assert [name for name in ON_CPU if backends[name].available] == ["numpy"]
    assert "SIGABRT" in backends["jax"].reason
    assert [(case.backend, case.speedup.baseline) for case in result.results] == [
        ("numpy", "numpy")
    ]
    assert "libtorch_cpu.so" in cli("run", *QUICK, "--backend=pytorch", env=env, code=1).stderr


@pytest.mark.slow
def test_no_framework_is_imported_by_the_parent_or_for_help():
    script = (
        "import sys, jido.cli.main\n"
        "assert not {'numpy', 'pydantic', 'rich'} & set(sys.modules)\n"
        "import jido\n"
        "jido.run(shape='8x8x8', backend='jax', check_only=True, save=False)\n"
        "assert not {'torch', 'jax', 'onnxruntime', 'openvino'} & set(sys.modules)\n"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.slow
def test_a_spent_budget_skips_the_rest(cli):
    cli("run", "--backend=numpy", "--budget=0.01", "-o", "a.json")
    cases = jido.load("a.json").results
    assert len(cases) == 36
    assert all(case.status == "skipped" and "--budget" in case.reason for case in cases)


@pytest.mark.slow
def test_resume_goes_on_where_the_budget_ran_out(cli):
    cli("run", *QUICK, "--backend=numpy", "--budget=0.01", "-o", "a.json")
    cli("run", "--resume=a.json", "--budget=60")
    assert [case.status for case in jido.load("a.json").results] == ["ok"]


@pytest.mark.slow
def test_an_unfinished_run_is_not_lost_to_a_new_one(cli, folder):
    cli("run", *QUICK, "--backend=numpy", "-o", "a.json")
    path = folder / "a.json"
    path.write_text(path.read_text().replace('"complete": true', '"complete": false'))
    earlier = jido.load(path)
    assert "a.unfinished.json" in cli("run", *QUICK, "--backend=numpy", "-o", path).stderr
    assert jido.load("a.unfinished.json").results == earlier.results


@pytest.mark.slow
def test_a_hopeless_case_is_foreseen_from_a_smaller_one(folder):
    shapes = ["128x128x128", "4096x4096x4096"]
    small, large = jido.run(shape=shapes, dtype="fp16", backend="numpy", iterations=2).results
    assert (small.status, large.status) == ("ok", "skipped")
    assert large.forecast_s == pytest.approx(small.timing.median_s * 32**3, rel=0.9)


@pytest.mark.slow
def test_a_hopeless_case_is_foreseen_even_when_it_is_the_only_one(folder):
    (case,) = jido.run(shape="4096x4096x4096", dtype="fp16", backend="numpy").results
    assert (case.status, "--timeout" in case.reason) == ("skipped", True)


@pytest.mark.slow
def test_the_live_gate(cli):
    paired = (*SMALL, "--backend=numpy", "--iterations=48", "--processes=2", "--fail-on-slower")
    kernels = [f"--kernel={DATA}/kernels.py:{name}" for name in ("once", "thrice")]
    failed = cli("run", *paired, *kernels, "--baseline=once", code=3)
    assert "thrice/custom/cpu is slower" in failed.stderr
    assert "faster" in cli("run", *paired, *kernels, "--baseline=thrice").stdout
    lost = [*kernels, f"--kernel={DATA}/kernels.py:declines", "--baseline=thrice"]
    assert "disqualified: it ran none of its cases" in cli("run", *paired, *lost, code=3).stderr
    wrong = cli("run", *paired, f"--kernel={DATA}/kernels.py:zeros", code=3)
    assert "zeros/custom/cpu is incorrect" in wrong.stderr


@pytest.mark.slow
def test_another_interpreter_uses_its_own_numpy(cli, folder):
    venv.create("other", symlinks=True)
    (site,) = folder.glob("other/lib/*/site-packages")
    bare = cli("run", *QUICK, "--backend=numpy", "--env=new=other/bin/python", code=1)
    assert "No module named 'numpy'" in bare.stderr
    for part in Path(np.__file__).parent.parent.glob("numpy*"):
        (site / part.name).symlink_to(part)
    (site / "mark.pth").write_text("import numpy; numpy.__version__ = '9.9'; print('a banner')\n")
    cli("run", *QUICK, "--backend=numpy", "--env=new=other/bin/python", "-o", "a.json")
    result = jido.load("a.json")
    assert result.environment.envs["new"].backends["numpy"].version == "9.9"
    assert result.environment.backends["numpy"].version == np.__version__
    rows = [(case.backend, case.env, case.speedup.baseline) for case in result.results]
    assert rows == [("numpy", None, "numpy"), ("numpy", "new", "numpy")]


def test_a_check_that_could_not_be_made_does_not_pass(cli, folder):
    (folder / "k.py").write_text("def f(a, b):\n    raise NotImplementedError\n")
    options = ("run", "--bench=matmul", *SMALL, "--backend=numpy", "--kernel=k.py:f")
    done = cli(*options, "--check-only", code=2)
    assert "1 ok, 1 disqualified" in done.stdout
    assert "1 case could not be checked" in done.stderr
    cli(*options, "--iterations=4", "--processes=1")


@pytest.mark.slow
def test_the_example_operation(cli):
    example = ROOT / "examples" / "rmsnorm.py"
    cli("run", "--op", example, f"--kernel={example}:with_einsum", "--check-only", "-o", "a.json")
    cases = jido.load("a.json").results
    assert {case.op for case in cases} == {"rmsnorm"}
    assert {case.backend for case in cases if case.status == "ok"} == {
        "numpy",
        "pytorch",
        "jax",
        "with_einsum",
    }
    assert all(case.timing is None for case in cases)
    cli(
        "run",
        "--op",
        example,
        "--backend=numpy",
        "--sweep=rows=2,4",
        "--iterations=3",
        "-o",
        "a.json",
    )
    timed = [case for case in jido.load("a.json").results if case.timing]
    assert {case.shape for case in timed} == {"2x1024", "4x1024"}


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("RMSNORM = Operation", "RMSNORM = dict", "declares no"),
        ('name="rmsnorm"', 'name="rms norm"', "not a plain word"),
        ('"64x1024"', '"64"', "ROWSxWIDTH"),
        ("return x / np.sqrt", "return y / np.sqrt", "NameError"),
        ('"pytorch": on', '"torc": on', "unknown backend"),
    ],
)
def test_a_faulty_operation_file_is_refused(folder, old, new, words):
    (folder / "op.py").write_text((ROOT / "examples/rmsnorm.py").read_text().replace(old, new))
    with pytest.raises(jido.UsageError, match=words):
        jido.run(op="op.py")


@pytest.mark.slow
def test_a_thread_sweep_is_part_of_each_cases_identity(folder):
    result = jido.run(
        shape="8x8x8", dtype="fp32", backend="numpy", sweep="threads=1,2", iterations=2
    )
    assert [case.threads for case in result.results] == [1, 2]
    assert result.results[1].case_id == "matmul.v1/8x8x8/threads=2/fp32/numpy/eager/cpu"
    assert jido.load(result.path) == result


def test_dry_run_lists_the_cases_and_writes_nothing(cli, folder):
    done = cli("run", "--suite", ROOT / "examples/llm.toml", "--backend=numpy", "--dry-run")
    *ids, summary = done.stdout.splitlines()
    assert "attention.v1/1x16x512x64/causal=true/kv_heads=4/queries=1/bf16/numpy/eager/cpu" in ids
    assert summary.startswith("10 cases, expected to take")
    assert not list(folder.iterdir())


@pytest.mark.parametrize("command", [("run", "--backend=numpy"), ("qualify", "--cpu")])
def test_a_dry_run_refuses_an_output_that_cannot_be_written(cli, folder, command):
    assert "does not exist" in cli(*command, "--dry-run", "-o", "no/result.json", code=2).stderr
    cli(*command, "--dry-run", "-o", "result.json")
    assert not list(folder.iterdir())
