"""Logs of nvbandwidth, nccl-tests, mamf-finder and the kernel: reading them, and judging them."""

import json
import re
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jido.analysis.health.normal import judge
from jido.hardware.formats import kernel_log
from jido.hardware.formats.values import Malformed
from jido.hardware.inspect import inspect_file, inspect_text
from jido.report.inspection import render
from tests.support.rigs import CAPTURES, DATA

LOGS = sorted((DATA / "logs").iterdir())
BANDWIDTH, BANDWIDTH_JSON, NCCL, MAMF, DMESG = (
    (DATA / "logs" / name).read_text()
    for name in (
        "nvbandwidth.txt",
        "nvbandwidth.json",
        "nccl-tests.txt",
        "mamf-finder.txt",
        "dmesg.txt",
    )
)


def judged(text):
    found = inspect_text(text)
    found.findings += judge(found)
    return found


def codes(found):
    return [finding.code for finding in found.findings]


def said(found, code):
    (message,) = (finding.message for finding in found.findings if finding.code == code)
    return message


def without(pattern, text):
    return "\n".join(line for line in text.splitlines() if not re.search(pattern, line))


def test_the_command(cli):
    entries = json.loads(cli("inspect", *LOGS, "--json").stdout)
    assert {e["tool"]: [f["code"] for f in e["findings"]] for e in entries} == {
        "dmesg": ["fatal_xid", "xid", "xid"],
        "mamf-finder": ["normal"],
        "nccl-tests": ["normal"],
        "nvbandwidth": ["normal"] * 3,
    }
    assert "rack7" not in json.dumps(entries)
    text = cli("inspect", *LOGS).stdout
    assert "4 x NVIDIA H200" in text
    assert max(len(line) for line in text.splitlines() if "/logs/" not in line) <= 80


def test_text_from_a_log_stays_text():
    found = judged(MAMF.replace("NVIDIA H200", "[red]GPU\x1b]0;title\a"))
    shown = "\n".join(line.plain for line in render([found], 80))
    assert "[red]GPU?]0;title?" in shown
    assert "\x1b" not in shown


def test_nvbandwidth_figures_are_as_printed():
    found = inspect_text(BANDWIDTH)
    cells = {(m.name, m.device, m.peer, m.part): (m.value, m.unit) for m in found.measurements}
    assert len(cells) == len(found.measurements) == 4 + 12 + 36 + 12 + 4
    assert cells["device_local_copy", "cuda:2", None, None] == (2090.3, "GB/s")
    assert cells["device_to_device_memcpy_read_ce", "cuda:1", "cuda:3", None] == (381.3, "GB/s")
    assert cells["device_to_device_latency_sm", "cuda:0", "cuda:1", None] == (800.1, "ns")
    both = "device_to_device_bidirectional_memcpy_read_ce"
    assert cells[both, "cuda:0", "cuda:1", "total"] == (730.2, "GB/s")
    assert found.facts == {"failed": False, "statuses": {"Passed": 5, "Waived": 1}}
    assert inspect_text(BANDWIDTH.replace(" N/A", "0.00")) == found


@pytest.mark.parametrize(
    ("old", "new", "code", "words"),
    [
        ("2090.30", "1500.00", "below_normal", "cuda:2, 3000 GB/s (twice"),
        ("2090.30", "3000.00", "implausible", "hardware's 4896 GB/s"),
        (
            "54.20",
            "13.00",
            "below_normal",
            "host on cuda:1, 13 GB/s, against about 53 GB/s on PCIe 5.0 x16",
        ),
        ("54.20", "94.20", "implausible", "hardware's 64 GB/s"),
        ("381.30", "190.00", "below_normal", "cuda:1 with cuda:3, 190 GB/s"),
        ("730.20", "400.00", "below_normal", "on the others in this log"),
    ],
)
def test_one_odd_copy_is_named(old, new, code, words):
    found = judged(BANDWIDTH.replace(old, new))
    assert words in said(found, code)
    assert codes(found).count("normal") == 2


