"""The reference worker: it draws operands, knows the right answers, and judges outputs.

It hands out operands and an outbox, as handles to shared buffers. The answers never leave it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from jido.backends.adapter import Target
from jido.backends.engine import ModelFile
from jido.ops import Problem
from jido.ops.check import Trial, depends_on_inputs, is_checkable, is_lax, judge
from jido.ops.draw import draw_trial, hard_trials, uneven_trials
from jido.ops.fp16_sums import judge_with_fp16_sums
from jido.ops.gaps import is_float
from jido.ops.lookup import problem_in
from jido.wire import Message
from jido.worker import buffers, memory
from jido.worker.buffers import HOST, Handle, SharedBuffer
from jido.worker.failures import absent_reply
from jido.worker.model_reference import ModelWorkload

_USUAL_TRIALS = 2
# Each kind of further trial has its own numbers, whichever kind is asked for first.
_FIRST_NUMBERS = {"uneven": _USUAL_TRIALS, "hard": _USUAL_TRIALS + 1}
_MOST_WIDE_OUTPUT = 1 << 24


class TrialSource(Protocol):
    """Work with inputs and right answers, in the arrays of one library on one device."""

    memory: str | None
    """The kind of buffer in which it can compute."""
    call_s: float
    """How long a call is known to take."""

    def draw(self, first: Trial | None) -> Trial:
        """The first trial or, given that, one with its weights and new activations."""

    def hard(self, first: Trial) -> Iterator[tuple[str, Trial]]:
        """Trials with large values, each with the name of the operand that has them."""

    def uneven(self, first: Trial) -> Iterator[tuple[str, Trial]]:
        """At most one trial, with signed and uneven values where `first` may lack them."""

    def shared(self, values: Any, memory: str) -> Any:
        """One of its arrays, as a buffer of that kind takes it."""

    def own(self, values: Any) -> Any:
        """A buffer's array as one of its own."""


class HostOperation:
    """An operation on NumPy, whose reference is the authority."""

    memory: str | None = HOST
    call_s = 0.0

    def __init__(self, problem: Problem, users_code: bool) -> None:
        self._problem, self._users_code = problem, users_code

    def draw(self, first: Trial | None) -> Trial:
        # A backend that got all of the first right is held to a sample of the second.
        return draw_trial(self._problem, first, whole=self._users_code or not first)

    def hard(self, first: Trial) -> Iterator[tuple[str, Trial]]:
        return hard_trials(first)

    def uneven(self, first: Trial) -> Iterator[tuple[str, Trial]]:
        return uneven_trials(first)

    def shared(self, values: Any, memory: str) -> Any:
        return values

    def own(self, values: Any) -> Any:
        return values


class _Held:
    """A workload's trials, and the buffers that it has handed out."""

    def __init__(self, workload: TrialSource, user_file: str | None, usual: int) -> None:
        self.workload, self.user_file = workload, user_file
        self.trials: dict[int, Trial] = {}
        self._further: dict[str, list[tuple[int, str, bool]]] = {}
        self._operands: dict[tuple[int, str], tuple[SharedBuffer, Handle]] = {}
        self._outboxes: dict[tuple[str, str], tuple[SharedBuffer, Handle]] = {}
        for number in range(usual):
            self._keep(number, workload.draw(self.trials.get(0)))
        self.usual = list(self.trials.values())

    def further(self, kind: str) -> list[tuple[int, str, bool]]:
        """Each trial's number and name, and whether its answer is far from the first one's."""
        if kind not in self._further:
            first, found, is_users = self.trials[0], [], self.user_file is not None
            made = getattr(self.workload, kind)(first)
            for number, (name, trial) in enumerate(made, _FIRST_NUMBERS[kind]):
                self._keep(number, trial)
                found.append((number, name, is_users and depends_on_inputs(trial, first)))
            self._further[kind] = found
        return self._further[kind]

    def _keep(self, number: int, trial: Trial) -> None:
        self.trials[number] = trial
        if self.workload.memory:
            self._share(number, self.workload.memory)

    def _share(self, number: int, memory: str) -> Handle:
        """The weights are with the first trial only."""
        if (number, memory) not in self._operands:
            trial, workload = self.trials[number], self.workload
            declared = enumerate(trial.problem.operands)
            positions = [at for at, operand in declared if not (number and operand.constant)]
            arrays = [workload.shared(trial.operands[at], memory) for at in positions]
            buffer, handle = buffers.allocate(memory, list(map(buffers.form_of, arrays)))
            views = buffers.arrays_at(buffer, buffers.fill(buffer, arrays))
            self._operands[number, memory] = buffer, handle
            if memory == workload.memory:  # One copy is enough.
                for at, view in zip(positions, views, strict=True):
                    trial.operands[at] = workload.own(view)
        return self._operands[number, memory][1]

    def handles(self, number: int, memory: str) -> dict[str, Handle]:
        if number >= _USUAL_TRIALS:
            self.further("hard" if number >= _FIRST_NUMBERS["hard"] else "uneven")
        operands, activations = self._share(0, memory), self._share(number, memory)
        if number == 0:
            pairs = zip(operands["places"], self.trials[0].problem.operands, strict=True)
            activations = {**operands, "places": [at for at, each in pairs if not each.constant]}
        _, outbox = self.outbox(number, memory)
        return {"operands": operands, "activations": activations, "outbox": outbox}

    def outbox(self, number: int, memory: str) -> tuple[SharedBuffer, Handle]:
        """The trials share one, unless a hard trial's outputs are larger."""
        forms = _output_forms([*self.usual, self.trials[number]])
        if (key := (repr(forms), memory)) not in self._outboxes:
            self._outboxes[key] = buffers.allocate(memory, forms)
        return self._outboxes[key]


