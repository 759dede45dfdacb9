"""What a device's event is, by its name: a kernel, a collective, or a copy over the host's link."""

import re
from typing import Any, NamedTuple

from jido.analysis.operator_kinds import COMMUNICATION, collective, kind_named
from jido.profiling.work import OperatorWork
from jido.report.units import size

COMPUTING, COMMUNICATING, TRANSFERRING = range(3)
"""Where they overlap, the moment goes to the first: the others are hidden behind it."""

_HOST_COPY = re.compile(
    r"(?:Memcpy|Copy) ?(?:(HtoD|H2D|M2D|HostToDevice)|DtoH|D2H|D2M|DeviceToHost)"
)
# CUTLASS names TF32 by its instruction's shape.
_TF32 = re.compile(r"tf32|tensorop_s168[48]gemm(?!_b?f16)")


class DeviceTask(NamedTuple):
    work: OperatorWork
    rank: int = COMPUTING
    is_tf32: bool = False

    def within(self, caller: OperatorWork | None) -> OperatorWork:
        """Its row, with what only the operator that launched it can tell."""
        if caller and self.work.op == COMMUNICATION:
            return OperatorWork(collective(caller.op) or COMMUNICATION)
        if caller and caller.op == self.work.op == "copy" and caller.shape:
            return self.work._replace(shape=caller.shape, dtype=caller.dtype)
        return self.work


def device_task(name: str, moved_bytes: Any, collective_name: Any) -> DeviceTask:
    if copy := _HOST_COPY.match(name):
        params = ["from_host" if copy[1] else "to_host", *["pageable"] * ("Pageable" in name)]
        moved = int(moved_bytes) if moved_bytes else None
        shape = size(moved) if moved else None
        work = OperatorWork("copy", shape, tuple((x, True) for x in params), None, 0, moved)
        return DeviceTask(work, TRANSFERRING)
    # CUTLASS's kernels all have one name, and differ in its argument.
    short = re.sub(r"^(void )?(cutlass\w*::(Kernel2?|device_kernel)<)?", "", name)
    short = re.split("[<(>]", short.replace("(anonymous namespace)::", ""))[0].strip() or name
    if kind_named(short[:200]) == COMMUNICATION:
        usual = collective(f"nccl {collective_name or short[:200]}")
        return DeviceTask(OperatorWork(usual or COMMUNICATION), COMMUNICATING)
    return DeviceTask(OperatorWork(short[:100]), is_tf32=bool(_TF32.search(name)))
