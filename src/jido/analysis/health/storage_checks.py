"""Judge the storage of `--storage`. Wrong data fails a node as any wrong answer does."""

from collections.abc import Iterator

from jido.analysis.health.node_checks import Node, not_checked
from jido.analysis.rates import headline
from jido.analysis.runbook import by_benchmark
from jido.schema.qualification import Finding
from jido.schema.result import Result

GOOD_GBS = {"storage_read": 4.0, "storage_write": 2.0}
"""For one node, by the lowest class in NVIDIA's SuperPOD guide."""

# jido cannot know what was paid for, so it warns only far under that class, and never fails.
_LEAST_OF_GOOD = 0.1


def storage(result: Result, node: Node) -> Iterator[Finding]:
    qualification, cases = node.qualification, by_benchmark(result)
    skipped = (s for s in qualification.steps if (s.section, s.status) == ("storage", "skipped"))
    for reason in dict.fromkeys(step.reason for step in skipped):
        yield not_checked(f"The storage was not measured in full: {reason}.")
    if (found := qualification.storage) and found.direct is False:
        yield not_checked(
            f"The page cache could not be bypassed on {found.file_system or 'this file system'}, "
            "so the storage's figures, and the data that was read back, may be the memory's."
        )
    low = [
        f"{name} is {figure[0]:.3g} GB/s, against {good:g} that NVIDIA calls good for a GPU node"
        for name, good in GOOD_GBS.items()
        for figure in map(headline, cases[name])
        if figure and figure[0] < _LEAST_OF_GOOD * good
    ]
    if low:
        yield Finding(code="slow_storage", outcome="warn", message=f"{'; '.join(low)}.")
