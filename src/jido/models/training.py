"""`jido model --train`: check a whole training step against fp32, and time it."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from jido.analysis.derive.training import MOST_ERROR
from jido.dtypes import DTYPES
from jido.errors import UsageError
from jido.hardware.resources import free_bytes
from jido.harness.cases import Observed, build_case
from jido.harness.group import WorkerGroup, WorkerSpec
from jido.harness.placement import Placement
from jido.harness.process import Failure, Worker
from jido.harness.sampler import Sampler
from jido.harness.scheduler import Scheduler, TimeLeft
from jido.harness.session import Session
from jido.models import plan
from jido.models.engine import LOAD_LIMIT_S, Absent, ModelEngine, Params
from jido.models.forward import Forward
from jido.models.inputs import OwnInputs
from jido.models.measurer import load, require_a_measurement, scheduler_for
from jido.models.options import thread_counts
from jido.models.original import Original
from jido.models.sources import Source
from jido.ops.check import Judgement
from jido.schema.machine import Scan
from jido.schema.model import Quality
from jido.schema.record import Notice
from jido.schema.result import Case, Result, Work
from jido.schema.settings import Settings
from jido.timing.blocks import Block
from jido.wire import Message

_ALLOWANCE_S, _PATIENCE_S, _FIRST_GUESS_S = 3.0, 2.0, 40.0
_OVER_SENSITIVITY = 4
_MOST_BLOCKS_SKIPPED = 4
# A step reads the weights twice, and writes their gradients. Then the optimizer has its turn.
_WEIGHT_PASSES = {"adamw": 3 + 7, "sgd": 3 + 3}
_NEIGHBOUR_SHARE = 0.5


def admit(sources: Sequence[Source]) -> None:
    """Mark models to be loaded for training, or refuse them."""
    for source in sources:
        facts = source.facts
        if facts.format in ("onnx", "gguf"):
            raise UsageError(
                f"--train needs a PyTorch model, and {facts.name} is in {facts.format.upper()}, "
                "which has no backward pass. Name the model that it was made from."
            )
        if facts.quantization:
            raise UsageError(f"--train needs full-precision weights, and {facts.name} has none.")
        source.loss = "next_token" if source.is_causal else "targets"
        source.is_causal = False


class TrainingEngine(ModelEngine):
    @property
    def optimizer(self) -> str:
        return self.options.optimizer or "adamw"

    def launch(self, number: int) -> WorkerSpec:
        spec = super().launch(number)
        assert spec.opening
        order = {**spec.opening.fields["order"], "optimizer": self.optimizer}
        opening = Message("open", {"engine": ".torch_training", "order": order})
        return replace(spec, server="training", opening=opening)


def engines_for(
    original: Original, placement: Placement, settings: Settings, found: Scan, own: OwnInputs | None
) -> Iterator[list[TrainingEngine]]:
    """Each list has those that do the same work. Mixed precision is the default where native."""
    assert settings.model
    source, cpu, native = original.source, found.machine.cpu, plan.native(placement, found)
    on_pytorch = settings.model_copy(update={"backend": ["pytorch"]})
    modes = plan.implementations(source, placement, on_pytorch, found, original)
    mixed = [x for x in ("bf16", "fp16")[: 2 if placement.device else 1] if x in native]
    counts: Sequence[int | None] = thread_counts(settings) or [None]
    for threads in counts[: 1 if placement.device else None]:
        for dtype in settings.model.dtype or mixed[:1] or ["fp32"]:
            yield [
                TrainingEngine(source, who, dtype, settings, cpu, threads, own_inputs=own)
                for who in modes
            ]


def room_bytes(placement: Placement) -> int:
    """The memory that a training process can have."""
    shares_host = not placement.device or placement.device.unified_memory
    return (not shares_host and placement.memory_bytes) or free_bytes() * 4 // 5


def _unchecked(why: str) -> Notice:
    message = f"{why}, so its loss and gradients were only checked to be finite."
    return Notice(code="unchecked", message=message)


@dataclass(eq=False)
class Step(Forward):
    """A training step of one variant at one point, in a worker of its own."""

    engine: TrainingEngine
    reference: dict[str, Any] = field(default_factory=dict)
    """What the reference worker says of it. Empty if it could not take the step."""

    def named_case(self) -> Case:
        params: dict[str, Any] = {**self.point, "optimizer": self.engine.optimizer}
        case = self.engine.named_case("train", params)
        case.samples_per_call = self.batch
        if flops := self.reference.get("flops"):
            moved = _WEIGHT_PASSES[self.engine.optimizer] * self.reference["trained_bytes"]
            case.work = Work(flops=flops, bytes_moved=moved)
        return case

    def prepare(self) -> None:
        """Before its worker starts, so that the two do not need their memory at once."""
        self.make_file()
        try:
            self.reference = self.original.ask(self.point, "train", dtype=self.engine.dtype)
        except Failure as failure:
            if failure.status not in ("out_of_memory", "timeout"):
                raise
            self.found.notices.append(_unchecked("The step is too large for fp32 on the host"))

    def bind(self, workers: Sequence[Worker], whole: bool = True) -> None:
        (worker,), found, self.workers = workers, self.found, workers
        self._check_gradients(worker)
        order = {"key": "", "variant": self.variant, "feeds": self.original.batch(self.point)}
        reply = worker.ask(Message("bind", order), LOAD_LIMIT_S).fields
        if "absent" in reply:
            raise Absent.of(reply["absent"])
        found.compile_s = (found.compile_s or 0.0) + reply["load_s"]
        found.peak_bytes, self.per_call_s = reply["peak_bytes"], reply["per_call_s"]
        self.engine.note_facts(found, reply["facts"])

    def _check_gradients(self, worker: Worker) -> None:
        original, found, known = self.original, self.found, self.reference
        order = {
            "variant": self.variant,
            "feeds": known.get("offer") or original.batch(self.point),
            "copies": known.get("copies", 1),
            "has_dropout": known.get("has_dropout", False),
        }
        reply = worker.ask(Message("gradients", order), LOAD_LIMIT_S).fields
        found.compile_s = (found.compile_s or 0.0) + reply["took_s"]
        off = original.ask(
            self.point, "judge_gradients", key=known.get("key"), offer=reply["offer"]
        )
        if "fault" in off:
            raise Failure("incorrect", off["fault"])
        if not known:
            return
        if known["is_random"]:
            found.notices.append(_unchecked("The model draws random numbers even without dropout"))
            return
        dtype, error = self.engine.dtype, off["relative"]
        most = max(DTYPES[dtype].model_tolerance or 0, _OVER_SENSITIVITY * known["sensitivity"])
        if error > most:
            found.judgement = Judgement(error, off["max_abs"])
            fault = f"it differs by {error:.1e} from the reference; {dtype} allows {most:.1e}"
            raise Failure("incorrect", fault)
        if error > MOST_ERROR:
            why = f"Rounding to {dtype} alone moves this model's gradients too far to judge them"
            found.notices.append(_unchecked(why))
            return
        found.judgement = Judgement(error, off["max_abs"])
        name, kind = original.source.facts.name, original.input_kind
        found.quality = Quality(against=name, inputs=kind, samples=known["samples"])

    def sampler(self, **plan: Any) -> Sampler:
        """A block in which the loss scaler skipped a step is taken again."""
        sampler = super().sampler(**{"allowance_s": _ALLOWANCE_S, **plan})
        time_block, found = sampler.time_block, self.found

        def whole_steps(process: int, samples: int, calls: int, settle_s: float) -> Block | None:
            with found.failing_alone():
                for _ in range(_MOST_BLOCKS_SKIPPED):
                    if (block := time_block(process, samples, calls, settle_s)) is None:
                        return None
                    after = self.engine.ask(self.workers[process], Message("after_steps")).fields
                    found.peak_bytes = after["peak_bytes"]
                    if not after["skipped"]:
                        return block
                raise Failure("incorrect", "its gradients keep overflowing, so steps are skipped")
            return None

        sampler.time_block = whole_steps
        return sampler


@dataclass
class Trainer:
    """Measures one model's steps on one device."""

    session: Session
    workers: WorkerGroup[ModelEngine]
    scheduler: Scheduler
    original: Original

    def ready(self, engine: TrainingEngine, point: Params, most_bytes: int | None = None) -> Step:
        """`most_bytes` lowers the limit on its process's memory."""
        step, sizes = Step(self.original, engine, point, Observed()), map(str, point.values())
        self.session.announce(f"training {engine.who.label} {engine.dtype} {' x '.join(sizes)}")
        with step.found.failing_alone():
            step.prepare()
            (worker,) = load(self.session, self.workers, engine, step.found, 1)
            if most_bytes and not engine.who.placement.device:
                worker.memory_limit_bytes = min(worker.memory_limit_bytes or most_bytes, most_bytes)
            step.bind([worker])
            step.found.sampler = step.sampler()
        if step.found.failure:
            self.workers.stop(engine)
        return step

    def time(self, steps: Sequence[Step]) -> list[Case]:
        """In turns. Their workers then end, so that no case's peak holds another's memory."""
        self.scheduler.time([each.found for each in steps], steps[0].engine.threads, _PATIENCE_S)
        self.workers.stop()
        cases, machine = [], self.session.result.machine
        for step in steps:
            if not (isinstance(step.found.failure, Absent) and step.engine.who.env):
                facts = {"method": "wall_clock", "interleaved": len(steps) > 1}
                timing = sampler.timing(**facts) if (sampler := step.found.end_rounds()) else None
                cases.append(build_case(step.named_case(), step.found, machine, timing))
        self.session.add(cases)
        return cases


