"""Reports of ornn-bench: read one as a qualification, and write a qualification as one."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, cast

from pydantic import TypeAdapter

from jido.analysis.health.node_checks import Node
from jido.analysis.health.verdict import health_of
from jido.analysis.rates import headline
from jido.analysis.runbook import by_benchmark
from jido.analysis.scoring.profiles import ORNN_PROFILE, named_profile
from jido.analysis.scoring.score import NO_HARDWARE, absent_gpus, score
from jido.errors import UsageError
from jido.schema import ornn
from jido.schema.device import Device
from jido.schema.machine import Cpu, Environment, Machine, Software
from jido.schema.ornn import MAX_GPUS, OrnnReport
from jido.schema.qualification import Qualification, Scores, Section, Step
from jido.schema.record import in_utc
from jido.schema.result import Case, Metric, Result
from jido.schema.settings import Settings

ORNN = "ornn-bench"
DTYPES = ("bf16", "fp16", "fp8_e4m3", "fp8_e5m2", "tf32")
COPIES = {
    "device_local_copy": "copy",
    "h2d": "host_to_device",
    "d2h": "device_to_host",
    "d2d_write": "peer_copy",
    "d2d_bidir": "peer_both_ways",
}
COLLECTIVES = {
    "all_reduce_1gb": "all_reduce_large",
    "all_gather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "broadcast": "broadcast",
    "sendrecv": "send_recv",
}

Item = tuple[Section, Case, Any, Any]
"""Its section, its blank case, the figure, and the error."""

_SECTION_NAMES = {"thermal": "monitoring"}
_ONE_GPU = "ornn-bench has no Ornn-T for one GPU. By jido's rule it is {:.2f}."


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _figure(value: Any) -> float | None:
    real = isinstance(value, int | float) and not isinstance(value, bool)
    return float(value) if real and 0 < value < 1e15 else None


def _blank(benchmark: str, op: str, device: str | None, **fields: Any) -> Case:
    fields = {"dtype": None, "shape": None, "params": {"benchmark": benchmark}, **fields}
    case_id = f"{ORNN}/{benchmark}/{device or 'all'}"
    return Case(case_id=case_id, op=op, backend=ORNN, device=device, status="ok", **fields)


def _items(metrics: Mapping[str, Any], devices: list[str]) -> Iterator[Item]:
    for number, device in enumerate(devices):
        for dtype in DTYPES:
            item = _at(metrics, "compute", "per_gpu", f"gpu_{number}", dtype)
            sizes = [_figure(_at(item, "best", dim)) for dim in "mkn"]
            shape = "x".join(f"{size:.0f}" for size in sizes) if all(sizes) else None
            case = _blank(f"matmul_max_{dtype}", "matmul", device, dtype=dtype, shape=shape)
            yield "compute", case, _at(item, "best", "tflops"), _at(item, "error")
        for test, name in COPIES.items():
            # The report has one figure for the node, and that tool scores every GPU by it.
            item = _at(metrics, "memory", "nvbandwidth_results", test)
            if len(devices) > 1 or "peer" not in name:
                yield "memory", _blank(name, name, device), _at(item, "max"), _at(item, "error")
    for test, name in COLLECTIVES.items() if len(devices) > 1 else ():
        case = _blank(name, name.removesuffix("_large"), None)
        figure = _at(metrics, "interconnect", "bus_bandwidth_summary", test, "avg_busbw")
        error = _at(metrics, "interconnect", "nccl_results", test, "error")
        yield "interconnect", case, figure, error


def _machine(report: OrnnReport, count: int) -> Machine:
    inventory = report.system_inventory
    devices = [Device(id=f"cuda:{number}", vendor="nvidia") for number in range(count)]
    for device, gpu in zip(devices, inventory.gpus, strict=False):
        device.name, device.uuid = gpu.name or None, gpu.uuid or None
        device.driver_version = gpu.driver_version or None
        device.cuda_version = gpu.cuda_version or None
        device.memory_bytes = gpu.memory_total_mb << 20 or None

    def digest(*parts: object) -> str:
        return hashlib.sha256(ascii(parts).encode()).hexdigest()

    uuids = sorted(device.uuid for device in devices if device.uuid)
    return Machine(
        fingerprint=digest(ORNN, inventory.cpu_model, sorted(d.name or "" for d in devices)),
        host_id=digest(uuids)[:16] if uuids else None,
        cpu=Cpu(model=inventory.cpu_model or None, usable_cores=0),
        devices=devices,
    )


def to_result(report: OrnnReport) -> Result:
    """Scored by jido's rules against that tool's constants."""
    sections = {section.name: section for section in report.sections}
    metrics = {name: section.metrics for name, section in sections.items()}
    per_gpu = _at(metrics, "compute", "per_gpu")
    measured = len(per_gpu) if isinstance(per_gpu, Mapping) else 0
    machine = _machine(report, min(max(len(report.system_inventory.gpus), measured), MAX_GPUS))
    devices = [device.id for device in machine.devices]
    qualification = Qualification(imported_from=ORNN, devices=devices)
    pytorch = report.system_inventory.pytorch_version
    result = Result(
        kind="qualify",
        run_id=report.report_id,
        created_at=in_utc(TypeAdapter(datetime).validate_python(report.created_at)),
        complete=not any(each.status in ("pending", "running") for each in report.sections),
        settings=Settings(),
        machine=machine,
        environment=Environment(
            os=report.system_inventory.os_info or None,
            backends={"pytorch": Software(available=True, version=pytorch)} if pytorch else {},
        ),
        qualification=qualification,
    )
    for section, case, value, own_error in _items(metrics, devices):
        name, given = str(case.params["benchmark"]), sections.get(section)
        step = Step(
            benchmark=name, section=section, devices=[case.device] if case.device else devices
        )
        figure = _figure(value)
        # A section is called completed even when each of its items failed.
        failed = given and given.status in ("failed", "timeout") and (given.error or given.status)
        error = own_error or (None if figure else failed)
        if error == NO_HARDWARE:  # Only in a report that jido wrote.
            step.status, case.status = "skipped", "unsupported"
            case.reason = step.reason = error
        elif error:
            case.status = "crashed"
            case.reason = step.reason = " ".join(str(error).split())[:400]
            step.failed = True
        elif figure:
            step.status = "produced"
            if section == "compute":
                case.tflops = figure
            else:
                metric = "bandwidth" if section == "memory" else "busbw"
                case.metrics = [
                    Metric(name=metric, value=figure, unit="GB/s", higher_is_better=True)
                ]
        else:
            step.status = "skipped" if given and given.status == "skipped" else "missing"
            case.status = "skipped"
            case.reason = step.reason = "the report has no figure for it"
        qualification.steps.append(step)
        result.results.append(case)
    qualification.scores = score(result, named_profile(ORNN_PROFILE, len(devices)))
    qualification.scores.notes += _claimed(report)
    qualification.health = health_of(result)
    return result


def _claimed(report: OrnnReport) -> list[str]:
    claim = report.scores
    if claim.ornn_i is None and claim.ornn_t is None:
        return []
    i, t = ("none" if each is None else f"{each:.1f}" for each in (claim.ornn_i, claim.ornn_t))
    return [f"The report itself says: Ornn-I {i}, Ornn-T {t}, {claim.qualification or 'no grade'}."]


def _rate(case: Case) -> float | None:
    figure = headline(case)
    return figure[0] if figure and not case.emulated else None


def _compute(cases: dict[str, list[Case]], devices: list[str]) -> dict[str, Any]:
    per_gpu: dict[str, dict[str, Any]] = {f"gpu_{n}": {} for n in range(len(devices))}
    for dtype in DTYPES:
        for case in (each for each in cases[f"matmul_max_{dtype}"] if each.device in devices):
            item: dict[str, Any] = {"best": None, "error": case.reason}
            if (tflops := _rate(case)) and case.shape:
                item["best"] = {
                    **dict(zip("mkn", map(int, case.shape.split("x")), strict=False)),
                    "tflops": tflops,
                }
            per_gpu[f"gpu_{devices.index(case.device or '')}"][dtype] = item
    return {"gpu_count": len(devices), "per_gpu": per_gpu}


def _memory(cases: dict[str, list[Case]], devices: list[str]) -> dict[str, Any]:
    """That tool scores every GPU by `max`, so the weakest GPU's figure goes there."""
    results: dict[str, Any] = {}
    for test, benchmark in COPIES.items():
        own = cases[benchmark]
        rows = [
            [rate for c in own if c.device == device and (rate := _rate(c))] for device in devices
        ]
        if failure := next((case for case in own if case.failed), None):
            results[test] = {"error": failure.reason or failure.status}
        elif all(rows):
            least = min(map(min, rows))
            totals = {"sum": sum(map(sum, rows)), "min": least, "max": least}
            results[test] = {"bandwidth_matrix": rows, **totals, "error": None}
    return {"nvbandwidth_results": results}


