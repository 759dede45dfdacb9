"""What to do about a profile's largest costs, and the commands that would confirm a gain."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from jido.analysis import operator_kinds as kinds
from jido.analysis.comparison.profiles import is_pass
from jido.analysis.derive.profile import limits_of, link_of
from jido.analysis.grouping import grouped
from jido.report import units
from jido.report.document import Facts
from jido.schema.profile import LOADING, OUTSIDE, VIEWS, ModelProfile, Operator
from jido.schema.result import Result
from jido.wording import some

_LARGE, _NOTABLE = 0.15, 0.05
"""The shares of a pass from which a cost gets a remedy: a change of the model, or a lesser one."""
_WORTH_TRYING = 0.9
_LONGEST_LAUNCH_S = 1e-3
"""Python needs far less to launch an operator, so longer gaps have another cause."""
_FULL_LINK_PCT = 65
"""Packets' headers leave a copy 75 to 85% of a link's rate."""
_BATCH_FACTOR = 4
_FUSABLE = (kinds.BATCH_NORMS, kinds.OTHER_NORMS, kinds.ELEMENTWISE, kinds.REDUCTIONS, kinds.COPIES)
_WITH_WEIGHTS = (kinds.MATMULS, kinds.CONVOLUTIONS)
_MODES = ("compiled", "graph", "channels_last")
MODEL_ENGINES = ("pytorch", "onnxruntime", "openvino", "tensorrt")


@dataclass(frozen=True)
class Remedy:
    at_stake_s: float
    text: str
    tries: Mapping[str, str] = field(default_factory=dict)
    """The options of `jido model` that would show its gain."""


def at_limit_s(row: Operator) -> float:
    """A compiler removes views and the time between operators. The unknown stays as it is."""
    if not row.is_kernel:
        return 0.0
    return row.time_s if row.limit_s is None else min(row.limit_s, row.time_s)


def _time_s(rows: Sequence[Operator]) -> float:
    return sum(row.time_s for row in rows)


def _generates(profile: ModelProfile) -> bool:
    return any(each.name == "decode" for each in profile.phases)


def _trains(result: Result) -> bool:
    return bool(result.settings.profile and result.settings.profile.backward)


class Diagnosis:
    """The remedies for one phase."""

    def __init__(self, result: Result, profile: ModelProfile, rows: Sequence[Operator]) -> None:
        self._result, self._profile, self._rows = result, profile, rows
        self._total_s, self._by_kind = _time_s(rows), grouped(rows, kinds.kind_of)
        self._on_gpu = profile.device != "cpu"
        # The other engines have compiled the model themselves.
        self._is_pytorch = profile.backend.startswith("pytorch")
        self._takes_modes = not (_trains(result) or _generates(profile))

    def remedies(self) -> list[Remedy]:
        """The largest first."""
        finders = (self._idle, self._loading, self._fusing, self._layout, self._precision)
        others = (self._batch, self._communication, self._host_copies, self._engine)
        found = [remedy for find in (*finders, *others) for remedy in find()]
        return sorted(found, key=lambda each: -each.at_stake_s)

    def _of(self, *named: str) -> list[Operator]:
        return [row for kind in named for row in self._by_kind.get(kind, [])]

    def _share(self, rows: Sequence[Operator]) -> str:
        return units.share(_time_s(rows) / self._total_s)

    def _reaches(self, rows: Sequence[Operator], share: float) -> bool:
        return _time_s(rows) >= share * self._total_s

    def _idle(self) -> Iterator[Remedy]:
        rows = self._of(OUTSIDE, VIEWS)
        if not self._reaches(rows, _LARGE):
            return
        idle_s, share, modes = _time_s(rows), self._share(rows), self._profile.modes
        calls = sum(row.calls for row in self._rows if row.is_kernel)
        most = f", mostly in {rows[0].layers[0]}" if rows[0].layers else ""
        said = f"Python and the framework take {share} between operators{most}"
        if self._on_gpu:
            said = f"The GPU is idle for {share} of the time"
        elif not self._is_pytorch:
            said = f"The engine takes {share} between operators"
        if any(each.code == "several_gpus" for each in self._profile.notices):
            yield Remedy(idle_s, f"{said}. Check that the work is spread evenly over the GPUs.")
        elif idle_s > _LONGEST_LAUNCH_S * calls or "graph" in modes:
            remedy = "Look for slow Python, I/O, a wait or a first call's setup on the host."
            why = "despite a CUDA graph" if "graph" in modes else "more than its calls explain"
            yield Remedy(idle_s, f"{said}, {why}. {remedy}")
        elif self._on_gpu:
            left = units.duration(self._total_s - idle_s)
            text = f"{said}, waiting for Python. A CUDA graph would remove that, and leave {left}"
            if self._profile.from_trace:
                text += ': try torch.compile(model, mode="reduce-overhead")'
            if reads := round(sum(x.calls for x in self._rows if "to_host" in x.params)):
                copies = "the copy" if reads == 1 else f"the {reads:,} copies"
                text += f". A graph cannot wait for a value, so check {copies} to the host"
            mode = "compiled" if _trains(self._result) else "graph"
            yield Remedy(idle_s, f"{text}.", {"--mode": mode})
        elif self._is_pytorch and "compiled" not in modes:
            yield Remedy(idle_s, f"{said}. Compiling removes most of that.", {"--mode": "compiled"})
        else:
            yield Remedy(idle_s, f"{said}. A larger batch would spread that.", self._more_batch())

    def _loading(self) -> Iterator[Remedy]:
        if self._reaches(rows := self._of(LOADING), _NOTABLE):
            text = f"Waiting for the data loader takes {self._share(rows)}. Raise its num_workers."
            yield Remedy(_time_s(rows), text)

    def _fusing(self) -> Iterator[Remedy]:
        rows, kernels_s = self._of(*_FUSABLE), _time_s([x for x in self._rows if x.is_kernel])
        # They are held against the kernels alone, which is what a graph would leave.
        large = _time_s(rows) >= _LARGE * kernels_s and self._reaches(rows, _NOTABLE / 2)
        if not (large and self._is_pytorch):
            return
        ranked = sorted(_FUSABLE, key=lambda kind: -_time_s(self._of(kind)))
        named = [kind for kind in ranked if _time_s(self._of(kind)) >= _time_s(rows) / 10]
        listed = ", ".join(f"{kind} {self._share(self._of(kind))}" for kind in named)
        text = f"Operators that mostly move data take {self._share(rows)} ({listed}). "
        if "compiled" in self._profile.modes:
            text += "They were left unfused: look for graph breaks with TORCH_LOGS=graph_breaks."
        else:
            text += "Compiling fuses them with their neighbours"
            text += ": try torch.compile(model)." if self._profile.from_trace else "."
        yield Remedy(_time_s(rows), text, {"--mode": "compiled"})

    def _layout(self) -> Iterator[Remedy]:
        own = self._of(kinds.CONVOLUTIONS)
        # Without tensor cores, a GPU prefers the channels first.
        rows = [x for x in own if x.params.get("nchw") and not (self._on_gpu and x.dtype == "fp32")]
        if self._is_pytorch and self._reaches(rows, _LARGE):
            text = (
                f"Convolutions with their channels first take {self._share(rows)}. They are "
                "usually faster in the channels_last layout."
            )
            yield Remedy(
                _time_s(rows), text, {"--mode": "channels_last"} if self._takes_modes else {}
            )

    def _precision(self) -> Iterator[Remedy]:
        rows = [row for row in self._of(*_WITH_WEIGHTS) if row.dtype in ("fp32", "tf32")]
        peaks = getattr(limits_of(self._result, self._profile), "peak_tflops", None) or {}
        half = next((x for x in ("bf16", "fp16") if peaks.get(x, 0) > peaks.get("fp32", 0)), None)
        if half and self._reaches(rows, _LARGE):
            dtype = max(rows, key=lambda row: row.time_s).dtype or "fp32"
            gain = peaks[half] / (peaks.get(dtype) or peaks[half])
            text = (
                f"Products in 32 bits take {self._share(rows)}. In {half}, the GPU's peak is "
                f"{gain:.0f} times that in {dtype}, and half as many bytes move."
            )
            yield Remedy(_time_s(rows), text, {"--dtype": half})

    def _more_batch(self) -> dict[str, str]:
        sizes = _sizes(self._result)
        return {"--batch": str(_BATCH_FACTOR * int(sizes["--batch"]))} if "--batch" in sizes else {}

    def _batch(self) -> Iterator[Remedy]:
        """Only a product whose weights are most of its traffic gains by more rows."""
        rows = [x for x in self._of(kinds.MATMULS) if x.bound == "memory" and _has_few_rows(x)]
        if self._reaches(rows, _NOTABLE) and _time_s(rows) >= _time_s(self._of(kinds.MATMULS)) / 2:
            text = (
                f"Matmuls that wait for their weights take {self._share(rows)}. A larger batch "
                "reads the weights no more often, so it would raise the throughput."
            )
            yield Remedy(_time_s(rows), text, self._more_batch())
        elif self._on_gpu and self._reaches(idle := self._of(OUTSIDE), 0.5):
            text = "A larger batch would also give the GPU more work for each launch."
            if any(each.tries for each in self._idle()):
                yield Remedy(_NOTABLE * _time_s(idle), text, self._more_batch())

    def _communication(self) -> Iterator[Remedy]:
        rows = self._of(kinds.COMMUNICATION)
        exposed_s, running_s = _time_s(rows), sum(row.running_s for row in rows)
        if not self._on_gpu or running_s < _NOTABLE * self._total_s:
            return
        text = f"Communication ({some(x.op for x in rows)}) runs for {units.duration(running_s)}, "
        if exposed_s < running_s / 1000:
            text += "and is wholly hidden behind other work."
        else:
            text += (
                f"of which {units.duration(exposed_s)} is exposed: {self._share(rows)} of the time."
            )
        if self._reaches(rows, _NOTABLE):
            text += (
                " That includes waiting for the slowest rank, so compare the ranks' traces. Then "
                "overlap it with compute, or do more work for each exchange."
            )
        yield Remedy(exposed_s, text)

    def _host_copies(self) -> Iterator[Remedy]:
        if not self._reaches(rows := self._of(kinds.HOST_COPIES), _NOTABLE):
            return
        text = f"Copies between the host and the GPU take {self._share(rows)}"
        link, is_full = link_of(limits_of(self._result, self._profile)), False
        if sized := [row for row in rows if row.bytes and row.running_s]:
            gbs = sum(x.bytes or 0 for x in sized) / sum(x.running_s for x in sized) / 1e9
            text += f", at {units.three_digits(gbs)} GB/s"
            if link and gbs <= link.gbs:
                is_full = 100 * gbs >= _FULL_LINK_PCT * link.gbs
                how = "near" if is_full else f"{units.share(gbs / link.gbs)} of"
                text += f", which is {how} the limit of {link}"
        if not is_full and _time_s([x for x in rows if "pageable" in x.params]) > _time_s(rows) / 2:
            remedy = "Most are of pageable memory: pin it, with pin_memory=True."
        else:
            remedy = "Copy less, or overlap them with compute on another stream."
        yield Remedy(_time_s(rows), f"{text}. {remedy}")

    def _engine(self) -> Iterator[Remedy]:
        replayed = [row for row in self._rows if row.replays]
        if not (self._profile.is_local and replayed):
            return
        now_s, estimates = _time_s(replayed), _estimates(self._profile.backend, replayed)
        if not (self._takes_modes or self._profile.from_trace):  # No other engine would load it.
            estimates = {x: s for x, s in estimates.items() if x[0] == self._profile.backend}
        if not estimates:
            text = "No other engine or dtype ran all the replayed rows, so their gain is unknown."
            yield Remedy(0.0, text)
            return
        (backend, dtype), then_s = min(estimates.items(), key=lambda pair: pair[1])
        if then_s >= _WORTH_TRYING * now_s:
            tried = some((f"{engine} in {dtype}" for engine, dtype in estimates), 6)
            yield Remedy(
                0.0, f"The replayed rows gain less than a tenth on {tried}. No other ran them all."
            )
            return
        text = (
            f"Try {backend} in {dtype}: the replayed rows would take about "
            f"{units.duration(then_s)} there, and take {units.duration(now_s)} now. That is a sum "
            "of kernel times, and only an estimate, since engines fuse operators."
        )
        tries = {"--backend": backend, "--dtype": dtype} if backend in MODEL_ENGINES else {}
        yield Remedy(now_s - then_s, text, tries)


def _has_few_rows(matmul: Operator) -> bool:
    sizes = (matmul.shape or "").split("x")
    if len(sizes) != 3 or "batch" in matmul.params or not all(map(str.isdecimal, sizes)):
        return False
    m, k, n = map(int, sizes)
    return m * (k + n) < k * n


def _estimates(own: str, replayed: Sequence[Operator]) -> dict[tuple[str, str], float]:
    """The rows' time on each other engine and dtype that ran them all.

    Alone, a kernel has warm caches. So a row's time in the model is scaled by how the other's
    replay compares with its own engine's, and never to less than its limit.
    """
    estimates = defaultdict(list)
    for row in replayed:
        times_s = {(each.backend, each.dtype): each.time_s for each in row.replays}
        own_s = times_s.pop((own, row.dtype or ""), None) or row.time_s
        for (backend, dtype), time_s in times_s.items():
            floor_s = at_limit_s(row) if row.limit_s and dtype == row.dtype else 0.0
            estimates[backend, dtype].append(max(row.time_s * time_s / (own_s or 1.0), floor_s))
    return {key: sum(each) for key, each in estimates.items() if len(each) == len(replayed)}


def _sizes(result: Result) -> dict[str, str]:
    """The batch and the length that were profiled, since other commands have other defaults."""
    params = next((case.params for case in result.results if is_pass(case)), {})
    model, sizes = result.settings.model, {}
    for flag, name in {"--batch": "batch", "--prompt-tokens": "prompt_tokens"}.items():
        # Other models have names of their own for these dimensions.
        size = params.get(name) or next(iter(getattr(model, name, ())), None)
        sizes.update({flag: str(size)} if isinstance(size, int) else {})
    return sizes


def commands(result: Result, profile: ModelProfile, remedies: Sequence[Remedy]) -> list[Facts]:
    """Only a measurement of the whole model can confirm an estimate."""
    settings, model = result.settings, result.settings.model
    if profile.from_trace or not (model and model.models):
        return []
    kept = [("--dim", f"{name}={own[0]}") for name, own in model.dims.items() if own]
    kept += [("--inputs", path) for path in model.inputs]
    kept += [("--env", f"{name}={python}") for name, python in settings.env.items()]
    kept += [("--device", profile.device)] if settings.device else []
    kept += [("--threads", str(settings.threads))] if settings.threads else []
    switches = ["--train"] * _trains(result) + ["--trust-remote-code"] * model.trust_remote_code

    def command(name: str, options: Mapping[str, str]) -> str:
        words = (word for pair in (*options.items(), *kept) for word in pair)
        return shlex.join(["jido", name, model.models[0], *words, *switches])

    case = next(filter(is_pass, result.results), None)
    own = {**_sizes(result), **({"--dtype": case.dtype} if case and case.dtype else {})}
    own["--backend"] = case.backend if case else profile.backend
    if own["--backend"] == "pytorch":
        own["--mode"] = "eager"
    lines = []
    if modes := [x for x in _MODES if any(each.tries.get("--mode") == x for each in remedies)]:
        listed = ",".join(dict.fromkeys(["eager", *modes, "+".join(modes)]))
        lines.append(("Confirm the modes", command("model", {**own, "--mode": listed})))
    for tries in (each.tries for each in remedies if each.tries and "--mode" not in each.tries):
        both = {x: ",".join(dict.fromkeys([own.get(x, new), new])) for x, new in tries.items()}
        what = "engine" if "--backend" in tries else "dtype" if "--dtype" in tries else "batch"
        lines.append((f"Confirm the {what}", command("model", {**own, **both})))
    # A search is held only to the batch and the dtype that were asked for.
    asked = {"--batch": model.batch, "--dtype": model.dtype, "--prompt-tokens": True}
    lines.append(
        ("Search them all", command("tune", {x: v for x, v in own.items() if asked.get(x)}))
    )
    return [Facts(list(dict.fromkeys(lines)), commands=True, is_hint=True)]
