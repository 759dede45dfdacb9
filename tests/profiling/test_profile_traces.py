"""`jido profile` on saved traces, and the work that it reads from their operators."""

import gzip
import json

import pytest

import jido
from jido.errors import UsageError
from jido.profiling import trace_file
from jido.profiling.pytorch_work import of_pytorch
from jido.report import terminal
from jido.report.documents import comparison, run

MM = {"Input Dims": [[4096, 4096], [4096, 4096]], "Input type": ["c10::BFloat16"] * 2}
SMALL = {"Input Dims": [[8, 16], [16, 4]], "Input type": ["float"] * 2}


def event(name, start, length, cat="cpu_op", tid=1, **args):
    return {
        "ph": "X",
        "cat": cat,
        "name": name,
        "pid": 1,
        "tid": tid,
        "ts": start,
        "dur": length,
        "args": args,
    }


def saved(folder, events, name="t.json", **head):
    (folder / name).write_text(json.dumps({**head, "traceEvents": events}))
    return name


def rows(name):
    return {row.op: row for row in jido.profile(name, save=False).profile.operators}


def text_of(document):
    return " ".join(" ".join(line.plain for line in terminal.render(document, 120)).split())


def test_nested_operators_count_once_and_the_gaps_are_a_row(folder):
    x = {"Input Dims": [[2, 4, 16], [4, 16], [4]], "Input type": ["float"] * 3}
    events = [
        event("aten::linear", 0, 100, **x),
        event("aten::t", 1, 5),
        event(
            "aten::addmm",
            10,
            80,
            **{"Input Dims": [[4], [8, 16], [16, 4]], "Input type": ["float"] * 3},
        ),
        event("aten::einsum", 150, 50),
        event("aten::linear", 160, 30, **x),
        event("aten::reshape", 200, 10),
        event("aten::contiguous", 210, 40),
        event("aten::clone", 211, 38),
        event("aten::copy_", 212, 30, **{"Input Dims": [[8], [8]], "Input type": ["float"] * 2}),
    ]
    found = rows(saved(folder, events))
    assert {op: round(row.time_s * 1e6) for op, row in found.items()} == {
        "matmul": 130, "einsum": 20, "views": 10, "copy": 40, "outside operators": 50
    }  # fmt: skip
    product = found["matmul"]
    assert (product.shape, product.calls, product.flops) == ("8x16x4", 2, 2 * 2 * 8 * 16 * 4)
    assert (found["einsum"].flops, found["einsum"].not_replayed) == (
        None,
        "jido has no such operation",
    )
    assert sum(row.share for row in found.values()) == pytest.approx(1)
    assert (product.peak_share_pct, product.best_backend) == (None, None)  # Another machine's.


def test_a_gpus_times_are_those_of_its_kernels_in_one_step(folder):
    events = []
    for step in range(3):
        at = 10_000 * step
        events += [
            event(f"ProfilerStep#{step}", at, 1000, "user_annotation"),
            event(f"ProfilerStep#{step}", at, 900, "gpu_user_annotation", 7),
            event("autograd::engine::evaluate_function: MmBackward0", at + 5, 40, tid=2),
            event("aten::mm", at + 10, 20, tid=2, **MM),
            event("cudaLaunchKernel", at + 15, 5, "cuda_runtime", 2, correlation=2 * step),
            event("sm90_gemm", at + 100, 200, "kernel", 7, correlation=2 * step, device=1),
            event("cudaGraphLaunch", at + 50, 5, "cuda_runtime", correlation=2 * step + 1),
            event(
                "void fused<float>(int)",
                at + 300,
                300,
                "kernel",
                7,
                correlation=2 * step + 1,
                device=1,
            ),
        ]
    gpus = [
        {"id": n, "name": name, "totalGlobalMem": 1}
        for n, name in enumerate(["T4", "NVIDIA H100 80GB HBM3"])
    ]
    found = rows(saved(folder, events, deviceProperties=gpus))
    assert {op: round(row.time_s * 1e6) for op, row in found.items()} == {
        "matmul": 200, "fused": 300, "outside operators": 500
    }  # fmt: skip
    product = found["matmul"]
    assert (product.calls, product.dtype, product.bound) == (1, "bf16", "compute")
    assert product.peak_share_pct == pytest.approx(100 * 2 * 4096**3 / 200e-6 / 989e12, rel=0.01)


