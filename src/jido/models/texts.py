"""The user's texts, or pairs of texts: from lines, from JSON lines, or from a table."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from jido.config.values import MAX_INPUT_BYTES, read_text
from jido.errors import UsageError

Sample = tuple[str, ...]
"""One text, or a pair."""
_Line = tuple[int, list[str]]

_JSON, _TABLES = (".jsonl", ".ndjson"), (".tsv", ".csv")
SUFFIXES = (".txt", ".text", ".md", ".raw", "", *_JSON, *_TABLES)
_KEYS = ("text", "text_pair")
_TEXT_COLUMN = re.compile(
    r"(text|sentence|query|question|passage|document|doc|answer|premise|hypothesis|context|title)"
    r"(_?(pair|text|[12ab]))?"
)
_OTHER_COLUMN = re.compile(r"|labels?|scores?|class|category|target|index|idx|(\w+_|[qp]|doc)?id")
_NUMBER = re.compile(r"[-+\d.,e%]*\d%?|", re.IGNORECASE)
_MOST_TITLES = 10


def read_samples(files: Sequence[Path]) -> list[Sample]:
    samples: list[Sample] = []
    for file in files:
        known = len(samples)
        for line, cells in _read(file):
            if samples and len(cells) != len(samples[0]):
                has, others = ("a pair", "single") if len(cells) > 1 else ("one text", "pairs")
                raise UsageError(
                    f"{file}, line {line}: it has {has}, and the samples before it are {others}."
                )
            samples.append(tuple(cells))
        if len(samples) == known:
            raise UsageError(f"{file} has no text.")
    return samples


def _read(file: Path) -> Iterator[_Line]:
    text, suffix = read_text(file, "text"), file.suffix.lower()
    if "\0" in text:
        raise UsageError(f"{file} is not UTF-8 text. Save it as UTF-8.")
    # Not splitlines(), which also splits at characters that a sentence may hold.
    text = re.sub(r"\r\n?", "\n", text)
    if suffix in _TABLES:
        yield from _of_table(file, text)
        return
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if line:
            yield number, _of_json(f"{file}, line {number}", line) if suffix in _JSON else [line]


def _name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.lower().strip("# "))


def _of_json(place: str, line: str) -> list[str]:
    try:
        said = {_name(key): value for key, value in json.loads(line).items()}
    except (ValueError, AttributeError, RecursionError) as error:
        raise UsageError(f'{place}: it is not one JSON object, as in {{"text": "..."}}.') from error
    texts = [said.get(key) for key in _KEYS[: 1 if said.get("text_pair") is None else 2]]
    for key, text in zip(_KEYS, texts, strict=False):
        if not isinstance(text, str):
            raise UsageError(f'{place}: it needs a string under "{key}".')
    # A text that was cut within an emoji ends in half of it, which no tokenizer takes.
    return [str(text).strip().encode(errors="replace").decode() for text in texts]


def _rows(text: str, separator: str, quoting: int) -> list[_Line]:
    limit = csv.field_size_limit(MAX_INPUT_BYTES)
    try:
        reader = csv.reader(
            io.StringIO(text),
            delimiter=separator,
            quoting=quoting,  # type: ignore[arg-type,unused-ignore]
            skipinitialspace=True,
            strict=True,
        )
        rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
        return [row for row in rows if any(row[1])]
    finally:
        csv.field_size_limit(limit)


def _header_at(rows: Sequence[_Line]) -> int | None:
    """Of a title "Text" and a real header, the one with more columns wins."""

    def is_header(cells: list[str]) -> bool:
        names = list(map(_name, cells))
        texts = [each for each in names if _TEXT_COLUMN.fullmatch(each)]
        others = [each for each in names if _OTHER_COLUMN.fullmatch(each)]
        return len(texts) > 1 or (bool(texts) and len(others) + 1 == len(names))

    found = [at for at, (_, cells) in enumerate(rows[:_MOST_TITLES]) if is_header(cells)]
    return max(found, key=lambda at: sum(map(bool, rows[at][1])), default=None)


def _table(file: Path, text: str) -> list[_Line]:
    """By the separator that splits the most rows alike. Sentences hold commas more than others."""
    text = re.sub(r'\A"?sep=."?(?=\n)', "", text)
    # Programs write tab-separated text without any quoting, so a quote there may be a text's own.
    ways = [("\t", csv.QUOTE_MINIMAL), ("\t", csv.QUOTE_NONE)]
    tables = []
    for separator, quoting in (*ways, *((each, csv.QUOTE_MINIMAL) for each in ";|,")):
        with suppress(csv.Error):
            tables.append(_rows(text, separator, quoting))

    def fit(rows: list[_Line]) -> tuple[bool, float]:
        at, widths = _header_at(rows), Counter(len(cells) for _, cells in rows)
        alike = max((count for width, count in widths.items() if width > 1), default=0)
        return at is not None and len(rows[at][1]) > 1, alike / max(len(rows), 1)

    best = max(tables, key=fit)
    if fit(best) > (False, 0.5):
        return best
    with suppress(csv.Error):
        if all(len(cells) == 1 for _, cells in _rows(text, ",", csv.QUOTE_MINIMAL)):
            return tables[-1]
    if file.suffix.lower() == ".tsv" and "\t" not in text:
        return tables[0]
    raise UsageError(
        f"the rows of {file} do not split into the same columns. Quote each text that holds the "
        "separator, and close every quote. For one text on each line, name the file .txt."
    )


def _of_table(file: Path, text: str) -> Iterator[_Line]:
    """Columns of numbers and labels are passed over, and so is a title above the header."""
    rows, header = _table(file, text), list[str]()
    if (at := _header_at(rows)) is not None:
        named = rows[at][1]
        header, rows = list(map(_name, named)), [x for x in rows[at + 1 :] if x[1] != named]
    if not rows:
        return
    width = len(header) or Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    for line, cells in rows:
        if any(cells[width:]):
            raise UsageError(
                f"{file}, line {line}: it has too many cells. Is a separator unquoted?"
            )
        cells.extend([""] * width)
    if {*_KEYS} <= {*header}:
        columns = list(map(header.index, _KEYS))
    elif header:
        columns = [at for at, name in enumerate(header) if _TEXT_COLUMN.fullmatch(name)]
    else:
        below = [cells for _, cells in rows[1:] or rows]
        columns = [at for at in range(width) if not all(_NUMBER.fullmatch(x[at]) for x in below)]
    if not 0 < len(columns) < 3:
        raise UsageError(
            f"{file} has {len(columns)} columns of text, and a sample is one text or a pair. Name "
            "the columns text and text_pair. Save numbers as a .npy file."
        )
    for line, cells in rows:
        if all(texts := [cells[at] for at in columns]):
            yield line, texts
        elif any(texts):
            hint = "" if header else " A title needs a header below it: text, text_pair."
            raise UsageError(f"{file}, line {line}: one text of its pair is missing.{hint}")