def _interconnect(cases: dict[str, list[Case]], devices: list[str]) -> dict[str, Any]:
    own = {test: cases[name][0] for test, name in COLLECTIVES.items() if cases[name]}
    rates = {test: rate for test, case in own.items() if (rate := _rate(case))}
    return {
        "bus_bandwidth_summary": {t: {"avg_busbw": r, "max_busbw": r} for t, r in rates.items()},
        "nccl_results": {test: {"error": case.reason} for test, case in own.items()},
    }


def _section(name: str, steps: list[Step], metrics: dict[str, Any]) -> ornn.OrnnSection:
    section = ornn.OrnnSection(
        name=_SECTION_NAMES.get(name, name), status="completed", metrics=metrics
    )
    if failure := next((step for step in steps if step.failed), None):
        section.status, section.error = "failed", failure.reason
    elif all(step.status == "skipped" for step in steps):
        section.status = "skipped"
    return section


def _known(components: dict[str, float | None]) -> dict[str, float]:
    return {name: ratio for name, ratio in components.items() if ratio is not None}


def _scores(scores: Scores, uuids: list[str], whole: bool) -> ornn.OrnnScores:
    """Only what that tool's own formulas can confirm from the components."""
    trains = len(uuids) > 1
    ornn_i, ornn_t = (scores.ornn_i, scores.ornn_t if trains else None) if whole else (None, None)
    known = (ornn_i is not None) + (ornn_t is not None)
    notes = scores.notes if trains or scores.ornn_t is None else [_ONE_GPU.format(scores.ornn_t)]
    return ornn.OrnnScores(
        ornn_i=ornn_i,
        ornn_t=ornn_t,
        qualification=cast(ornn.OrnnGrade, scores.grade) if known == 2 else None,
        components=_known(scores.components) if whole else {},
        score_status=("error", "partial", "valid")[known],
        score_status_detail=" ".join(notes if whole else ["A GPU is missing."]) or None,
        aggregate_method="minimum",
        per_gpu_scores=[
            ornn.OrnnGpuScore(
                gpu_uuid=uuid,
                ornn_i=gpu.ornn_i,
                ornn_t=gpu.ornn_t if trains else None,
                components=_known(gpu.components),
            )
            for uuid, gpu in zip(uuids, scores.per_gpu, strict=True)
        ],
    )


