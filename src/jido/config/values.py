"""Read single values: lists, names, numbers, durations, shares and shapes."""

import logging
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import webencodings

from jido.backends import BACKEND_SPELLINGS, BACKENDS, RUNNABLE, plugins
from jido.dtypes import DTYPES, SPELLINGS
from jido.errors import UsageError, failing_to, unknown_name

MAX_SECONDS = 1e7
MAX_COUNT = 1e9
MAX_DIM = 2**31 - 1
MAX_INPUT_BYTES = 16 << 20

_READ: ContextVar[dict[Path, bytes]] = ContextVar("read")
_SURPRISING_SHARE = 0.2
_SIZE = re.compile(r"(\d{1,6}(?:\.\d{1,6})?) ?([MGT])(i?B)?", re.IGNORECASE | re.ASCII)
_UNITS_S = {"us": 1e-6, "μs": 1e-6, "ms": 1e-3, "": 1, "s": 1, "m": 60, "min": 60, "h": 3600}


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    if isinstance(value, str | os.PathLike | Mapping) or not isinstance(value, Iterable):
        return [value]
    return list(value)


def words(value: Any, option: str) -> list[str]:
    """A list flag's items: it takes commas, and may be repeated."""
    given = as_list(value)
    found = [word.strip() for item in given for word in str(item).split(",") if word.strip()]
    if given and not found:
        raise UsageError(f"{option} is empty. Give it a value, or leave it out.")
    return found


def choose(kind: str, word: str, choices: Iterable[str], spellings: Mapping[str, str]) -> str:
    by_lower = {choice.lower(): choice for choice in choices}
    lower = word.lower()
    found = by_lower.get(lower) or by_lower.get(spellings.get(lower, ""))
    if found is None:
        raise unknown_name(kind, word, by_lower.values())
    return found


def one_of(value: Any, option: str, choices: Iterable[str], spellings: Mapping[str, str]) -> str:
    return choose(f"{option} value", str(value), choices, spellings)


def some_of(
    value: Any, option: str, kind: str, choices: Iterable[str], spellings: Mapping[str, str]
) -> list[str]:
    names = (choose(kind, word, choices, spellings) for word in words(value, option))
    return list(dict.fromkeys(names))


def truth(value: Any, option: str) -> bool:
    if value not in (True, False):
        raise UsageError(f"{option} must be true or false, without quotes; not {_shown(value)}.")
    return bool(value)


def dtype_names(value: Any) -> list[str]:
    return some_of(value, "--dtype", "dtype", DTYPES, SPELLINGS)


def backend_name(word: str) -> str:
    if word.lower() in BACKENDS and word.lower() not in RUNNABLE:
        raise UsageError(
            f"{word.lower()} has no adapter for kernels; jido model measures it. "
            f"Choose from: {', '.join(RUNNABLE)}."
        )
    known = BACKEND_SPELLINGS.get(word.lower(), word.lower()) in BACKENDS
    for name, reason in plugins.installed().refusals:
        if name.lower() == word.lower() and not known:
            raise UsageError(f"{reason}.")
    return choose("backend", word, RUNNABLE, BACKEND_SPELLINGS)


def _shown(value: Any) -> str:
    return repr(str(value)[:40])


def _amount(value: Any) -> float:
    """NaN, which lies in no range, for what is not a number."""
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def number(value: Any, option: str, low: float, high: float) -> float:
    if not low <= (amount := _amount(value)) <= high:
        raise UsageError(
            f"{option} must be a number from {low:.10g} to {high:.10g}, not {_shown(value)}."
        )
    return amount


def whole(value: Any, option: str, low: int = 1, high: int = MAX_DIM) -> int:
    parsed = number(value, option, low, high)
    if not parsed.is_integer():
        raise UsageError(f"{option} must be a whole number, not {_shown(value)}.")
    return int(parsed)


