"""Numbers and users' text as they are shown."""

import math
import unicodedata
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime, timezone

MISSING = "-"


def three_digits(value: float) -> str:
    rounded = float(f"{value:.3g}")
    if not 1e-4 <= abs(rounded) < 1e6:
        return f"{value:.1e}" if value else "0"
    return f"{rounded:.{max(2 - math.floor(math.log10(abs(rounded))), 0)}f}"


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size * 0.9995:
            return f"{three_digits(seconds / size)} {unit}"
    return f"{three_digits(seconds * 1e9)} ns"


def size(count: int | None) -> str:
    if count is None:
        return MISSING
    if not 0 <= count < 1 << 100:
        return "?"
    for unit, power in (("TiB", 40), ("GiB", 30), ("MiB", 20)):
        if count >= 1000 << (power - 10):
            return f"{three_digits(count / 2**power)} {unit}"
    return f"{three_digits(count / 1024)} KiB"


def ratio(value: float) -> str:
    if value < 0.095:
        return f"{value:.2g}x"
    return f"{value:.2f}x" if value < 9.995 else f"{three_digits(value)}x"


def flops_unit(tflops: Collection[float]) -> str:
    """One for a whole table or sentence: GFLOPS, unless that would take six digits."""
    return "GFLOPS" if tflops and min(tflops) < 0.9995 and max(tflops) < 100 else "TFLOPS"


def converted(value: float, unit: str, flops: str) -> tuple[float, str]:
    """A rate in TFLOPS goes into the unit `flops`, and any other stays as it is."""
    return (value * 1e3, flops) if (unit, flops) == ("TFLOPS", "GFLOPS") else (value, unit)


def rate(value: float, unit: str, flops: str) -> str:
    value, unit = converted(value, unit, flops)
    return f"{three_digits(value)} {unit}"


def share(value: float) -> str:
    return "<1%" if value < 0.01 else f"{value:.0%}"


def over_or_under(ratio: float, norm: str) -> str:
    """A ratio to a norm, such as "15% under the median"."""
    if abs(ratio - 1) < 0.005:
        return f"at {norm}"
    if ratio >= 10:
        return f"{three_digits(ratio)} times {norm}"
    return (
        f"{min(1 - ratio, 0.99):.0%} under {norm}" if ratio < 1 else f"{ratio - 1:.0%} over {norm}"
    )


def span(interval: tuple[float, float] | None) -> str:
    """The interval of a ratio."""
    return " to ".join(ratio(end)[:-1] for end in interval or ()) or MISSING


def extent(values: Collection[float]) -> str:
    """The least to the most, or one figure where they read alike."""
    ends = (min(values), max(values)) if values else ()
    return " to ".join(dict.fromkeys(map(three_digits, ends))) or MISSING


def error(relative: float | None) -> str:
    if relative is None:
        return MISSING
    return f"{relative:.0e}".replace("e-0", "e-") if relative else "0"


def moment(when: datetime) -> str:
    """In UTC, so that the runs of different machines read in order."""
    with suppress(OverflowError):  # The first and the last day of the calendar.
        when = when.astimezone(timezone.utc)
    return f"{when:%Y-%m-%d %H:%M}"


def margin(centre: float, interval: tuple[float, float] | None) -> str:
    """The wider side of an interval, rounded up."""
    if interval is None:
        return MISSING
    share = max(interval[1] / centre - 1, 1 - interval[0] / centre)
    return ">99%" if share > 0.99 else f"{max(math.ceil(share * 100), 1)}%"


def plain(text: str) -> str:
    """Text from a file or a kernel, unable to move the cursor, recolour or reorder a line."""
    if text.isprintable():
        return text
    return "".join(
        " " if char.isspace() else "?" if unicodedata.category(char)[0] == "C" else char
        for char in text
    )


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def shortened(text: str, most: int) -> str:
    """Names that differ often differ at the end, so that is kept."""
    tail = most // 3
    return text if len(text) <= most else f"{text[: most - tail - 1]}…{text[-tail:]}"


def cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


def joined(*parts: object) -> str:
    """With commas, and without those that are empty."""
    return ", ".join(str(part) for part in parts if part)


def words(*parts: object) -> str:
    """The same with spaces."""
    return " ".join(str(part) for part in parts if part)


def times(number: int, name: str) -> str:
    return f"{number} x {name}" if number > 1 else name