def to_report(result: Result) -> ornn.OrnnReport:
    qualification = result.qualification
    gpus = Node.of(result).gpus if qualification else []
    if not (qualification and gpus):
        raise UsageError("only a qualification of GPUs can be sent as an ornn-bench report.")
    cases, devices, steps = by_benchmark(result), [gpu.id for gpu in gpus], qualification.steps
    builders = {"compute": _compute, "memory": _memory, "interconnect": _interconnect}
    pytorch = result.environment.backends.get("pytorch")
    listed = [
        ornn.OrnnGpu(
            uuid=gpu.uuid or f"{result.machine.host_id or 'gpu'}-{number}",
            name=gpu.name or "",
            driver_version=gpu.driver_version or "",
            cuda_version=gpu.cuda_version or "",
            memory_total_mb=(gpu.memory_bytes or 0) >> 20,
        )
        for number, gpu in enumerate(gpus)
    ]
    report = ornn.OrnnReport(
        report_id=f"{result.run_id}-ornn",  # So that both forms of a run can be stored.
        created_at=result.created_at.isoformat(),
        system_inventory=ornn.OrnnInventory(
            gpus=listed,
            os_info=result.environment.os or "",
            cpu_model=result.machine.cpu.model or "",
            numa_nodes=result.machine.cpu.numa_nodes or 0,
            pytorch_version=(pytorch and pytorch.version) or "",
        ),
        sections=[
            _section(
                name,
                [step for step in steps if step.section == name],
                builders[name](cases, devices) if name in builders else {},
            )
            for name in dict.fromkeys(step.section for step in steps)
        ],
        manifest={
            "entries": [
                {
                    "section": _SECTION_NAMES.get(s.section, s.section),
                    "artifact": " ".join([s.benchmark, *s.devices]),
                    "status": s.status,
                    "reason": s.reason,
                }
                for s in steps
            ],
            "summary": dict(Counter(step.status for step in steps)),
        },
    )
    rescored = to_result(report).qualification
    assert rescored
    report.scores = _scores(
        rescored.scores, [gpu.uuid for gpu in listed], not absent_gpus(qualification)
    )
    return report
