"""Every reader of saved output, in the order in which they are tried."""

from collections.abc import Callable
from typing import NamedTuple

from jido.hardware.formats import (
    amd,
    cpuinfo,
    dcgmi,
    gpu_burn,
    infiniband,
    kernel_log,
    llama_bench,
    lscpu,
    macos,
    mamf,
    nccl_tests,
    nvbandwidth,
    nvidia_links,
    nvidia_query,
    nvidia_table,
    p2p_test,
    pci,
    sycl,
)
from jido.schema.inspection import Inspection


class OutputReader(NamedTuple):
    read: Callable[[str], Inspection | None]
    lines: str
    """Finds the lines that such output consists of, to count those that are something else."""
    beside_others: bool = True
    """False where the reader could take another tool's lines for its own."""


_JSON = r'^[\[\]{}"]'
_LABELLED = r"^[\w ()/.,#-]{1,60}:|^[A-Z][\w ()/.-]{1,50}$"

# Tried first: a job's log often shows nvidia-smi's output before the benchmark's.
BENCHMARKS = (
    OutputReader(
        nvbandwidth.read,
        rf"{_JSON}|^(Running|Waiv|SUM|COEFF|NOTE|Device|Process|CUDA|Built|Driver|The reported|\d)"
        r"|nvbandwidth|\(column\)|N/A",
    ),
    OutputReader(nccl_tests.read, rf"{_JSON}|^[#\d]|NCCL|_perf|mpirun|slots"),
    OutputReader(
        mamf.read,
        r"^[\d*-]|TFLOPS|MxNxK|mamf|DeviceProperties|^(Benchmark|Linux|Warming|Tried|\w+=)|"
        + _LABELLED,
    ),
    OutputReader(
        gpu_burn.read,
        r"proc'd:|^(GPU \d|Summary at|Initialized|Results are|Burning|Tested|Killing|Freed"
        r"|Uninitted|Using|Run length|done)",
    ),
    OutputReader(dcgmi.read, rf"{_JSON}|^[|+]|diagnostic"),
    OutputReader(p2p_test.read, r"P2P|^(\d|Device|D\\D|GPU|CPU|So you|\W*NOTE)"),
    OutputReader(infiniband.read_bandwidth, r"^[\d#*]|:|BW Test|CUDA|[Aa]llocat"),
    OutputReader(llama_bench.read, rf"{_JSON}|\||^(ggml_|load_backend|build:|Device \d)"),
)
INVENTORIES = (
    OutputReader(nvidia_query.read_xml, r"^<"),
    OutputReader(nvidia_query.read_text, r"^[\w ()/.,#-]{1,60} : |^[A-Z][\w ()/.:-]{1,50}$|NVSMI"),
    OutputReader(nvidia_table.read, r"^[|+]"),
    OutputReader(nvidia_links.read_topology, r"^(GPU|NIC|mlx|Legend)|^\S+ += "),
    OutputReader(nvidia_links.read_list, r"^(GPU \d|Link \d|MIG|NVML)"),
    OutputReader(infiniband.read_ports, r"^(CA|Infiniband device) |" + _LABELLED),
    OutputReader(amd.read_rocminfo, _LABELLED, beside_others=False),
    OutputReader(amd.read_amd_smi, _JSON, beside_others=False),
    OutputReader(
        amd.read_rocm_smi, rf"{_JSON}|^(GPU\[|card\d|device|=|Driver)", beside_others=False
    ),
    OutputReader(sycl.read, r"^\[", beside_others=False),
    OutputReader(macos.read_system_profiler, _LABELLED, beside_others=False),
    OutputReader(macos.read_sysctl, _LABELLED, beside_others=False),
    OutputReader(cpuinfo.read, r"^[\w \t]{1,40}:", beside_others=False),
    OutputReader(lscpu.read, _LABELLED),
    OutputReader(kernel_log.read, r"^(<\d+>)?\[|kernel|NVRM|amdgpu|nvidia|^\d{4}-\d\d-\d\dT"),
    OutputReader(nvidia_query.read_csv, r"[,;\t]"),
    OutputReader(pci.read_lspci, r"^[0-9a-f:]{5,14}\.\d|" + _LABELLED, beside_others=False),
)
