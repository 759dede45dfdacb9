import json
from functools import partial

import click

from jido.cli.options import examples
from jido.errors import JidoError


@click.command(epilog=examples("jido inspect nccl.log dmesg.txt"))
@click.argument("files", nargs=-1, required=True, type=click.Path())
@click.option("--json", "as_json", is_flag=True, help="Print a list with an entry for each host.")
def inspect(files: tuple[str, ...], as_json: bool) -> int:
    """Say whether a saved log or tool output is normal.

    The tool is recognised by the content: nvidia-smi, amd-smi, rocm-smi, rocminfo, sycl-ls,
    lspci -nn, lscpu, /proc/cpuinfo, sysctl, system_profiler or llama-bench. For nvbandwidth,
    nccl-tests, mamf-finder and p2pBandwidthLatencyTest it says whether the figures are normal for
    that GPU, for gpu-burn and dcgmi diag which GPU failed, and for a kernel log what the errors of
    NVIDIA's driver and amdgpu mean. It reads ibstat and ib_write_bw too. Each host in the output of
    pdsh, clush, srun -l, kubectl logs --prefix or Compose is judged by itself.
    """

    from jido.analysis.health.other_logs import judge_any
    from jido.cli.output import show, tell
    from jido.hardware.inspect import inspect_file
    from jido.report.inspection import render
    from jido.schema.inspection import Inspection
    from jido.schema.record import Notice

    found = []
    for file in files:
        try:
            found += inspect_file(file)
        except JidoError as error:
            tell(f"Error: {error}")
            finding = Notice(code="unreadable", message=str(error))
            found.append(Inspection(file=file, tool=None, findings=[finding]))
    for each in found:
        each.findings += judge_any(each)
    readable = [each for each in found if each.tool or each.host]
    if as_json:
        click.echo(json.dumps([each.model_dump() for each in found], indent=2))
    elif readable:
        show(partial(render, readable))
    return 0 if all(each.tool for each in found) else JidoError.exit_code