def duration(value: Any, option: str, least: float = 0.01, most: float = MAX_SECONDS) -> float:
    """The seconds in 800us, 50ms, 90s, 10m or 2h. A bare number is in seconds."""
    text = str(value).strip().casefold()
    digits = text.rstrip("".join(_UNITS_S))
    amount_s = _amount(digits) * _UNITS_S.get(text.removeprefix(digits), math.nan)
    if not least <= amount_s <= most:
        raise UsageError(
            f"{option} must be a number of seconds from {least:.10g} to {most:.10g}, or have a "
            f"unit, as in 50ms, 10m or 2h; not {_shown(value)}."
        )
    return amount_s


def seconds(value: Any, option: str, most: float) -> float | None:
    """A duration of a second or more, if one was given."""
    return None if value is None else duration(value, option, 1, most)


def latency(value: Any, option: str) -> float:
    """A duration for one call. Whoever types a bare 50 for that may well mean milliseconds."""
    amount_s = duration(value, option, 1e-9)
    if isinstance(value, str) and _amount(value) >= 1:
        raise UsageError(f"{option} needs a unit: {amount_s:g}ms or {amount_s:g}s.")
    return amount_s


def size(text: Any, option: str) -> int:
    """GB is taken as GiB: that is what it means on a GPU's box."""
    if not (match := _SIZE.fullmatch(str(text).strip())) or not float(match[1]):
        raise UsageError(f"{option} takes a size such as 24GiB, not {_shown(text)}.")
    return int(float(match[1]) * (1 << 20 + 10 * "MGT".index(match[2].upper())))


def share(value: Any, option: str, most: float = 1) -> float:
    """5% or 0.05. A bare 5 could mean 5% or 500%, so it is refused."""
    text = str(value).strip()
    is_percent, amount = text.endswith("%"), _amount(text.removesuffix("%"))
    if not 0 <= amount <= 100 * most:
        raise UsageError(
            f"{option} must be a share from 0 to {most:.0%}, as in 5% or 0.05, not {_shown(value)}."
        )
    if is_percent:
        return amount / 100
    if amount >= 1:
        fraction = f"{amount / 100:g}" if amount < 100 else "a fraction under 1, such as 0.05"
        raise UsageError(f"{option} {amount:g} is ambiguous. Write {amount:g}% or {fraction}.")
    if amount >= _SURPRISING_SHARE:
        meant = f"{amount:g} means {100 * amount:g}%. If you meant {amount:g}%, add the % sign."
        logging.getLogger("jido").warning("%s %s", option, meant)
    return amount


def parse_shape(text: str) -> tuple[int, ...] | None:
    parts = [part.strip() for part in re.split("[xX*\N{MULTIPLICATION SIGN}]", text)]
    if not all(re.fullmatch(r"[0-9]{1,10}", part) and 0 < int(part) <= MAX_DIM for part in parts):
        return None
    return tuple(map(int, parts))


@contextmanager
def noting_reads() -> Iterator[dict[Path, bytes]]:
    """Yields the user's files that are read meanwhile, for a fleet to take to its nodes."""
    token = _READ.set(read := dict[Path, bytes]())
    try:
        yield read
    finally:
        _READ.reset(token)


def read_file(path: Path, kind: str) -> bytes:
    with failing_to(f"read the {kind} {path}", UsageError), path.open("rb") as file:
        content = file.read(MAX_INPUT_BYTES + 1)
    if len(content) > MAX_INPUT_BYTES:
        raise UsageError(f"the {kind} {path} is over the limit of {MAX_INPUT_BYTES >> 20} MiB.")
    _READ.get({})[Path(os.path.abspath(path))] = content
    return content


def read_text(path: Path, kind: str) -> str:
    """UTF-8, or the UTF-16 that a byte order mark announces, as Windows PowerShell saves it."""
    try:
        return webencodings.decode(read_file(path, kind), "utf-8", "strict")[0]
    except UnicodeDecodeError as error:
        raise UsageError(f"the {kind} {path} is not UTF-8 text. Save it as UTF-8.") from error
