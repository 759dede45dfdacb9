"""The training steps: every device's gradients, then its speed alone, then all together."""

from collections import Counter
from collections.abc import Mapping, Sequence

from jido.analysis.grouping import grouped
from jido.analysis.runbook import decoder_flops
from jido.harness.group import or_raise
from jido.harness.placement import Placement
from jido.harness.process import Failure
from jido.qualify import shapes, traffic
from jido.qualify.bench import Bench, NotApplicable, blank_case
from jido.qualify.workers import Fields
from jido.schema.qualification import Integrity
from jido.schema.result import Case, Work
from jido.wire import Message

STEP_S = 0.15
"""An H100's, for the whole decoder."""

# cuBLAS reads it at its first call, so the training steps get new workers. That also keeps it
# away from the scored matmuls.
_DETERMINISTIC = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
_PROMISE_TO_REPEAT = ("cuda", "cpu")
_PATIENCE_S = 30.0


def _problem(bench: Bench, placement: Placement) -> Fields:
    bench.workers.double_as_ranks(_DETERMINISTIC)
    return {"shape": bench.scale.decoder, "dtype": bench.working_dtype(placement)}


def _case(name: str, op: str, device: str | None, problem: Fields, **params: int) -> Case:
    batch, length, *_ = shape = problem["shape"]
    case = blank_case(name, op, device, problem["dtype"], "x".join(map(str, shape)), **params)
    if op == "train":
        case.params |= {"batch": batch, "sequence_length": length}
        case.work = Work(flops=batch * length * decoder_flops(*shape[1:]), bytes_moved=0)
    return case


def judge_digests(digests: Mapping[str, Sequence[str]], promised: bool) -> dict[str, Failure]:
    """Of identical devices, by id. `promised`: PyTorch repeats itself on their kind."""
    steady = {device: own[0] for device, own in digests.items() if len(set(own)) == 1}
    if not steady and (len(digests) > 1 or not promised):  # Then it is the software.
        reason = "PyTorch does not repeat its gradients here"
        return dict.fromkeys(digests, Failure("unsupported", reason))
    differing = Failure("incorrect", "the same step gave two sets of gradients")
    found = {device: differing for device in digests if device not in steady}
    counts = Counter(steady.values())
    usual = next((each for each, count in counts.items() if 2 * count > len(steady)), None)
    reason = f"its gradients differ from those on which {counts[usual or '']} identical GPUs agree"
    if usual is None:
        reason = (
            f"{len(steady)} identical GPUs disagree on their gradients, and no majority shows "
            "which is wrong"
        )
    return found | {d: Failure("incorrect", reason) for d, own in steady.items() if own != usual}


def gradients(bench: Bench, name: str, placements: Sequence[Placement]) -> list[Case]:
    problems = {each: _problem(bench, each) for each in placements}
    bench.workers.start_on(placements)
    bench.mark()
    requests = {each: Message("gradients", problem) for each, problem in problems.items()}
    outcomes = bench.workers.on_each(requests, _PATIENCE_S)
    digests = {p: own.fields["digests"] for p, own in outcomes.items() if isinstance(own, Message)}
    for twins in grouped(digests, shapes.model_of).values():
        promised = twins[0].kind in _PROMISE_TO_REPEAT
        failures = judge_digests({each.id: digests[each] for each in twins}, promised)
        for each in twins:
            own, outcomes[each] = digests[each], failures.get(each.id, outcomes[each])
            bench.integrity[name, each.id] = Integrity(
                compared=len(own),
                mismatched=len(own) - own.count(own[0]),
                exact=True,
                digest=own[0],
            )
    return [
        bench.measure(
            _case(name, "gradients", each.id, problems[each]),
            lambda each=each: or_raise(outcomes[each]).fields,  # type: ignore[misc]
            watched=False,
        )
        for each in placements
    ]


def alone(bench: Bench, name: str, placement: Placement) -> list[Case]:
    problem, scale = _problem(bench, placement), bench.scale
    bench.workers.start_on([placement])
    bench.mark()
    # With the three steps that size its rounds, that lets the power cap settle.
    times = {"seconds": scale.measure_s, "heat_s": max(scale.heat_s - 3 * STEP_S, 0.0)}
    request = Message("train", {**problem, **times})
    return bench.on(placement, _case(name, "train", placement.id, problem), request)


def together(bench: Bench, name: str, placements: Sequence[Placement]) -> list[Case]:
    """Its figures are those of one rank."""
    if (ranks := bench.workers.ranks) < 2:
        raise NotApplicable("a collective needs two GPUs")
    problems = [_problem(bench, each) for each in placements]
    if any(each != problems[0] for each in problems):
        raise NotApplicable("the GPUs train in different dtypes")
    request = Message("train_together", {**problems[0], "seconds": bench.scale.measure_s})

    def step() -> Fields:
        answers = bench.workers.together(request, _PATIENCE_S)
        if len({each["digests"][0] for each in answers}) > 1:
            raise Failure("incorrect", "the ranks' gradients differ after they were exchanged")
        return traffic.slowest_of(answers)

    case = _case(name, "train", None, problems[0], ranks=ranks)
    return [bench.measure(case, lambda: traffic.despite_set_up(bench, "all_reduce", step))]
