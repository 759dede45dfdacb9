"""Put a recommendation together."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from jido.analysis.comparison.ranking import Row
from jido.hardware.scan import scan
from jido.recommend import estimates, evidence, kernels, launch, measured_models, picks, settings
from jido.recommend.model import plan_model
from jido.recommend.question import Question
from jido.recommend.target import Hardware, choose_target, is_minor
from jido.schema.machine import Scan
from jido.schema.recommendation import EngineSettings, KernelPick, Pick, Recommendation
from jido.schema.record import Notice
from jido.schema.result import Result


def recommend(question: Question) -> Recommendation:
    here = scan(replay=question.replay)
    notices: list[Notice] = []
    results = evidence.read_results(question.results, here.machine, notices)
    may_move = bool(question.results) and question.replay is None
    found, results = evidence.settle_machine(results, here, may_move, notices)
    target = choose_target(found, found is here and question.replay is None, question.devices)
    answer = advise(question, target, results)
    answer.notices[:0] = notices
    return answer


def _asked(
    question: Question, rows: Sequence[Row], timed: Sequence[Row], dtype: str, backend: Pick
) -> Iterator[KernelPick]:
    for asked in question.problems:
        op = asked.op.name
        usual = replace(asked, dtype=picks.timed_in(timed, dtype, op))
        problem = asked if question.dtypes else usual
        wrong = picks.wrong_in([row for row in rows if row.case.op == op], problem.dtype)
        unmeasured = f"No {op} has been timed in {problem.dtype}"
        usable = backend.value not in wrong
        yield kernels.for_problem(problem, timed) or KernelPick(
            op=op,
            dtype=problem.dtype,
            shape=problem.shape_text,
            value=backend.value if usable else None,
            reason=unmeasured
            + (": this is the general choice." if usable else " with right answers."),
        )


def _hardware_notices(found: Scan, target: Hardware, asked: Sequence[str]) -> Iterator[Notice]:
    yield from found.environment.findings
    for device in found.machine.devices if target.kind == "cpu" and not asked else ():
        if device.kind == "gpu" and device.state != "no_driver" and is_minor(device):
            message = f"{device.name or device.id} is integrated; try --device {device.id} too."
            yield Notice(code="integrated_gpu", message=message)


def advise(question: Question, target: Hardware, results: Sequence[Result]) -> Recommendation:
    rows = evidence.rows_on(target.place, results, target.scan)
    threads = picks.threads(target, rows)
    count = int(threads.value or 1)
    timed = kernels.at_threads(kernels.sound(rows), count)
    dtype = picks.dtype(target, rows, timed)
    name = dtype.value or "fp32"
    backend = picks.backend(target, rows, timed, name)
    if backend.basis == "estimate" and backend.value:
        backend = measured_models.backend(rows) or backend
    # Its layers on the host want every core, where feeding one GPU wants only a share.
    cores = count if target.kind == "cpu" else estimates.thread_count(target.scan.machine.cpu)[0]
    plan = plan_model(question, target, results, name, cores) if question.subject else None

    def safe(engine: str) -> str:
        return "fp32" if engine in picks.wrong_in(rows, name) else name

    bare_vllm = launch.bare_vllm(target) if target.runs_vllm else None
    engines = EngineSettings(
        variables=settings.variables(target, count),
        pytorch=settings.pytorch(target, safe("pytorch"), count, backend.value),
        onnxruntime=settings.onnxruntime(target, safe("onnxruntime"), count),
        openvino=settings.openvino(target, safe("openvino"), count),
        llama_cpp=plan.llama_cpp if plan else launch.bare_llama_cpp(target, cores),
        vllm=plan.vllm if plan else bare_vllm,
        suite=settings.suite(target, name, count, plan.advice.geometry if plan else None),
    )
    asked = list(_asked(question, rows, timed, name, backend))
    return Recommendation(
        fingerprint=target.scan.machine.fingerprint,
        device=target.place.id,
        device_name=target.name,
        backend=backend,
        install=estimates.install(backend.value, target) if backend.value else None,
        dtype=dtype,
        threads=threads,
        attention=picks.attention(target, rows, timed, name),
        kernels=asked or list(kernels.overview(timed)),
        measured_models=list(measured_models.picks(rows)),
        model=plan.advice if plan else None,
        settings=engines,
        notices=[
            *evidence.caveats(rows, target.scan),
            *evidence.left_out(target.place, results, target.scan),
            *(plan.notices if plan else ()),
            *_hardware_notices(target.scan, target, question.devices),
        ],
    )
