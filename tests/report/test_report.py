import pytest
from hypothesis import given
from hypothesis import strategies as st

from jido.report import terminal, units
from jido.report.documents.run import document, fastest_by_work
from jido.schema import store
from jido.schema.result import Speedup
from tests.support.made_up import case, result
from tests.support.report_cases import models


def render(found, width):
    return terminal.render(document(found, brief=True), width)


def text(found, width=80):
    return "\n".join(line.plain for line in render(found, width))


def test_only_native_ok_rows_are_ranked():
    rows = [
        case("a", 1e-4, dtype="fp16", emulated=True, compute_dtype="fp32"),
        case("b", 2e-3, dtype="fp16"),
        case("c", dtype="fp16", status="incorrect"),
        case("d", 1e-4, dtype="bf16", emulated=True, compute_dtype="fp32"),
    ]
    fp16, bf16 = fastest_by_work(result(*rows)).values()
    assert (fp16.first, fp16.behind, fp16.own[0].case.emulated) == ("b", {}, False)
    assert (bf16.first, bf16.own[0].case.emulated) == ("d", True)


@pytest.mark.parametrize("emulated", [False, True])
def test_the_star_is_explained_only_where_something_is_emulated(emulated):
    sections = document(result(case("a"), case("b"), case("c", emulated=emulated))).sections
    (heat_map,) = (each for each in sections if each.title == "Backend by operation")
    assert ("* is emulated" in heat_map.blocks[-1].text) == emulated


def test_a_close_one_and_one_that_is_faster_at_some_shape_are_named():
    assert "same: b" in text(result(case("a"), case("b", 1.005e-3, seed=1)))
    rows = [case("a"), case("b", 3e-3), case("a", 2e-3, "9x9x9"), case("b", shape="9x9x9")]
    assert "faster at some shapes: b" in text(result(*rows))


def test_a_narrow_terminal_leaves_out_the_columns_that_are_least_needed():
    slower = Speedup(ratio=0.5, ci95=(0.45, 0.55), verdict="slower", baseline="a")
    rows = [case("a"), case("onnxruntime", 2e-3, speedup=slower, peak_memory_bytes=3 << 19)]
    wide, narrow = text(result(*rows), 160), text(result(*rows), 72)
    assert ("0.45 to 0.55" in wide, "0.45 to 0.55" in narrow) == (True, False)
    assert ("1.50 MiB" in narrow, "slower" in narrow) == (True, False)
    named = text(result(*rows, baseline="a"), 72)
    assert ("1.50 MiB" in named, "slower" in named) == (False, True)


def test_a_generation_that_failed_is_not_shown_as_its_prompt_that_did_not():
    made = models()
    made.results[1] = made.results[1].model_copy(update={"status": "timeout", "timing": None})
    assert "small.gguf  1.00 GiB  timeout" in text(made)


@pytest.mark.slow
@pytest.mark.parametrize(("ratio", "code"), [(1.1, 32), (1.09, 33), (0.9, 33), (0.89, 31)])
def test_speedup_colours(cli, folder, ratio, code):
    speedup = Speedup(ratio=ratio, ci95=None, verdict="same")
    store.save(result(case(speedup=speedup)), folder / "a.json")
    terminal = {"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": ""}
    assert f"\x1b[1;{code}m{ratio:.2f}x" in cli("report", "a.json", env=terminal).stdout
    assert "\x1b" not in cli("report", "a.json", "--plain", env=terminal).stdout


@given(st.text(max_size=60), st.text(max_size=300))
def test_any_name_and_reason_fit_and_stay_text(name, reason):
    rows = [case(name, time_s=123.456), case(name, status="out_of_memory", reason=reason)]
    for line in render(result(*rows), 80):
        assert len(line.plain) <= 80
        assert line.plain.isprintable()


def test_units():
    shown = [units.duration(s) for s in (9.996e-4, 1.234e-5, 4e-8, 12.0)]
    assert shown == ["1.00 ms", "12.3 µs", "40.0 ns", "12.0 s"]
    assert [units.ratio(r) for r in (0.0088, 0.5, 9.999, 168.4)] == [
        "0.0088x",
        "0.50x",
        "10.0x",
        "168x",
    ]
    assert [units.size(n) for n in (None, 3 << 19, 24 << 30)] == ["-", "1.50 MiB", "24.0 GiB"]
