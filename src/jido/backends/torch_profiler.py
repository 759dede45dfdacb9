"""Record passes of a PyTorch model with torch.profiler, in turns with plain ones."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from jido.backends.adapter import Unsupported
from jido.backends.engine import LAYER_MARK, PHASE_MARK, profiling_turns
from jido.backends.pytorch import Adapter
from jido.timing.blocks import collector_paused

Phases = Mapping[str, Callable[[], object]]


@contextmanager
def _marking_layers(network: Any) -> Iterator[None]:
    opened: list[Any] = []

    def enter(name: str) -> Callable[..., None]:
        return lambda *_: opened.append(
            torch.profiler.record_function(LAYER_MARK + name).__enter__()
        )

    def leave(*_: object) -> None:
        opened.pop().__exit__(None, None, None)

    with ExitStack() as hooks:
        for name, layer in network.named_modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                title = f"{name} ({type(layer).__name__})" if name else type(layer).__name__
                hooks.enter_context(layer.register_forward_pre_hook(enter(title)))
                hooks.enter_context(layer.register_forward_hook(leave, always_call=True))
        yield


def record(phases: Phases, network: Any, adapter: Adapter, folder: str) -> dict[str, Any]:
    """The paths of its traces, and the times of the plain passes by phase and round."""
    kinds = torch.profiler.ProfilerActivity
    activities = [kinds.CPU]
    if adapter.accelerator:
        if not hasattr(kinds, device := adapter.device.type.upper()):
            raise Unsupported(f"PyTorch's profiler has no times for {adapter.device.type}")
        activities.append(getattr(kinds, device))

    def one_pass(marked: bool = False) -> dict[str, float]:
        times_s = {}
        for name, run in phases.items():
            with torch.profiler.record_function(PHASE_MARK + name) if marked else nullcontext():
                began_s = perf_counter()
                adapter.wait(run())
                times_s[name] = perf_counter() - began_s
        return times_s

    def traced(name: str, passes: int) -> str:
        with torch.profiler.profile(activities=activities, record_shapes=True) as profiler:
            one_pass()  # The profiler's first calls are slow.
            for _ in range(passes):
                one_pass(marked=True)
        profiler.export_chrome_trace(path := str(Path(folder, f"{name}.json")))
        return path

    one_pass()
    rounds, passes = profiling_turns(sum(one_pass().values()))
    plain, traces = [], []
    for number in range(rounds):
        with collector_paused():
            one_pass()  # Saving a trace has had the caches.
            plain.append([one_pass() for _ in range(passes)])
            traces.append(traced(str(number), passes))
    with _marking_layers(network):
        layers = traced("layers", 1)
    unprofiled = {name: [[each[name] for each in own] for own in plain] for name in phases}
    return {"traces": traces, "layers": layers, "unprofiled": unprofiled}