def pairs(count, rate, model=None):
    lines = [f"Device {gpu}: {model} (00000000:0{gpu}:00)" for gpu in range(count) if model]
    lines += ["Running device_to_device_memcpy_read_ce.", "GPU(row) GPU(column) (GB/s)"]
    lines.append(" ".join(map(str, range(count))))
    for row in range(count):
        cells = ("N/A" if row == peer else f"{rate(row, peer):.2f}" for peer in range(count))
        lines.append(f"{row} {' '.join(cells)}")
    return judged("\n".join(lines))


def test_siblings_show_a_slow_gpu_of_any_model():
    found = pairs(8, lambda *gpus: 150 if 5 in gpus else 270)
    assert "cuda:5 with 7 of its peers, 150 GB/s, against 270" in said(found, "below_normal")


def test_a_boards_wiring_is_no_fault():
    assert codes(pairs(8, lambda a, b: 48 if (a + b) % 2 else 24)) == ["not_judged"]
    assert "without NVSwitch" in said(pairs(4, lambda *_: 132, "NVIDIA H200"), "not_judged")
    assert codes(pairs(8, lambda *_: 132, "NVIDIA H200")) == ["below_normal"]


def test_a_slice_is_not_held_to_the_whole():
    found = judged(BANDWIDTH_JSON.replace("NVIDIA L4", "NVIDIA H200 MIG 1g.18gb"))
    assert set(codes(found)) == {"not_judged"}
    assert "slice" in found.findings[0].message
    assert "slice" in said(judged(MAMF.replace("count=132", "count=60")), "not_judged")


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (BANDWIDTH_JSON, []),
        (BANDWIDTH_JSON.replace("Waived", "Not Found"), ["tool_failed"]),
        (BANDWIDTH_JSON.replace('"Waived"', '"Passed", "error": "no memory"'), ["tool_failed"]),
        (BANDWIDTH + "ERROR: Testcase x not found!", ["tool_failed"]),
        (
            BANDWIDTH + "Running x.\nASSERT in expression h_errorFlag == 0 in void f() : a.cpp:1",
            ["wrong_values", "tool_failed"],
        ),
        (BANDWIDTH + "Running x.\nWaived: no peers", []),
        (BANDWIDTH + "Running x.", ["cut_short"]),
        (BANDWIDTH * 2, ["several_runs"]),
        (BANDWIDTH_JSON * 2, ["several_runs"]),
        (BANDWIDTH + NCCL, ["several_runs"]),
    ],
)
def test_how_nvbandwidth_ended(text, wanted):
    found = inspect_text(text)
    assert (codes(found), found.facts["failed"]) == (wanted, "tool_failed" in wanted)
    assert found.measurements


def test_a_matrix_without_its_name_is_not_given_to_the_test_before():
    assert inspect_text(without("Running device_local_copy", BANDWIDTH)) == inspect_text(BANDWIDTH)
    found = inspect_text(without("device_local_copy", BANDWIDTH))
    assert found.measurements == inspect_text(BANDWIDTH).measurements[:-4]
    assert codes(found) == ["cut_short"]


def test_nccl_gives_out_of_place_busbw_by_size():
    found = judged(NCCL)
    assert [(m.name, m.size, m.value) for m in found.measurements] == [
        ("busbw", 1 << 24, 210),
        ("busbw", 1 << 27, 385),
        ("busbw", 1 << 30, 455),
        ("busbw", 1 << 33, 476),
    ]
    assert "476 GB/s at the largest size, against 473.1" in said(found, "normal")


def sweep(algbw, ranks=8, factor=1.75, columns="sum -1", checks=("0", "0"), size=1 << 33):
    lines = ["# nThread 1 nGpus 1"]
    lines += [f"# Rank {r} Pid 1 on a device {r} [0x00] NVIDIA H200" for r in range(ranks)]
    halves = (f"100.0 {algbw:.2f} {algbw * factor:.2f} {check}" for check in checks)
    lines += [f"{size} 1 float {columns} {' '.join(halves)}", "# Out of bounds values : 0 OK"]
    return judged("\n".join(lines))


