import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jido.hardware.formats.values import Malformed
from jido.hardware.inspect import inspect_text
from tests.support.machines import TOOLS

FILES = sorted(TOOLS.iterdir())


def read(name):
    return inspect_text((TOOLS / name).read_text())


def test_the_command_reads_what_it_can(cli, folder):
    (folder / "notes.txt").write_text("hello")
    done = cli("inspect", *FILES, "notes.txt", "--json", code=1)
    tools = [entry["tool"] for entry in json.loads(done.stdout)]
    assert tools[:3] == ["amd-smi", "nvidia-smi", "nvidia-smi"]
    assert tools[-2:] == ["nvidia-smi", None]
    assert "cannot read notes.txt" in done.stderr
    text = cli("inspect", *FILES).stdout
    assert "bf16 989.4" in text
    assert max(len(line) for line in text.splitlines() if "/" not in line) <= 80


def test_csv():
    l4, gb10 = read("nvidia-smi.csv").devices
    assert (l4.memory_bytes, l4.power_limit_w, l4.sm_count) == (23034 << 20, 72, 58)
    assert (gb10.memory_bytes, gb10.power_limit_w, gb10.pci_address) == (None, None, "000f:01:00.0")


def test_a_looped_log_has_each_gpu_once():
    assert (
        len(inspect_text("index, name, memory.total\n0, A, 1\n1, A, 1\n0, A, 1\n1, A").devices) == 2
    )


def test_topology():
    rows = [(gpu.links, gpu.cpu_affinity, gpu.numa_node) for gpu in read("topology.txt").devices]
    assert rows == [({"GPU1": "NV12"}, "0-7", 0), ({"GPU0": "NV12"}, "8-15", 1)]


def test_a_dead_nvlink_is_not_counted():
    text = "GPU 0: NVIDIA H200 (UUID: GPU-1)\n Link 0: 26.562 GB/s\n Link 1: <inactive>\n"
    assert inspect_text(text).devices[0].nvlink_active_links == 1


@pytest.mark.parametrize(
    "name", ["NVIDIA L40G", "NVIDIA A10M", "NVIDIA GeForce RTX 4090 Laptop GPU", "GRID T4-4Q"]
)
def test_a_similar_name_gets_no_other_parts_peak(name):
    (gpu,) = inspect_text(f"name, compute_cap\n{name}, 8.9").devices
    assert (gpu.peak_tflops, gpu.peak_bandwidth_gbs) == (None, None)


def test_older_amd_spellings():
    text = '[{"gpu": 0, "ASIC": {"MARKET_NAME": "0x740c", "target_graphics_version": "gfx9010"}, '
    (gpu,) = inspect_text(text + '"vram": {"vram_size_mb": 65520}, "driver": "N/A"}]').devices
    assert (gpu.name, gpu.compute_capability, gpu.memory_bytes) == (None, "gfx90a", 65520 << 20)


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
@pytest.mark.parametrize(
    "paste",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: f"$ some command\nWARNING: something\n\n{text}\n$ ",
        lambda text: "".join(f"    {line}  \n\n" for line in text.splitlines()),
        lambda text: text.expandtabs(),
    ],
)
def test_pasted_text_reads_the_same(path, paste):
    assert inspect_text(paste(path.read_text())) == inspect_text(path.read_text())


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "empty"),
        ("0, NVIDIA L4, 40", "noheader"),
        ("| NVIDIA-SMI 550.54.15 ", "-q -x"),
        ("<nvidia_smi_log><gpu>", "cut short"),
        ('{"card0": {"GPU ID": ', "cut short"),
        ("name, memory.total\nA, 1, 2", "3 cells"),
        ("gpu_name, pid\nA, 1", "lists processes"),
        ("timestamp, name, memory.total\n1:00, A, 1\n1:01, A, 1", "one GPU or several"),
        ("00:02.0 VGA compatible controller: Intel", "lspci -nnk"),
        ("n\0a\0m\0e\0", "UTF-8"),
    ],
)
def test_what_cannot_be_read_says_why(text, words):
    with pytest.raises(Malformed, match=words):
        inspect_text(text)


@given(
    st.sampled_from(FILES),
    st.integers(0, 900),
    st.integers(0, 40),
    st.text('{}[]"0,:\n<-', max_size=4),
)
def test_damage_never_raises_anything_else(path, start, length, insert):
    text = path.read_text()
    start %= len(text)
    try:
        outcome = inspect_text(text[:start] + insert + text[start + length :]).tool
    except Malformed as error:
        outcome = str(error)
    assert outcome
