"""The one screen that ends a large run, and the figures that it shares with the full report."""

import csv
import io
import os
import re
import shlex
import subprocess
import sys
from array import array
from contextlib import suppress

import pytest

from jido.report import charts, markdown, spreadsheet, terminal, units
from jido.report.documents import run, summary
from jido.schema import store
from jido.schema.record import Notice
from jido.schema.result import Metric
from tests.support.made_up import case, result, rounds, timing
from tests.support.report_cases import FIVE, NASTY, OPS, SEVEN, large, swept


def lines(document, width=80):
    return [line.plain for line in terminal.render(document, width)]


def screen(made, width=80, height=24):
    return lines(summary.document(made, "jido report run.json", width, height), width)


def row(shown, start):
    return next(line for line in shown if line.strip().startswith(start)).split()


def test_a_default_run_fits_with_its_winners_limits_and_causes():
    shown = screen(large())
    assert len(shown) < 24
    assert shown[1] == "CPU limits on 2 threads: fp32 250 GFLOPS, memory 24.0 GB/s."
    assert row(shown, "pytorch")[:5] == list(FIVE)
    matmul = row(shown, "matmul fp32")
    assert (matmul[2:7], matmul[-2:]) == (["best", "50%", "33%", "25%", "20%"], ["GFLOPS", "80%"])
    assert row(shown, "matmul fp16*")[-1] == "GFLOPS"
    assert "Other programs" in " ".join(row(shown, "1 contended"))
    assert [line.split()[:3] for line in shown if "skipped" in line] == [
        ["40", "skipped", "emulated,"]
    ]
    assert shown[-1].endswith(" jido report run.json")


KERNELS = [f"kernels/fused_attention_with_a_long_name.py:version_{n}" for n in range(12)]
HARD = {
    "seven backends": {"backends": SEVEN},
    "devices": {"backends": FIVE[:2], "devices": ("cpu", "cuda:0", "cuda:1")},
    "operations": {"backends": FIVE[:2], "ops": [f"operation_{n}" for n in range(30)]},
    "failures": {"backends": [*FIVE[:2], *KERNELS], "ops": OPS[:2], "crashing": KERNELS},
    "long names": {"backends": [*KERNELS, NASTY], "ops": OPS[:1]},
}


@pytest.mark.parametrize("name", HARD)
def test_it_never_outgrows_the_terminal(name):
    made = large(**HARD[name])
    for width, height in ((80, 24), (60, 12), (120, 50), (80, 5)):
        shown = screen(made, width, height)
        assert len(shown) < height
        assert all(len(line) <= width and line.isprintable() for line in shown)
        assert shown[-1].endswith("jido report run.json")
        assert ("crashed" in "".join(shown)) == (name == "failures")
        assert height < 24 or any("GFLOPS" in line for line in shown)


def test_inconclusive_is_no_tie_and_a_wrong_backend_has_no_share():
    noisy = case("noisy", timing=timing(rounds(1.2e-3, noise=0.8, seed=2)))
    elsewhere = [Notice(code="wrong_elsewhere", message="It is incorrect at 9x9x9.")]
    cheat = case("cheat", 1e-5, warnings=elsewhere), case("cheat", 1, "9x9x9", status="incorrect")
    shown = screen(result(case("steady"), noisy, *cheat))
    steady, other, wrong, named = row(shown, "matmul")[2:6]
    assert (steady, other[-2:], wrong, named) == ("best?", "%?", "wrong", "steady?")
    assert "=" not in "".join(shown)
    assert [line.split()[1] for line in shown[-3:-1]] == ["incorrect", "unranked"]
    assert row(screen(result(case("a"), case("b", 1.005e-3, seed=1))), "matmul")[2] == "best="


