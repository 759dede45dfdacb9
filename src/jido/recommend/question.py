"""From the options of `jido recommend` to a checked question."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jido.config.options import device_names, make_settings
from jido.config.problems import make_tasks
from jido.config.values import as_list, dtype_names, size, whole
from jido.errors import UsageError
from jido.ops import Problem
from jido.recommend.subject import Subject, read_subject

_MOST_CONTEXT, _MOST_BATCH = 1 << 24, 4096


@dataclass(frozen=True)
class Question:
    results: list[Path]
    replay: str | None
    devices: list[str]
    problems: list[Problem]
    dtypes: list[str]
    """Empty: the one that is recommended."""
    subject: Subject | None
    context: int | None
    batch: int
    kv_bits: int
    memory_bytes: int | None


def _context(text: object) -> int:
    short = re.fullmatch(r"([0-9]{1,5})[kK]", str(text))
    return whole(int(short[1]) * 1024 if short else text, "--context", 8, _MOST_CONTEXT)


def _problems(given: Mapping[str, Any]) -> list[Problem]:
    if "shape" not in given:
        return []
    asked = {name: given.get(name) for name in ("bench", "shape", "causal")}
    settings = make_settings({**asked, "dtype": given.get("dtype", "fp32")})
    return [task.problem for task in make_tasks(settings, 1)]


def read_question(options: Mapping[str, Any]) -> Question:
    given = {k: v for k, v in options.items() if v is not None and v is not False and v != ()}
    needs = {
        "model": ("context", "batch", "kv_bits", "memory"),
        "shape": ("bench", "dtype", "causal"),
    }
    for needed, names in needs.items():
        if needed not in given and (name := next((n for n in names if n in given), None)):
            raise UsageError(f"--{name.replace('_', '-')} needs --{needed}.")
    kv_bits = whole(given.get("kv_bits", 16), "--kv-bits", 8, 16)
    if kv_bits not in (8, 16):
        raise UsageError("--kv-bits must be 8 or 16.")
    return Question(
        results=[Path(path) for path in as_list(given.get("results"))],
        replay=given.get("replay"),
        devices=device_names(given.get("device")),
        problems=_problems(given),
        dtypes=dtype_names(given.get("dtype")),
        context=_context(given["context"]) if "context" in given else None,
        batch=whole(given.get("batch", 1), "--batch", 1, _MOST_BATCH),
        kv_bits=kv_bits,
        memory_bytes=size(given["memory"], "--memory") if "memory" in given else None,
        subject=read_subject(str(given["model"])) if "model" in given else None,
    )
