"""`lscpu`, in English, flat or indented."""

import re
from collections.abc import Iterator, Mapping

from jido.hardware.formats import cpuinfo, values
from jido.schema.inspection import Inspection
from jido.schema.machine import Cache, Cpu

# With those whose first part would pass for another flag.
_CUT_FLAGS = {*cpuinfo.ML_FLAGS, "fma4", "svebf16", "svei8mm", "smep", "asimdrdm"}


def _caches(fields: Mapping[str, str]) -> Iterator[Cache]:
    """Old releases give one cache's size, as 32K, and later ones the sum of all, rounded.

    A sum that has no count beside it, or does not divide by it, says nothing of one cache.
    """
    for name in ("L1d", "L1i", "L2", "L3"):
        stated = values.first(fields, f"{name.lower()}_cache", name.lower()) or ""
        size = values.size_bytes(stated, "B")
        instances = re.search(r"\(([1-9]\d{0,5}) instance", stated)
        if size and re.fullmatch(r"\d+K", stated):
            yield Cache(name=name, size_bytes=size)
        elif size and instances and size % (int(instances[1]) << 10) == 0:
            yield Cache(name=name, size_bytes=size // int(instances[1]), count=int(instances[1]))


def _cores(kind: Mapping[str, str]) -> int:
    for group in ("socket", "cluster"):
        each, groups = (values.count(kind.get(k)) for k in (f"core_s_per_{group}", f"{group}_s"))
        if each and groups:
            return each * groups
    return 0


def _unwrapped(flags: re.Match[str]) -> str:
    """A terminal breaks the flags between words or within one, and the text does not say which."""
    words = flags[1].split()
    for line in filter(None, map(str.split, flags[2].splitlines())):
        if words[-1] + line[0] in _CUT_FLAGS:
            line[0] = words.pop() + line[0]
        words += line
    return " ".join(words)


def read(text: str) -> Inspection | None:
    if not re.search(r"Core\(s\) per (socket|cluster):|On-line CPU\(s\) list:", text):
        return None
    text = re.sub(r"(Flags:.*)((?:\n[a-z0-9_ \t]+$)+)", _unwrapped, text, flags=re.MULTILINE)
    fields = values.labelled(text)
    # Arm chips with several kinds of core have a block for each.
    kinds = [values.labelled(part) for part in re.split(r"(?m)^(?= *Model name:)", text)]
    named = dict.fromkeys(filter(None, (values.text(kind.get("model_name")) for kind in kinds)))
    cores = {kind.get("model_name"): _cores(kind) for kind in kinds if _cores(kind)}
    logical = values.count(fields.get("cpu_s"))
    flags = [set(kind["flags"].split()) for kind in kinds if "flags" in kind]
    cpu = Cpu(
        model=" + ".join(named) or None,
        architecture=values.text(fields.get("architecture")),
        sockets=values.count(fields.get("socket_s")),
        physical_cores=sum(cores.values()) or None,
        logical_cores=logical,
        usable_cores=len(values.cpu_list(fields.get("on_line_cpu_s_list"))) or logical or 1,
        numa_nodes=values.count(fields.get("numa_node_s")),
        flags=cpuinfo.ml_flags(set.intersection(*flags) if flags else ()),
    )
    cpuinfo.add_generation(cpu, fields.get("cpu_family"), fields.get("model"))
    threads = (values.count(fields.get("thread_s_per_core")) or 1) * (cpu.physical_cores or 0)
    # Unlike cores have unlike caches, whose mean is the size of none.
    if len(named) < 2 and threads == logical:
        cpu.caches = list(_caches(fields))
    return Inspection(tool="lscpu", cpu=cpu)