@pytest.mark.parametrize(
    ("options", "collective"),
    [
        ({}, "all_reduce"),
        ({"columns": "sum"}, "all_reduce"),
        ({"factor": 0.875}, "reduce_scatter"),
        ({"factor": 0.875, "columns": ""}, "all_gather or alltoall"),
        ({"factor": 1, "columns": "none 0"}, "broadcast"),
        ({"factor": 1, "columns": "sum 0", "ranks": 2}, "reduce"),
        ({"factor": 1, "ranks": 2}, "all_reduce"),
        ({"factor": 1, "ranks": 2, "checks": ("0", "N/A")}, "all_reduce or sendrecv"),
        ({"factor": 1.875}, None),
    ],
)
def test_an_unnamed_collective_is_inferred(options, collective):
    found = sweep(280, **options)
    assert found.facts["collective"] == collective
    unmeasured = ("broadcast", "reduce", "all_reduce or sendrecv", None)
    assert ("not_judged" in codes(found)) == (collective in unmeasured)


@pytest.mark.parametrize(
    ("found", "code", "words"),
    [
        (lambda: sweep(60), "below_normal", "dead links"),
        (lambda: sweep(210), "below_normal", "NVLS"),
        (lambda: sweep(600), "implausible", "788 GB/s"),
        (lambda: sweep(60, size=1 << 20), "not_judged", "under 16 MiB"),
        (lambda: sweep(900, ranks=1, factor=0), "not_judged", "not applicable"),
        (lambda: sweep(270, checks=("0", "1.04858e+06")), "wrong_values", "8,589,934,592"),
        (lambda: sweep(270, checks=("N/A", "N/A")), "not_validated", "-c 1"),
        (lambda: judged(NCCL.replace(": 0 OK", ": 8 FAILED")), "not_judged", "were wrong"),
        (lambda: judged(NCCL.replace("rack7 device  7", "b device  7")), "not_judged", "2 nodes"),
        (lambda: judged(without("Rank  [4-7]", NCCL)), "not_judged", "does not list the ranks"),
        (lambda: judged(NCCL + NCCL), "several_runs", "2 runs"),
        (lambda: judged(NCCL + "a: Test NCCL failure x.cu:9 'bad'"), "tool_failed", "x.cu:9 bad"),
        (lambda: judged("bash: all_reduce_perf: command not found"), "tool_failed", "not start"),
    ],
)
def test_nccl_findings(found, code, words):
    assert words in said(found(), code)


def test_an_old_rounding_error_is_not_a_wrong_value():
    old = NCCL.replace("#wrong", " error").replace("       0", "   2e-07")
    assert codes(judged(old)) == ["normal"]


@pytest.mark.parametrize(
    "change",
    [
        lambda row: f"{row}  2025-11-02 09:00:00",
        lambda row: row.replace("       0", "       0  1.00  2.00  3.00  4.00"),
        lambda row: row.replace("-1", "-1rack7:41:41 [0] NCCL INFO Failed\nx NCCL INFO y\n"),
    ],
)
def test_other_forms_of_a_row(change):
    text = re.sub(r"(?m)^.* float .*", lambda row: change(row[0]), NCCL)
    assert inspect_text(text) == inspect_text(NCCL)


def test_nccl_json_loses_its_environment():
    half = {"time": 31580.6, "alg_bw": 272, "bus_bw": 476, "nwrong": 0}
    row = {"size": 1 << 33, "type": "float", "redop": "sum", "root": "    -1"}
    gpu = {"hostname": "a", "device_hex": "0", "device_info": "NVIDIA H200"}
    document = {
        "args": ["./all_reduce_perf"],
        "env": ["TOKEN=srun: error: hunter2"],
        "nccl_version": 22705,
        "config": {
            "minimum_bytes": 8,
            "devices": [{"rank": rank, "device": rank, **gpu} for rank in range(8)],
        },
        "results": [{**row, "out_of_place": half, "in_place": half}],
        "out_of_bounds": {"count": 0},
    }
    found = judged(json.dumps(document))
    assert codes(found) == ["normal"]
    assert "hunter2" not in found.model_dump_json()