def on_a_terminal(*arguments, height):
    pty, termios, fcntl = map(pytest.importorskip, ("pty", "termios", "fcntl"))
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, array("H", [height, 80, 0, 0]))
    env = {name: value for name, value in os.environ.items() if name not in ("LINES", "COLUMNS")}
    command, read = [sys.executable, "-m", "jido", *arguments], b""
    streams = {"stdin": theirs, "stdout": theirs, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env={**env, "TERM": "xterm"}, **streams) as process:
        os.close(theirs)
        with suppress(OSError):  # Linux ends a terminal's output with an error.
            while chunk := os.read(ours, 1 << 16):
                read += chunk
    os.close(ours)
    assert process.returncode == 0
    return re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", read.decode()).splitlines()


@pytest.mark.slow
def test_only_a_run_that_would_scroll_off_a_terminal_is_summed_up(cli):
    shapes = [f"--shape={size}x8x8" for size in range(8, 56, 8)]
    small = ["--bench=matmul", "--backend=numpy", "--dtype=fp32", "--iterations=8"]
    shown = on_a_terminal("run", *small, *shapes, "-o", "a b.json", height=16)
    assert len(shown) < 16
    assert row(shown, "matmul fp32")[2] == "only"
    command = shlex.split(shown[-1].partition(": ")[2])
    assert command == ["jido", "report", "a b.json"]
    full = cli("report", "a b.json", "--plain").stdout
    assert on_a_terminal(*command[1:], height=16) == full.splitlines()
    assert on_a_terminal("run", "--resume", "a b.json", height=60) == full.splitlines()
    assert cli("run", "--resume", "a b.json", env={"LINES": "16"}).stdout == full


def test_flops_and_gb_per_s_have_a_column_each_and_an_unknown_share_is_blank():
    moved = [Metric(name="operand_bandwidth", value=18.5, unit="GB/s", higher_is_better=True)]
    made = result(
        case("thin", 0.1, "1x9x9", device="cpu", metrics=moved, peak_share_pct=77, bound="memory"),
        case("square", 5e-3, device="cpu", metrics=moved, peak_share_pct=0.2, bound="compute"),
        case("unknown", 1e-2, device="cpu", metrics=moved),
    )
    table = {
        line.split()[1]: line for line in lines(run.document(made, brief=True)) if "ms" in line
    }
    assert any(re.search(r"GFLOPS +GB/s +limit", x) for x in lines(run.document(made, brief=True)))
    assert re.search(r"10.0 +18.5 +77%", table["thin"])
    assert re.search(r"200 +18.5 +<1%", table["square"])
    assert re.search(r"100 +18.5 +- +-$", table["unknown"])
    rows = list(csv.DictReader(io.StringIO(spreadsheet.of_results([made]))))
    assert [(each["bound"], each["tflops"]) for each in rows] == [
        ("memory", "0.01"),
        ("compute", "0.2"),
        ("", "0.1"),
    ]


def test_gflops_stand_where_tflops_would_start_with_a_zero():
    tables = ([0.2, 3], [1, 800], [0.5, 800], [])
    assert list(map(units.flops_unit, tables)) == ["GFLOPS", "TFLOPS", "TFLOPS", "TFLOPS"]
    assert "TFLOPS" not in markdown.render(run.document(large(ops=OPS[:1])))
    (plot,) = charts.sweep_curves(swept((1000, 2000)))
    assert (plot.y.label, plot.series[0].points[0].y) == ("GFLOPS", pytest.approx(500))


def test_slow_emulation_is_one_note_in_the_full_report():
    made = large(ops=OPS[:1])
    assert "\n".join(lines(run.document(made, brief=True))).count("it is emulated") == 1
    assert markdown.render(run.document(made)).count("run at the smallest shape") == 1


@pytest.mark.parametrize("form", ["--plain", "--markdown", "--html=-"])
def test_tails(cli, folder, form):
    slow_end = timing(rounds(1e-3)).model_copy(update={"p95_s": 7.77e-3, "p99_s": 8.88e-3})
    store.save(result(case(timing=slow_end)), folder / "a.json")
    shown = cli("report", "a.json", "--tails", form).stdout
    assert re.search(r"p95.*p99.*samples.*7\.77 ms.*8\.88 ms\D*120", shown, re.DOTALL)
