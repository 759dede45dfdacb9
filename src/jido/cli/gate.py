"""The exit codes of a failed case and a failed gate."""

from collections.abc import Sequence

CASE_FAILED = 2
GATE_FAILED = 3
_MAX_SHOWN = 10


def gate_exit_code(faults: Sequence[str]) -> int:
    from jido.cli.output import tell

    for fault in faults[:_MAX_SHOWN]:
        tell(f"Gate failed: {fault}", "red")
    if len(faults) > _MAX_SHOWN:
        tell(f"Gate failed: and {len(faults) - _MAX_SHOWN} more", "red")
    return GATE_FAILED if faults else 0