@pytest.mark.parametrize(
    ("text", "best"),
    [
        (
            MAMF,
            [
                ("mean", 770.5, "2048x12288x4096"),
                ("median", 771.5, "2048x12288x4096"),
                ("max", 790.5, "4096x14336x2048"),
            ],
        ),
        ("The best outcome was 250.1TFLOPS @ 1x2x3 (tried 9 shapes)", [("max", 250.1, "1x3x2")]),
        (
            "geomean: 1.0 TFLOPS @ 4x5x6 (MxNxK)\nmean: 2.0 TFLOPS @ 1x2x3 (MxNxK)",
            [("mean", 2, "1x3x2")],
        ),
        (
            "MAMF (max achievable,  boost burst): 830 TFLOPS @ 1x2x3 (MxNxK)  200W 1980MHz\n"
            "MSMF (max sustainable, saturated):   710 TFLOPS @ 4x5x6 (MxNxK)",
            [("mamf", 830, "1x3x2"), ("msmf", 710, "4x6x5")],
        ),
    ],
)
def test_mamf_summaries(text, best):
    assert [(m.name, m.value, m.shape) for m in inspect_text(text).measurements] == best


@pytest.mark.parametrize(
    ("changes", "code", "words"),
    [
        ({"771.5": "600.0"}, "below_normal", "600 TFLOPS (median), against 794.5"),
        ({"771.5": "1500.0"}, "implausible", "1500 TFLOPS"),
        ({"Tried 512": "Tried 3"}, "normal", "771.5"),
        ({"771.5": "600.0", "Tried 512": "Tried 3"}, "not_judged", "only 3 shapes"),
        ({"771.5": "200.0", "Tried 512": "Tried 3"}, "below_normal", "200 TFLOPS"),
        ({"771.5": "200.0", "x12288": "x64", "x16384": "x64"}, "not_judged", "too small"),
        ({"bfloat16": "float8_e4m3fn"}, "below_normal", "against 1453.4"),
        ({"** Dtype": ""}, "not_judged", "dtype"),
        ({"NVIDIA H200": "NVIDIA Z1"}, "not_judged", "no figure for NVIDIA Z1"),
        ({"TFLOPS @": ""}, "cut_short", "without a result"),
        (
            {"Tried": "Traceback (most recent call last):\ntorch.OutOfMemoryError: full\n"},
            "tool_failed",
            "OutOfMemoryError: full",
        ),
    ],
)
def test_mamf_findings(changes, code, words):
    text = MAMF
    for old, new in changes.items():
        text = text.replace(old, new)
    assert words in said(judged(text), code)


def test_xids():
    events = [(x.code, x.switch, x.pci_address, x.at, x.fatal) for x in kernel_log.xids(DMESG)]
    assert events == [
        (31, False, "0000:1a:00.0", "5100.250000", False),
        (48, False, "0001:2a:00.0", "7200.500000", True),
        (12028, True, "0000:c1:00.0", "7200.750000", False),
    ]
    assert inspect_text(NCCL + DMESG).xids == kernel_log.xids(DMESG)


@pytest.mark.parametrize(
    ("prefix", "at"),
    [
        ("[    5.000001]", "5.000001"),
        ("kern  :warn  : [5.000001]", "5.000001"),
        ("[Mon Mar  3 09:00:01 2025]", "Mon Mar  3 09:00:01 2025"),
        ("Mar 03 09:00:01 rack7 kernel:", "Mar 03 09:00:01"),
        ("Mar  3 09:00:01 rack7 kernel: [5.000001]", "Mar  3 09:00:01"),
        ("2025-03-03T09:00:01.500000+01:00 rack7 kernel:", "2025-03-03T09:00:01.500000+01:00"),
        ("2025-03-03T09:00:01,500000+01:00", "2025-03-03T09:00:01,500000+01:00"),
    ],
)
def test_forms_of_the_kernel_log(prefix, at):
    for address in ("PCI:0000:1A:00", "0000:1a:00", "PCI:0000:1a:00 GPU-I:01"):
        (event,) = inspect_text(f"{prefix} NVRM: Xid ({address}): 79, gone").xids
        assert (event.at, event.pci_address) == (at, "0000:1a:00.0")
    assert codes(inspect_text(f"{prefix} eth0: link up")) == ["no_xid"]


