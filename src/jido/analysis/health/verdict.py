"""The health verdict: is this node as good as its model should be?"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from jido.analysis.grouping import grouped
from jido.analysis.health import performance_checks, storage_checks
from jido.analysis.health.node_checks import POST_FLIGHT, PRE_FLIGHT, Node, not_checked
from jido.analysis.runbook import CROSS_CHECKS, benchmark_named
from jido.schema.qualification import Finding, Health
from jido.schema.result import Result

DISAGREEMENT = 0.1
_LEAST_OF_MEMORY = 0.8
_ORDER = ("fail", "warn", "not_checked", "pass")


@dataclass(frozen=True)
class SetUpProblem:
    code: str
    sign: str
    """A regular expression for the error, as NCCL or CUDA words it."""
    cause: str
    remedy: str
    workaround: Mapping[str, str] = field(default_factory=dict)
    """The variables with which NCCL does without what it lacks."""
    slows_pcie: bool = False
    """The workaround sends through sockets what does not go by NVLink."""


SHARED_MEMORY = SetUpProblem(
    "shared_memory",
    r"shared memory segment /dev/shm|extend /dev/shm/nccl|posix_fallocate",
    "NCCL found too little room in /dev/shm",
    "Start the container with --shm-size=1g or --ipc=host.",
    {"NCCL_SHM_DISABLE": "1"},
    slows_pcie=True,
)
PROBLEMS = {
    each.code: each
    for each in (
        SHARED_MEMORY,
        SetUpProblem(
            "locked_memory",
            r"ibv_(reg_mr|create_cq|create_qp)\w* failed.*Cannot allocate memory",
            "NCCL may not lock enough memory for InfiniBand",
            "Run ulimit -l unlimited, or start the container with --ulimit memlock=-1.",
            {"NCCL_IB_DISABLE": "1"},
        ),
        SetUpProblem(
            "switch_reduction",
            r"NVLink SHARP \(NVLS\)|transport/nvls\.cc",
            "NCCL could not set up reduction in the NVSwitch (NVLS)",
            "Restart nvidia-fabricmanager. If this returns, have the NVSwitches checked.",
            {"NCCL_NVLS_ENABLE": "0"},
        ),
        SetUpProblem(
            "fabric_manager",
            r"Error 802\b|system not yet initialized",
            "CUDA is waiting for the fabric manager, which a board with NVSwitch needs",
            "Run systemctl start nvidia-fabricmanager, in the driver's own version. If it does "
            "not start, its log may name a bad NVSwitch.",
        ),
    )
}

_BROKEN = (
    *("port_down", "slow_port", "port_errors"),
    *("old_ecc_errors", "remap_pending", "dead_link"),
)


def problem_in(error: str, little_shared_memory: bool = False) -> SetUpProblem | None:
    # A write to a full /dev/shm ends in SIGBUS. So can bad memory, which must not be excused.
    if little_shared_memory and "SIGBUS" in error:
        return SHARED_MEMORY
    return next((each for each in PROBLEMS.values() if re.search(each.sign, error)), None)


def health_of(result: Result) -> Health:
    node = Node.of(result)
    findings = [*_failures(result, node), *_disagreements(node), *_set_up(node)]
    findings += _corruption_unchecked(node)
    if node.gpus:
        checks = [check for check, _ in (*PRE_FLIGHT.values(), *POST_FLIGHT.values())]
        if node.qualification.imported_from:
            findings.append(not_checked("The report has no checks of the node that jido reads."))
        else:
            findings += (each for check in checks for each in check(node))
    elif node.qualification.options.needs_pytorch:
        findings.append(not_checked("A CPU has no expected range, telemetry or error counters."))
    for judge in (
        performance_checks.slow_figures,
        performance_checks.under_load,
        performance_checks.training,
        performance_checks.conditions,
        performance_checks.understated,
        performance_checks.unjudged,
        storage_checks.storage,
    ):
        findings += judge(result, node)
    if not result.complete:
        findings.append(not_checked("The runbook is unfinished."))
    findings.sort(key=lambda each: _ORDER.index(each.outcome))
    failed = any(each.outcome == "fail" for each in findings)
    return Health(verdict="fail" if failed else "warn" if findings else "pass", findings=findings)


def _failures(result: Result, node: Node) -> Iterator[Finding]:
    """One for each device and kind of failure."""
    failed = (case for case in result.results if case.failed)
    verbs = {
        "incorrect": "gave wrong answers",
        "timeout": "hung",
        "out_of_memory": "ran out of memory",
    }
    for (device, status), group in grouped(failed, lambda case: (case.device, case.status)).items():
        name, *others = dict.fromkeys(str(case.params.get("benchmark")) for case in group)
        cause = (group[0].reason or "no reason").rstrip(".")
        more = f" So did {len(others)} more." if others else ""
        yield Finding(
            code="wrong_answers" if status == "incorrect" else "test_failed",
            outcome="fail",
            device=device,
            message=f"{name} {verbs.get(status, status)}: {cause}.{more}",
        )
    for step in node.qualification.steps:
        cross_check = benchmark_named(step.benchmark) in CROSS_CHECKS
        if cross_check and step.status == "missing" and step.reason:
            yield Finding(
                code="wrong_answers" if step.failed else "tool_failed",
                outcome="fail" if step.failed else "warn",
                message=f"{step.benchmark}: {step.reason}",
            )


def _set_up(node: Node) -> Iterator[Finding]:
    for code, worked_around in node.qualification.set_up.items():
        if problem := PROBLEMS.get(code):
            variables = " ".join(f"{name}={value}" for name, value in problem.workaround.items())
            effect = (
                f"jido went on with {variables}" if worked_around else "collectives did not run"
            )
            message = f"{problem.cause}, so {effect}. {problem.remedy}"
            yield Finding(code="set_up", outcome="warn", message=message, cause="set_up")


def _corruption_unchecked(node: Node) -> Iterator[Finding]:
    for gpu in node.gpus:
        own = [
            step.integrity[gpu.id] for step in node.qualification.steps if gpu.id in step.integrity
        ]
        if not all(each.exact for each in own):
            yield not_checked(
                "Its matmul does not give the same bits twice, so only large errors in it would "
                "have been seen.",
                gpu.id,
            )
        covered = max((each.covered_bytes or 0 for each in own), default=0)
        if covered and (not gpu.memory_bytes or covered < _LEAST_OF_MEMORY * gpu.memory_bytes):
            yield not_checked(
                f"The memory test covered only {covered / 2**30:.1f} GiB. The rest was in use, or "
                "is shared with the host or another process.",
                gpu.id,
            )


def _disagreements(node: Node) -> Iterator[Finding]:
    for check in node.qualification.cross_checks:
        if abs(check.ours - check.theirs) > DISAGREEMENT * max(check.ours, check.theirs):
            message = (
                f"{check.tool} reads {check.theirs:.4g} {check.unit} where jido's "
                f"{check.benchmark} reads {check.ours:.4g}. The scores use jido's."
            )
            yield Finding(code="disagreement", outcome="warn", device=check.device, message=message)


def is_fault(finding: Finding) -> bool:
    """A warning of something broken. Others, as of ECC being off, are of how a node is set up."""
    return finding.code in _BROKEN
