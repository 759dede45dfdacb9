"""What the kernels share: how they are tuned, and how fp32 is multiplied."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import triton

# Wider operands are multiplied with more registers. Larger tiles spill, and compile for minutes.
_MOST_WIDE_TILE = 128 * 128 * 32
_TUNERS: list[Any] = []


def tiles(rows: int, columns: int, depth: int, warps: int, stages: int) -> Any:
    sizes = {"ROWS": rows, "COLUMNS": columns, "DEPTH": depth}
    return triton.Config(sizes, num_warps=warps, num_stages=stages)


def suited(configs: Sequence[Any], width_bytes: int) -> list[Any]:
    def volume(config: Any) -> int:
        return int(
            config.kwargs["ROWS"] * config.kwargs["COLUMNS"] * config.kwargs.get("DEPTH", 128)
        )

    return [config for config in configs if width_bytes < 4 or volume(config) <= _MOST_WIDE_TILE]


def autotune(configs: Sequence[Any], key: Sequence[str]) -> Any:
    """The choice is kept on disk, so that every worker of a run times the same kernel."""

    def prune(candidates: Sequence[Any], arguments: dict[str, Any], **keywords: Any) -> list[Any]:
        return suited(candidates, arguments["out"].element_size())

    def tuned(kernel: Any) -> Any:
        options = {"prune_configs_by": {"early_config_prune": prune}, "cache_results": True}
        _TUNERS.append(triton.autotune(list(configs), [*key, "PRECISION"], **options)(kernel))
        return _TUNERS[-1]

    return tuned


@contextmanager
def untuned() -> Iterator[None]:
    """A call compiles every candidate, but times none and keeps no choice."""

    def launch_once(launch: Callable[[], None], **_: Any) -> list[float]:
        launch()
        return [0.0]

    states = [vars(tuner) for tuner in _TUNERS]
    for tuner, state in zip(_TUNERS, states, strict=True):
        tuner.__dict__ = {**state, "do_bench": launch_once, "cache_results": False, "cache": {}}
    try:
        yield
    finally:
        for tuner, state in zip(_TUNERS, states, strict=True):
            tuner.__dict__ = state


def precision(tf32: bool) -> str:
    """Triton's own default for fp32 operands is TF32."""
    return "tf32" if tf32 else "ieee"