@contextmanager
def trainer_for(session: Session, original: Original, placement: Placement) -> Iterator[Trainer]:
    cpu = session.result.machine.cpu
    workers = WorkerGroup[ModelEngine](cpu, lambda engine, n: engine.launch(n), session.tick)
    with closing(original), workers, scheduler_for(placement, workers, original, session) as rounds:
        yield Trainer(session, workers, rounds, original)


def _has_room_for_another(steps: Sequence[Step], placement: Placement, room: int) -> bool:
    peaks = [each.found.peak_bytes or room for each in steps if not each.found.failure]
    is_exclusive = placement.device and placement.device.exclusive
    return not is_exclusive and sum(peaks) + max(peaks, default=0) < _NEIGHBOUR_SHARE * room


class TrainingJob:
    def __init__(
        self,
        result: Result,
        originals: Sequence[Original],
        placements: Sequence[Placement],
        found: Scan,
        own: OwnInputs | None,
    ) -> None:
        self.result = result
        self._tasks = [
            (original, placement, engines, point)
            for placement in placements
            for original in originals
            for engines in engines_for(original, placement, result.settings, found, own)
            for point in original.points()
        ]

    def require_a_measurement(self) -> None:
        require_a_measurement(self.result.results)

    def measure(self, session: Session) -> None:
        saved, waiting = {case.case_id for case in self.result.results}, []
        for original, placement, engines, point in self._tasks:
            steps = (Step(original, each, point, Observed()) for each in engines)
            if left := [x.engine for x in steps if x.named_case().case_id not in saved]:
                waiting.append((original, placement, left, point))
        time_left = TimeLeft(sum(len(task[2]) for task in waiting))
        session.announce("loading", lambda: max(time_left.seconds(_FIRST_GUESS_S), 1.0))
        for (original, placement), tasks in groupby(waiting, lambda task: task[:2]):
            with trainer_for(session, original, placement) as trainer:
                for *_, engines, point in tasks:
                    room, steps = room_bytes(placement), list[Step]()
                    for engine in engines:
                        steps.append(trainer.ready(engine, point))
                        if engine is engines[-1] or not _has_room_for_another(
                            steps, placement, room
                        ):
                            trainer.time(steps)
                            time_left.finish(len(steps))
                            steps = []
