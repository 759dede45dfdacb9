"""`inspect` and `info` find a sick GPU in whatever shows it, and say what they could not check."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import jido
from jido.analysis.health.other_logs import judge_any
from jido.hardware.checkup import take_checkup
from jido.hardware.formats.values import Malformed
from jido.hardware.inspect import inspect_text
from jido.report.inspection import render
from tests.support.rigs import CAPTURES, DATA, H100, needs_shared
from tests.support.standin_node import StandinNode

FILES = sorted((DATA / "pasted").iterdir())
TEXT = {path.stem: path.read_text(encoding="utf-8") for path in FILES}
TABLE, BURN, DCGM, P2P = (TEXT[n] for n in ("nvidia-smi-table", "gpu-burn-faulty", "dcgmi", "p2p"))
GOOD_BURN = BURN.replace("1579  (WARNING!)", "0").replace("FAULTY", "OK")


def judged(text):
    found = inspect_text(text)
    found.findings += judge_any(found)
    return found


def codes(text):
    return [each.code for each in judged(text).findings]


def said(text):
    return " ".join(each.message for each in judged(text).findings)


def test_the_command(cli):
    entries = json.loads(cli("inspect", *FILES, "--json").stdout)
    assert [(e["tool"], [f["code"] for f in e["findings"]]) for e in entries] == [
        ("dmesg", ["fatal_amdgpu_error"]),
        ("dcgmi", ["diagnostic_failed"]),
        ("gpu-burn", ["wrong_values"]),
        ("llama-bench", ["not_judged"]),
        ("lscpu", []),
        ("nccl-tests", ["below_normal"]),
        ("nvbandwidth", ["not_judged"]),
        ("nvidia-smi", []),
        ("p2pBandwidthLatencyTest", ["normal"]),
        ("nvidia-smi", ["throttled"]),
    ]
    text = cli("inspect", *FILES).stdout
    assert "not checked" in text
    assert max(len(line) for line in text.splitlines() if "/pasted/" not in line) <= 80


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("power-brake", "hardware slowdown, the power brake, at 350 of 1410 MHz"),
        ("amdgpu-reset", "AMD GPU at 0000:03:00.0 hung, and its reset failed"),
        ("gpu-burn-faulty", "GPU 1 is faulty"),
        ("dcgmi", "GPU Memory on GPU 2: GPU 2 Thermal violations totaling 21.5 seconds started"),
    ],
)
def test_the_fault_is_named(name, words):
    assert words in said(TEXT[name])


@pytest.mark.parametrize("name", TEXT)
@pytest.mark.parametrize("prefix", ["    ", "> ", "[1,0]<stdout>:", " 3: ", "[rank0]: ", "node7: "])
def test_a_prefix_changes_nothing(name, prefix):
    text = TEXT[name].replace("[0] ", " ")
    assert judged("".join(f"{prefix}{line}\r\n" for line in text.splitlines())) == judged(text)


@pytest.mark.parametrize("tag", ["[0] ", "[1,0]<stdout>:", "0: "])
def test_tags_inside_a_row(tag):
    (row,) = inspect_text(TEXT["nccl-tags-inside-rows"].replace("[0] ", tag)).measurements
    assert (row.size, row.value) == (1 << 30, 10)


def test_the_sum_names_an_excerpts_test():
    cells = inspect_text(TEXT["nvbandwidth-excerpt"]).measurements
    assert [(c.name, c.value) for c in cells] == [("device_to_device_memcpy_read_ce", 26.3)] * 2
    whole = (DATA / "logs" / "nvbandwidth.txt").read_text()
    unnamed = inspect_text(re.sub(r"Running (host_to_device_memcpy_ce|device_local).*", "", whole))
    assert unnamed.measurements == inspect_text(whole).measurements


def test_the_table():
    found = inspect_text(TABLE)
    (gpu,) = found.devices
    assert (gpu.name, gpu.memory_bytes, gpu.power_limit_w) == ("NVIDIA H200", 143771 << 20, 700)
    assert (gpu.driver_version, gpu.cuda_version, gpu.mig_enabled) == ("550.54.15", "12.4", False)
    assert found.checked == ["ECC errors", "temperature"]
    assert {"slowdowns", "memory repairs", "PCIe width"} <= set(found.not_checked)
    assert inspect_text(TABLE + TABLE).devices == found.devices


def test_a_name_that_is_cut_short_gets_no_peak():
    (gpu,) = inspect_text(TABLE.replace("NVIDIA H200", "NVIDIA H200 N...")).devices
    assert (gpu.name, gpu.peak_tflops, gpu.peak_bandwidth_gbs) == ("NVIDIA H200 N...", None, None)


ROWS = "\n".join(TABLE.splitlines()[-3:]) + "\n"
SECOND = ROWS.replace("|   0", "|   1").replace(":01:", ":02:")
QUERY = "GPU 00000000:01:00.0\n    Product Name : NVIDIA H200\n"
XML = '<nvidia_smi_log><gpu id="00000000:01:00.0">{}</gpu></nvidia_smi_log>\n'
PENDING = "<remapped_rows><remapped_row_pending>{}</remapped_row_pending></remapped_rows>"


def links(*counts):
    return "".join(
        f"GPU {n}: NVIDIA H200 (UUID: GPU-{n})\n" + " Link 0: 26.562 GB/s\n" * count
        for n, count in enumerate(counts)
    )


def topology(kind):
    rows = (" ".join("X" if a == b else kind(a, b) for b in range(4)) for a in range(4))
    return "GPU0 GPU1 GPU2 GPU3\n" + "".join(f"GPU{n} {row}\n" for n, row in enumerate(rows))


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (TABLE.replace("    0 |", "    7 |"), "ecc_errors"),
        (TABLE + TABLE.replace("    0 |", "    7 |"), "ecc_errors"),
        (TABLE.replace("    0 |", "  Off |"), "ecc_off"),
        (TABLE.replace("30C", "93C"), "hot"),
        (TABLE.replace("Disabled", "Enabled"), "slice"),
        (TABLE + SECOND.replace("700W", "400W"), "power_capped"),
        (TABLE + SECOND.replace("H200", "L4"), "mixed_models"),
        (TABLE + "|    0   N/A  N/A   4242      C   python    900MiB |", "other_tenant"),
        (TABLE + "|    0   N/A  N/A   4242      G   Xorg        4MiB |", ""),
        (ROWS.replace("| N/A   30C    P0 ", "|ERR!  ERR! ERR! "), "failed_readings"),
        (TABLE.partition("| N/A")[0], "cut_short"),
        (TABLE + SECOND.replace("On ", "?? "), "cut_short"),
        (TABLE + "WARNING: infoROM is corrupted at gpu 0000:01:00.0", "inforom_corrupted"),
        (ROWS.replace("115W", "ERR!"), "failed_readings"),
        (QUERY + "    GPU Recovery Action : Reset", "needs_reset"),
        (QUERY + "    GPU Recovery Action : None", ""),
        (QUERY + "    Fan Speed : GPU requires reset", "needs_reset"),
        (QUERY + "    Fan Speed : Unknown Error", "failed_readings"),
        (QUERY + "    PCI\n        Replays Since Reset : 90210", "link_errors"),
        (QUERY + "    ECC Mode\n        Pending : Enabled", ""),
        ("Remapped Rows\n    Uncorrectable Error : 4\n    Pending : Yes", "remap_pending"),
        ("Remapped Rows\nPending : Yes\nRemapping Failure Occurred : Yes", "remap_failed"),
        ("Retired Pages\n    Pending Page Blacklist : Yes", "remap_pending"),
        ("    SRAM Threshold Exceeded : Yes", "beyond_repair"),
        ("ECC Errors\nVolatile\nDRAM Uncorrectable : 2\nAggregate\n", "ecc_errors"),
        ("Volatile\n  DRAM Uncorrectable : 0\nAggregate\n  DRAM Uncorrectable : 9", ""),
        ("$ nvidia-smi -q | grep HW\nHW Slowdown : Not Active\nHW Slowdown : Active", "throttled"),
        ("HW Slowdown : Active   <-- here", "throttled"),
        ("HW Slowdown : Not Active\nCounters\n  SW Thermal Slowdown : 1 us", ""),
        ("Idle : Active\nSW Thermal Slowdown : Active", ""),
        ("SW Power Cap : Active\nHW Slowdown : Not Active", ""),
        ("GPU Link Info\n  Link Width\n    Max : 16x\n    Current : 4x", "narrow_pcie_link"),
        (XML.format(PENDING.format("No")) + XML.format(PENDING.format("Yes")), "remap_pending"),
        ("index, clocks_event_reasons.active\n0, 0x4\n0, 0x48\n0, 0x1\n0", "throttled"),
        ("index, clocks_throttle_reasons.hw_slowdown\n0, Not Active\n1, Active", "throttled"),
        ("Index, Clocks Event Reasons.Hw Slowdown\n0, Active", "throttled"),
        ("gpu_bus_id, remapped_rows.failure\n00000000:01:00.0, 1", "remap_failed"),
        ("index, temperature.gpu\n0, 50\n0, 95\n0, 60", "hot"),
        (links(18, 18), ""),
        (links(18, 17), "dead_link"),
        (links(17), "few_links"),
        (links(18) + " Link 3: Recovery Errors: 4", "link_errors"),
        (topology(lambda a, b: "NV18"), ""),
        (topology(lambda a, b: "NV17" if 2 in (a, b) else "NV18"), "dead_link"),
        (topology(lambda a, b: "SYS" if 2 in (a, b) else "NV18"), "dead_link"),
        (topology(lambda a, b: "NV12" if a + b == 1 else "SYS"), ""),
        ('[{"gpu": 0, "ecc": {"total_uncorrectable_count": 3}}]', "ecc_errors"),
    ],
)
def test_every_form_gets_every_rule(text, wanted):
    assert codes(text) == wanted.split()


@needs_shared
@pytest.mark.parametrize(
    ("name", "healthy", "sick", "code"),
    [
        ("xml_b200_595.xml", "row_failure>No", "row_failure>Yes", "remap_failed"),
        ("xml_b200_595.xml", "exceeded>No", "exceeded>Yes", "beyond_repair"),
        ("xml_h100x2_595.xml", "brake_slowdown>Not Active", "brake_slowdown>Active", "throttled"),
        ("xml_v100x4_535.xml", "blacklist>No", "blacklist>Yes", "remap_pending"),
        ("xml_v100x4_535.xml", "reset_required>No", "reset_required>Yes", "needs_reset"),
        ("query_text_610.txt", "(HW Thermal Slowdown +:) Not Active", r"\1 Active", "throttled"),
        ("csv_h100_mig_590.csv", "0x0000000000000001", "0x0000000000000088", "throttled"),
    ],
)
def test_a_fault_in_real_output(name, healthy, sick, code):
    text = (CAPTURES / "nvidia-smi" / name).read_text()
    assert set(codes(text)) <= {"slice"}
    assert set(codes(re.sub(healthy, sick, text))) - {"slice"} == {code}


def test_a_fully_quoted_csv_keeps_its_pci_id():
    (gpu,) = inspect_text('"name"," pci.device_id"\n"NVIDIA L4"," 0x27B810DE"').devices
    assert gpu.pci_id == "10de:27b8"


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("[drm:amdgpu_job_timedout [amdgpu]] *ERROR* ring gfx timeout, signaled", "amdgpu_error"),
        ("amdgpu 0000:03:00.0: amdgpu: MES failed to respond to msg=3", "amdgpu_error"),
        ("amdgpu 0000:03:00.0: [gfxhub] page fault (src_id:0 ring:24)", "amdgpu_error"),
        ("amdgpu 0000:03:00.0: 2 uncorrectable hardware errors detected", "fatal_amdgpu_error"),
        ("amdgpu 0000:03:00.0: 0 uncorrectable hardware errors detected", "no_xid"),
        ("amdgpu 0000:03:00.0: amdgpu: Fatal error during GPU init", "fatal_amdgpu_error"),
        ("amdgpu 0000:03:00.0: amdgpu: ring gfx uses VM inv eng 0 on hub 0", "no_xid"),
        ("[1.000000] i915 0000:00:02.0: [drm] GPU HANG: ecode 9:1", "driver_error"),
        ("[1.000000] NVRM: API mismatch: the client has the version 550", "driver_error"),
    ],
)
def test_kernel_messages(line, code):
    assert codes(line) == [code]


def test_a_reset_that_succeeded_is_told_from_one_without_an_end():
    log = TEXT["amdgpu-reset"]
    assert "and recovered" in said(log.replace("failed", "succeeded!"))
    assert "does not show that it recovered" in said(log.rpartition("GPU reset(1)")[0])


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (GOOD_BURN, "passed"),
        (BURN.replace("FAULTY", "OK").replace("1579", "-524288000"), "wrong_values"),
        (BURN.partition("Tested")[0], "wrong_values cut_short"),
        (BURN.replace("WARNING", "DIED").replace("FAULTY", "OK"), "tool_failed"),
        (GOOD_BURN.replace("900 (18000", "0 (0"), "tool_failed"),
        (GOOD_BURN.replace("(18000", "(9000", 1), "passed below_normal"),
        ("Tested 1 GPUs:\n\tGPU 0: OK", "not_judged"),
        (re.sub(r".*(Fail|Thermal|started).*\n", "", DCGM), "passed"),
        (DCGM.partition("|                           | Fail")[0], "cut_short"),
        (
            "| memory | Fail |\n| | GPU0: Fail |\n| Warning: GPU0 | x |",
            "diagnostic_failed cut_short",
        ),
        (re.sub(r".*Fail.*\n", "", DCGM), "diagnostic_warning"),
        ("Error: Unable to connect to host engine.", "tool_failed"),
        (P2P.replace("372.00", "  0.79"), "below_normal"),
        (P2P.replace("372.00", "200.00"), "below_normal"),
        (P2P.replace("   3.30", " 49203.10"), "below_normal"),
        (P2P.partition("     1 375")[0], "cut_short normal"),
        (TEXT["llama-bench"].partition(".10 ±")[0], "cut_short not_judged"),
    ],
)
def test_verdicts_of_other_tools(text, wanted):
    assert codes(text) == wanted.split()


def test_dcgmis_json_and_its_skipped_tests():
    results = [{"entity_id": 1, "status": "Fail", "warnings": [{"warning": "A double-bit error"}]}]
    tests = [{"name": "memory", "results": results}]
    text = json.dumps({"DCGM Diagnostic": {"test_categories": [{"tests": tests}]}})
    assert said(text) == "DCGM failed memory on GPU 1: A double-bit error."
    assert inspect_text(DCGM).not_checked == ["Targeted Power"]


def test_p2p_figures():
    cells = {(c.name, c.device, c.peer): c.value for c in inspect_text(P2P).measurements}
    assert len(cells) == 12
    assert cells["unidirectional_p2p_enabled", "cuda:1", "cuda:0"] == 375.5
    assert cells["latency_p2p_enabled", "cuda:0", "cuda:1"] == 3.3


@pytest.mark.parametrize("sign", ["±", "Â±", "+/-", "\ufffd"])
def test_llama_bench(sign):
    found = inspect_text(TEXT["llama-bench"].replace("±", sign))
    rows = [(each.name, each.value, each.settings["fa"]) for each in found.measurements]
    assert rows == [("pp512", 1200.5, "0"), ("tg128 @ d4096", 38.1, "1")]
    assert (found.devices[0].name, found.versions) == ("Tesla T4", {"llama.cpp": "b5000"})


@needs_shared
@pytest.mark.parametrize("name", ["json_cpu_b4461.json", "jsonl_rocm_b6865_stderr_mixed.jsonl"])
def test_real_llama_bench_json(name):
    path = CAPTURES / "llama-bench" / name
    wanted = json.loads(path.with_suffix(".expected.json").read_text())["expected"]["results"]
    speeds = [each.value for each in inspect_text(path.read_text()).measurements]
    assert speeds == [each["avg_ts"] for each in wanted]


def test_lscpu():
    cpu = inspect_text(TEXT["lscpu"]).cpu
    assert (cpu.sockets, cpu.physical_cores, cpu.logical_cores, cpu.family) == (2, 64, 128, 25)
    assert cpu.flags == ["sse4_2", "avx", "avx2", "fma", "f16c"]
    caches = [(cache.name, cache.size_bytes >> 10, cache.count) for cache in cpu.caches]
    assert caches == [("L1d", 32, 64), ("L2", 512, 64), ("L3", 32768, 16)]
    assert inspect_text(re.sub(r" \(\d+ instances\)", "", TEXT["lscpu"])).cpu.caches == []


def test_a_fault_counts_beside_another_tools_output():
    parts = (TEXT["lscpu"], TABLE.replace("    0 |", "    7 |"), P2P, TEXT["amdgpu-reset"])
    assert codes("".join(parts)) == ["ecc_errors", "fatal_amdgpu_error", "normal"]


def test_much_that_is_not_understood_is_said():
    text = TABLE + "step 1, loss 2.3\n" * 20 + "RuntimeError: launch failure\n"
    assert codes(text) == ["partly_read"]
    assert "21 of 28 lines" in said(text)
    assert "launch failure" in said(text)


@given(
    st.sampled_from(sorted(TEXT)),
    st.integers(0, 2000),
    st.integers(0, 60),
    st.text('{}[]"09.,:|/ \n-', max_size=6),
)
def test_damage_never_raises_anything_else(name, start, length, insert):
    text = TEXT[name]
    start %= len(text)
    try:
        found = judged(text[:start] + insert + text[start + length :])
    except Malformed:
        return
    assert list(render([found], 80))


@pytest.fixture
def node(folder, libraries, monkeypatch):
    return StandinNode(folder, libraries, monkeypatch).build(2, H100)


def live_codes():
    ignored = ("cpu_only_pytorch", "cpu_quota", "power_saving_governor")
    return [each.code for each in jido.scan().environment.findings if each.code not in ignored]


@pytest.mark.parametrize(
    ("what", "value", "wanted"),
    [
        ("reasons", 0x4, ""),
        ("reasons", 0x88, "throttled"),
        ("remap_failed", 1, "remap_failed"),
        ("remap_pending", 1, "remap_pending"),
        ("dead_link", 1, "dead_link"),
        ("tenant", 1, "other_tenant"),
    ],
)
def test_a_live_scan_applies_the_rules(node, what, value, wanted):
    node.note(what, 1, value)
    assert live_codes() == wanted.split()


def test_a_live_scan_reads_the_kernel_log_and_does_not_record_it(node, folder, cli):
    node.log("[9.000000] private words\n[9.100000] NVRM: Xid (PCI:0000:11:00): 79, gone")
    assert live_codes() == ["fatal_xid"]
    recorded = jido.scan(record=folder / "saved")
    assert jido.scan(replay=folder / "saved").environment.findings == recorded.environment.findings
    saved = [path for path in (folder / "saved").rglob("*") if path.is_file()]
    assert not any("private words" in path.read_text() for path in saved)
    node.program("dmesg", "exit 1")
    assert "the kernel log" in jido.scan().environment.not_checked
    assert re.search(r"not checked .*the kernel log", " ".join(cli("info").stdout.split()))


def test_a_checkup_has_the_scans_reading_and_its_own_counters(node):
    gpus = jido.scan().machine.devices
    for what, value in (("old_ecc", 7), ("ecc", 2), ("remap_pending", 1), ("reasons", 0x40)):
        node.note(what, 1, value)
    healthy, sick = take_checkup(gpus).gpus.values()
    assert (healthy.answers, healthy.remap_pending, healthy.remapped_rows) == (True, False, 0)
    assert (sick.ecc["uncorrected_volatile"], sick.ecc["uncorrected_aggregate"]) == (2, 9)
    assert (sick.remapped_rows, sick.remap_pending, sick.paths) == (7, True, {"cuda:0": "NV"})
    assert sick.clock_reasons == ["hw_thermal_slowdown"]
    node.note("lost", 1)
    assert [state.answers for state in take_checkup(gpus).gpus.values()] == [True, False]