def test_classes_of_xid():
    fatal = [code for code in range(200) if kernel_log.classify(code).fatal]
    assert fatal == [46, 48, 62, 64, 74, 79, 95, 109, 119, 120, 140, 143]
    assert "docs.nvidia.com" in kernel_log.classify(999).advice
    assert kernel_log.classify(79, "00000000:1A:00.0").pci_address == "0000:1a:00.0"
    for mark, wanted in (("Fatal", True), ("Nonfatal", False), ("Non-Fatal", False)):
        (event,) = kernel_log.xids(f"NVRM: Xid (PCI:0000:1a:00): 149, NETIR {mark} XC0")
        assert (event.kind, event.fatal) == ("link", wanted)


def test_trouble_without_a_whole_xid_is_not_a_clean_log():
    assert codes(inspect_text("[1.000000] NVRM: Xid (PCI:0000:1a:00): 11")) == ["cut_short"]
    lost = inspect_text("[1.000000] NVRM: GPU 0000:1a:00.0: GPU has fallen off the bus.")
    assert "0000:1a:00.0" in said(lost, "gpu_lost")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("dmesg: read kernel buffer failed: Operation not permitted", "sudo"),
        (BANDWIDTH_JSON[:300], "cut short"),
        (BANDWIDTH_JSON.replace('"24.125"', '"24,125"'), "not a number"),
        (BANDWIDTH + BANDWIDTH.replace("H200", "B200"), "different GPUs"),
        (without("Running|SUM", BANDWIDTH), "names the test"),
        (MAMF + "mean: 1.0 TFLOPS @ 1x2x3 (MxNxK)", "several runs"),
    ],
)
def test_what_cannot_be_read_says_why(text, words):
    with pytest.raises(Malformed, match=words):
        inspect_text(text)


def prefixed(prefix):
    return lambda text: "".join(f"{prefix}{line}\n" for line in text.splitlines())


@pytest.mark.parametrize("path", LOGS, ids=lambda path: path.name)
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n\r\n"),
        lambda text: f"Results of Tuesday\n$ ./run.sh\n{text}$ ",
        prefixed("    "),
        prefixed("> "),
        prefixed("[1,0]<stdout>:"),
        prefixed("[prterun-rack7-41@1,0]<stdout>: "),
        prefixed(" 0: "),
        prefixed("rack7: "),
    ],
)
def test_saved_text_reads_the_same(path, save):
    saved, plain = judged(save(path.read_text())), judged(path.read_text())
    saved.facts.pop("lines", None), plain.facts.pop("lines", None)
    assert saved == plain


