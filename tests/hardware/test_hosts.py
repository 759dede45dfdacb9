"""What a cluster's admin pastes: many hosts, commands, iterations, and PowerShell's files."""

import json

import pytest

from jido.config.values import read_text
from jido.hardware.formats.values import Malformed
from jido.hardware.inspect import inspect_file, inspect_hosts, inspect_text
from tests.support.rigs import CAPTURES, DATA

TEXT = {path.stem: path.read_text() for path in (DATA / "admin-logs").iterdir()}
FILES = [
    *(path for name in ("logs", "pasted", "tools") for path in sorted((DATA / name).iterdir())),
    *(path for path in sorted(CAPTURES.glob("*/*")) if ".expected" not in path.name),
]
FILES = [path for path in FILES if path.stat().st_size < 30_000]


def each_line(prefix):
    return lambda n, text: "".join(f"{prefix.format(n)}{line}\n" for line in text.split("\n"))


STYLES = {
    "gpu0{}": each_line("gpu0{}: "),
    "10.0.0.{}": each_line("10.0.0.{}: "),
    "DGX_{}": each_line("DGX_{}: "),
    "task {}": each_line(" {}: "),
    "burn-{}/main": each_line("[pod/burn-{}/main] "),
    "burn-{}": each_line("burn-{}  | 2026-01-02T03:04:05.000000000Z "),
    "n[{}0-99]": lambda n, text: f"{'-' * 15}\nn[{n}0-99] (9)\n{'-' * 15}\n{text}\n",
}


def codes(found):
    return [each.code for each in found.findings]


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_each_host_reads_as_it_would_alone(path):
    text = path.read_bytes().decode("utf-8-sig").replace("[0] ", " ")
    try:
        alone = inspect_text(text)
    except Malformed:
        pytest.skip("jido refuses it from one host too")
    for name, style in STYLES.items():
        found = inspect_hosts(style(1, text) + style(2, text))
        assert [each.host for each in found] == [name.format(1), name.format(2)]
        for each in found:
            assert (each.tool, codes(each), each.cpu) == (alone.tool, codes(alone), alone.cpu), name
            assert (each.devices, each.measurements) == (alone.devices, alone.measurements), name


def test_the_slow_host_is_named(cli):
    entries = json.loads(cli("inspect", DATA / "admin-logs/pdsh-nccl-2hosts.txt", "--json").stdout)
    assert [(e["host"], e["findings"][0]["code"]) for e in entries] == [
        ("gpu01", "normal"),
        ("gpu02", "below_normal"),
    ]


def test_interleaved_hosts_and_those_that_failed():
    lines = TEXT["pdsh-csv-2hosts"].splitlines()
    mixed = [line for pair in zip(lines[:3], lines[3:], strict=True) for line in pair]
    mixed += ["gpu03: bash: nvidia-smi: not found", "pdsh@a: gpu04: ssh exited with exit code 255"]
    found = inspect_hosts("\n".join(mixed))
    assert [len(each.devices) for each in found] == [2, 2, 0, 0]
    assert [codes(each) for each in found[2:]] == [["unreadable"], ["tool_failed"]]


def test_the_ranks_of_one_collective_are_one_run():
    text = each_line("{}: ")(0, (DATA / "logs/nccl-tests.txt").read_text())
    (found,) = inspect_hosts(text + "1: b:1:1 [0] NCCL INFO Bootstrap\n")
    assert found.measurements


@pytest.mark.parametrize("broken", [",", ",\\\n"])
def test_a_command_is_no_header(broken):
    found = inspect_text(TEXT["csv-under-its-command"].replace(",", broken, 1))
    assert [(d.name, d.ecc_uncorrected_errors) for d in found.devices] == [
        ("NVIDIA H200", 0),
        ("NVIDIA H200", 12),
    ]


def test_dcgm_passes_only_if_every_iteration_did():
    (failed,) = inspect_text(TEXT["dcgm-iterations"]).findings
    assert "iteration 3: Detected 1 volatile double-bit ECC" in failed.message
    document = json.loads(TEXT["dcgm-iterations"])
    document["iterations"][2] = None
    assert codes(inspect_text(json.dumps(document))) == ["tool_failed"]
    table = "| Diagnostic | Result |\n| PCIe | Pass - All |\n+------+------+\n"
    first, second = (f"Running iteration {n} of 2...\n{table}" for n in (1, 2))
    assert codes(inspect_text(first + second)) == ["passed"]
    assert codes(inspect_text(first)) == ["cut_short"]
    aborted = "Aborting the iterative runs of the diagnostic due to failure: Timeout"
    assert codes(inspect_text(first + aborted)) == ["tool_failed"]


def test_lscpu():
    assert inspect_text(TEXT["lscpu-offline"]).cpu.usable_cores == 8
    text = TEXT["lscpu-flags-cut-in-a-word"]
    for cut in (text, text.replace(" " * 26 + "ddp", "ddp")):
        assert "asimddp" in inspect_text(cut).cpu.flags


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_gives_the_encoding(folder, encoding):
    path = folder / "log.txt"
    path.write_bytes(("\ufeff" + TEXT["pdsh-csv-2hosts"]).replace("\n", "\r\n").encode(encoding))
    assert [len(each.devices) for each in inspect_file(str(path))] == [2, 2]
    for content in ("\ufeff€".encode(encoding), "€".encode()):
        path.write_bytes(content)
        assert read_text(path, "text") == "€"


def test_blackwells_nvlink_counters():
    text = "GPU 0: NVIDIA B200 (UUID: GPU-1)\n Link 0: Link recovery failed events: 2\n"
    assert codes(inspect_text(text)) == ["link_errors"]


def of_host(name):
    lines = TEXT["pdsh-nccl-2hosts"].splitlines()
    return "".join(f"{x.partition(':')[2]}\n" for x in lines if x.startswith(name))


def best(found):
    return round(max(each.value for each in found.measurements))


@pytest.mark.parametrize(
    "prompt", ["$ kubectl logs {}", "$ ssh root@{} ./all_reduce_perf", "me@{}:~$ ./all_reduce_perf"]
)
def test_a_terminal_that_visits_hosts_in_turn_is_judged_host_by_host(prompt):
    text = "".join(f"{prompt.format(name)}\n{of_host(name)}" for name in ("gpu02", "gpu01"))
    assert [(x.host, best(x)) for x in inspect_hosts(text)] == [("gpu02", 48), ("gpu01", 476)]


def test_logs_of_two_hosts_in_a_row_give_the_slower_one():
    found = inspect_text(of_host("gpu02").replace("rack7", "rack8") + of_host("gpu01"))
    assert best(found) == 48
    assert any("slowest, on rack8" in each.message for each in found.findings)


def test_a_launchers_output_is_found_among_longer_ones_and_sshs_warnings():
    warning = "Warning: Permanently added 'gpu01' (ED25519) to the list of known hosts.\n"
    other = "$ cat notes\n" + "some words\n" * 100
    found = inspect_hosts(warning + TEXT["pdsh-nccl-2hosts"] + other)
    assert [(x.host, best(x)) for x in found] == [("gpu01", 476), ("gpu02", 48)]


def test_rows_without_a_header_take_the_columns_of_their_own_command():
    errors = "ecc.errors.uncorrected.volatile.total"
    found = inspect_text(
        f"index, name, temperature.gpu, {errors}\n0, NVIDIA H200, 40, 0\n"
        f"$ nvidia-smi --query-gpu=index,name,{errors},temperature.gpu \\\n --format=csv,noheader\n"
        "0, NVIDIA H200, 12, 41\n"
    )
    assert any("12 uncorrected" in each.message for each in found.findings)