def _output_forms(trials: Sequence[Trial]) -> list[buffers.Form]:
    """With room for 64 bits, except in large floats. A size may depend on the values."""
    problem, forms = trials[0].problem, list[buffers.Form]()
    for answers in zip(*(each.answers for each in trials), strict=False):
        size = max(math.prod(each.shape) for each in answers)
        plain = size > _MOST_WIDE_OUTPUT and is_float(answers[0].values) and answers[0].tolerance
        forms.append(([size], "f4") if plain else ([max(size, 1 << 12)], "f8"))
    for operand in (each for each in problem.inputs if each.in_place):
        forms.append((operand.shape, "f8" if operand.dtype else "f4"))
    return forms


class ReferenceServer:
    def __init__(self) -> None:
        self.user_file: str | None = None
        self._held: dict[int, _Held] = {}
        self._torch: Any = None
        self._model: ModelWorkload | None = None
        memory.keep_freed_memory()

    def open(self, request: Message) -> Message:
        """Import PyTorch, and prove that it computes right on the target."""
        module = memory.imported("jido.worker.torch_reference")
        self._torch = module.TorchReference(Target(**request.fields["target"]))
        return Message("ok", {"memory": self._torch.memory})

    def describe(self, request: Message) -> Message:
        self.user_file = request.fields["path"]
        return Message("ok", import_module("jido.worker.module_facts").describe(**request.fields))

    def load(self, request: Message) -> Message:
        fields = request.fields
        self.user_file = fields["module"]["path"] if fields["module"] else fields["op_file"]
        problem = problem_in(fields)
        workload: TrialSource = HostOperation(problem, fields["users_code"])
        if fields["on_pytorch"]:
            workload = self._on_pytorch(problem, fields["most_answer_bytes"])
        usual = 1 if fields["called_once"] else _USUAL_TRIALS
        with np.errstate(all="ignore"):
            held = self._held[fields["slot"]] = _Held(workload, self.user_file, usual)
        checkable = is_checkable(held.trials[0])
        facts = {
            "upstream_shapes": held.trials[0].problem.upstream_shapes,
            "call_s": workload.call_s,
            "checkable": checkable,
            "lax": checkable and any(map(is_lax, held.usual)),
            "weak": checkable and fields["is_users"] and not depends_on_inputs(*held.usual),
        }
        return self._done(facts)

    def _on_pytorch(self, problem: Problem, most_answer_bytes: int) -> TrialSource:
        from jido.worker.modules import ModuleWorkload
        from jido.worker.torch_reference import DeviceOperation

        if problem.op.module:
            return ModuleWorkload(self._torch, problem, most_answer_bytes)
        return DeviceOperation(self._torch, problem)

    def further(self, request: Message) -> Message:
        with np.errstate(all="ignore"):
            return self._done({"found": self._named(request).further(**request.fields)})

    def other_size(self, request: Message) -> Message:
        held = self._named(request)
        return self._done({"found": held.workload.other_size(held.trials[0])})  # type: ignore[attr-defined]

    def share(self, request: Message) -> Message:
        return self._done(self._named(request).handles(**request.fields))

    def judge(self, request: Message) -> Message:
        """The outbox is then wiped, since a right output is as good as the answer."""
        held, fields = self._named(request), request.fields
        outbox, _ = held.outbox(fields["trial"], fields["memory"])
        outputs = list(map(held.workload.own, buffers.arrays_at(outbox, fields["places"])))
        check = judge_with_fp16_sums if fields["fp16_sums"] else judge
        judgement = check(outputs, held.trials[fields["trial"]])
        del outputs
        outbox.clear(max((buffers.end_of(each) for each in fields["places"]), default=0))
        return self._done(asdict(judgement))

    def export(self, request: Message) -> Message:
        held = self._named(request)
        path = held.workload.export(held.trials[0], Path(request.fields["folder"]))  # type: ignore[attr-defined]
        return Message("ok", {"path": str(path)})

    def model(self, request: Message) -> Message:
        """Any request about a whole model."""
        fields = request.fields
        file, action = ModelFile(**fields.pop("file")), fields.pop("action")
        self.user_file = file.path
        try:
            if file.loss and not self._model:
                self._model = import_module("jido.worker.training_reference").TrainingWorkload(file)
            self._model = self._model or ModelWorkload(file)
            return Message("ok", getattr(self._model, action)(**fields))
        except ModuleNotFoundError as error:
            return absent_reply(error)

    def release(self, request: Message) -> Message:
        if getattr(self._held.pop(request.fields["slot"], None), "user_file", None):
            memory.return_freed_memory()
        return self._done({})

    def is_spoiled_by(self, request: Message) -> bool:
        return bool(self._torch and self._torch.is_spoiled())

    def _named(self, request: Message) -> _Held:
        held = self._held[request.fields.pop("slot")]
        self.user_file = held.user_file
        return held

    def _done(self, fields: dict[str, Any]) -> Message:
        if self._torch:
            self._torch.rest()
        return Message("ok", fields)