@pytest.mark.slow
@pytest.mark.parametrize("text", [BANDWIDTH, NCCL, MAMF], ids=["nvbandwidth", "nccl", "mamf"])
def test_a_log_cut_anywhere_gives_no_wrong_figure(text):
    whole = inspect_text(text).measurements
    for end in range(len(text) // 3, len(text), 3):
        found = judged(text[:end])
        assert all(each in whole for each in found.measurements)
        assert set(codes(found)) <= {"normal", "not_judged", "cut_short"}


@given(st.sampled_from(LOGS), st.integers(0, 3000), st.integers(0, 60), st.text('{}[]"09.,: \nx'))
def test_damage_never_raises_anything_else(path, start, length, insert):
    text = path.read_text()
    start %= len(text)
    try:
        found = judged(text[:start] + insert + text[start + length :])
    except Malformed:
        return
    assert list(render([found], 80))


@pytest.mark.slow
@pytest.mark.parametrize("filler", ["1", "1 ", "a", "[", "# Rank 1 ", "Xid (", "mean: ", "\n{"])
def test_long_lines_take_no_longer_than_their_length(filler):
    began = time.process_time()
    for text in (BANDWIDTH, NCCL, MAMF, DMESG):
        inspect_text(text + filler * (200_000 // len(filler)))
    assert time.process_time() - began < 10


def captures(tool):
    """Real logs belong to others, and are kept outside. Without them these tests are skipped."""
    paths = [path for path in sorted(CAPTURES.glob(f"{tool}/*")) if ".expected" not in path.name]
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def opened(path):
    found = inspect_file(str(path))[0]
    found.findings += judge(found)
    assert found.tool == path.parent.name
    assert not {"below_normal", "implausible", "cut_short"} & set(codes(found))
    lines = list(render([found], 80))[1:]
    assert len(lines) <= 24
    assert max(len(line) for line in lines if path.name not in line) <= 80
    return found, json.loads(path.with_suffix(".expected.json").read_text())["expected"]


@captures("dmesg")
def test_real_kernel_logs(path):
    found, expected = opened(path)
    events = [{"pci": x.pci_address[:-2], "xid": x.code} for x in found.xids if not x.switch]
    assert events == expected["xid_events"]
    assert sorted({x.code for x in found.xids if x.switch}) == expected["sxid_codes"]
    assert codes(found)[0] == "fatal_xid"


@captures("mamf-finder")
def test_real_mamf_logs(path):
    found, expected = opened(path)
    assert [gpu.name for gpu in found.devices] == list(filter(None, [expected["device"]]))
    assert found.facts["dtype"] == (expected["dtype"] and "bf16")
    assert all(found.facts[key] == expected[key] for key in ("shapes_tried", "elapsed_s"))
    assert expected["best"] == {
        m.name: {"tflops": m.value, "shape_mnk": "{0}x{2}x{1}".format(*m.shape.split("x"))}
        for m in found.measurements
    }
    assert codes(found) == ["normal" if "h100" in path.name else "not_judged"]


@captures("nccl-tests")
def test_real_nccl_logs(path):
    found, expected = opened(path)
    facts = found.facts
    assert facts["rows"] == expected["row_count"]
    assert facts["average_busbw_gbs"] == expected["avg_busbw_gb_s"]
    if "error" in expected:
        assert (codes(found), found.measurements) == (["tool_failed"], [])
        return
    assert (facts["ranks"], facts["nodes"]) == (expected["rank_count"], expected["node_count"])
    assert facts["validated"] == expected["validated"]
    assert found.versions.get("nccl") == expected.get("nccl_version")
    assert (facts["collective"] == "all_reduce") == ("allgather" not in path.name)
    largest = expected["largest"]
    for half in ("out_of_place", "in_place"):
        assert list(facts["largest"][half].values())[:3] == list(largest[half].values())
    last = [(largest["size_bytes"], largest["out_of_place"]["busbw_gb_s"])]
    measured = expected.get("interconnect_measured", True)
    assert [(m.size, m.value) for m in found.measurements[-1:]] == last * measured
    assert codes(found)[-1] == ("normal" if "old_all" in path.name else "not_judged")


@captures("nvbandwidth")
def test_real_nvbandwidth_logs(path):
    found, expected = opened(path)
    if "test" in expected:
        rates = [m.value for m in found.measurements if m.name == expected["test"]]
        assert len({m.device for m in found.measurements}) == expected["device_count"]
        assert [len(rates), min(rates), max(rates)] == [
            expected[f"off_diagonal_{key}"] for key in ("count", "min_gb_s", "max_gb_s")
        ]
        return
    assert found.versions["nvbandwidth"] == expected["version"]
    assert found.versions.get("driver") == expected["driver_version"]
    assert [gpu.name for gpu in found.devices] == (expected["device_names"] or [])
    assert found.facts == {
        "failed": expected.get("failed", False),
        "statuses": expected["status_counts"],
    }
    assert ("wrong_values" in codes(found)) == ("t4x8" in path.name)
    for name, test in expected["tests"].items():
        cells = [(cell, test["unit"]) for row in test["matrix"] for cell in row if cell]
        assert [(m.value, m.unit) for m in found.measurements if m.name == name] == cells