@pytest.mark.parametrize("form", ["gzip", "bom", "list", "unescaped"])
def test_a_trace_reads_alike_however_it_was_saved(folder, form):
    events = [event("aten::mm", 0, 30, **SMALL), event("NAME", 0, 1, "python_function")]
    content = json.dumps(events if form == "list" else {"traceEvents": events}, indent=1).encode()
    changed = {
        "gzip": gzip.compress(content),
        "bom": b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n"),
        "unescaped": content.replace(b"NAME", b"a\x01\xff\tb"),
    }
    (folder / "T.JSON").write_bytes(changed.get(form, content))
    assert rows("T.JSON")["matmul"].time_s == pytest.approx(30e-6)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json.dumps([event("cudaLaunchKernel", 0, 3, "cuda_runtime")]), "no times of kernels"),
        ('[{"ph": "X"}, {"ph": X}, {"ph": "X"}]', "not a whole trace"),
        (json.dumps({"traceEvents": [event("aten::mm", 0, 3, **SMALL)]})[:-9], "not a whole trace"),
        (json.dumps({"traceEvents": [{"ph": "X", "ts": "soon", "dur": 1}]}), "not a profiler's"),
        ('{"format": "jido"}', "a result of jido"),
        ("{}", "has no operators"),
        ("", "not a whole trace"),
    ],
)
def test_a_bad_trace_names_the_cause(folder, content, cause):
    (folder / "t.json").write_text(content)
    with pytest.raises(UsageError, match=cause):
        jido.profile("t.json", save=False)


def test_a_trace_that_unpacks_past_the_limit_is_refused(folder, monkeypatch):
    monkeypatch.setattr(trace_file, "MAX_BYTES", 1 << 20)
    (folder / "t.json.gz").write_bytes(gzip.compress(b'{"traceEvents": [' + b" " * (2 << 20)))
    with pytest.raises(UsageError, match="over the limit"):
        jido.profile("t.json.gz", save=False)


def test_a_convolution_without_its_recorded_stride_has_no_flops():
    args = {"Input Dims": [[1, 3, 224, 224], [64, 3, 7, 7]], "Input type": ["float"] * 2}
    assert of_pytorch("aten::conv2d", args).flops is None
    known = of_pytorch(
        "aten::conv2d", {**args, "Concrete Inputs": ["", "", "", "[2, 2]", "[3, 3]", "[1, 1]", "1"]}
    )
    assert (known.shape, known.params) == ("1x3x224x224x64x7", (("nchw", True), ("stride", 2)))
    assert known.flops == 2 * 64 * 112 * 112 * 3 * 49


def test_two_profiles_name_the_operator_that_changed(folder):
    def profile(name, relu_us):
        events = []
        for step in range(5):
            at, relu = 1000 * step, {"Input Dims": [[64]], "Input type": ["float"]}
            events += [
                event(f"ProfilerStep#{step}", at, 300 + relu_us, "user_annotation"),
                event("aten::mm", at + 1, 200 + step + relu_us / 20, **SMALL),
                event("aten::relu", at + 280, relu_us, **relu),
            ]
        return jido.profile(saved(folder, events, name), save=False)

    found = jido.compare(profile("a.json", 20), profile("b.json", 220))
    assert [(each.op, each.verdict) for each in found.operators[:2]] == [
        ("relu", "slower"),
        ("matmul", "inconclusive"),
    ]
    assert "Clearly slower, by 200 µs in all: relu 64." in text_of(comparison.document(found))


def test_names_from_a_trace_stay_text(cli, folder):
    name = "my::<script>\x1b[2J"
    saved(folder, [event(name, 0, 30, **SMALL), event("aten::mm", 40, 9, **SMALL)], "a\nb = 1.json")
    assert "\x1b[2J" not in cli("profile", "a\nb = 1.json", "-o", "p.json", "--write=s.toml").stdout
    assert "my::<script>" not in cli("report", "p.json", "--html=-").stdout
    assert "\nb = 1" not in (folder / "s.toml").read_text()
    assert "from another machine" in text_of(run.document(jido.load("p.json")))


def test_a_suite_is_replaced_only_until_it_is_edited(cli, folder):
    saved(folder, [event("aten::mm", 40, 9, **SMALL)], "t.json")
    for _ in range(2):
        cli("profile", "t.json", "--write=s.toml")
    suite = folder / "s.toml"
    written = suite.read_text()
    for edited in (written.replace("count = 1", "count = 2"), written + "# Mine.\n"):
        suite.write_text(edited)
        assert "your own work" in cli("profile", "t.json", "--write=s.toml", code=2).stderr
        assert suite.read_text() == edited
