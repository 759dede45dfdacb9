"""A model's matrices, under the names by which a quantiser's settings pick them out."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import translate
from typing import Literal

from jido import tables
from jido.model_sizes.keys import UnknownStructure
from jido.model_sizes.layer_plan import Family

Kind = Literal["linear", "routed", "router", "output", "table"]
Syntax = Literal["exact", "regex", "path", "end", "substring"]
"""How a pattern is read. A `path` is whole parts of a name, and may have wildcards.
An `end` is its first parts, or its last letters."""

_NESTED_ROOTS = ("model.language_model.", "language_model.model.", "language_model.")
_ONE_EXPERT = re.compile(r"experts\W+(\d|d\b)")
_REGEX_SIGNS = re.compile(r"^\.\*|[\\()\[$^+|]")
_ROUTED = re.compile(r"(.*)\.experts\.(\w+)")
_FUSED = re.compile(r"experts\.(?:gate_up|down)_proj|switch_mlp\.\w+")
_MOST_NAMED_EXPERTS = 500_000


@dataclass(frozen=True)
class Matrix:
    name: str
    """Without the model's root, as in `layers.0.mlp.experts.up_proj`."""
    rows: int
    columns: int
    """The inputs, along which weights are grouped."""
    kind: Kind = "linear"
    copies: int = 1
    """One for each routed expert."""
    expert: int = 0
    """The number of the first copy."""

    @property
    def parameters(self) -> int:
        return self.rows * self.columns * self.copies


def _renamed(name: str, renames: Mapping[str, str]) -> str:
    for usual, own in renames.items():
        name = re.sub(rf"\b(?:{usual})\b", own, name)
    return name


def _spellings(matrix: Matrix, renames: Mapping[str, str], fused: set[str]) -> Iterator[str]:
    """A matrix's name in its checkpoint, and under those `fused` names that cover it."""
    own = _renamed(matrix.name, renames)
    yield re.sub(r"\.experts\.(?=\w+$)", f".experts.{matrix.expert}.", own)
    if routed := _ROUTED.fullmatch(matrix.name):
        block = _renamed(f"{routed[1]}.experts", renames)
        yield block
        stacked = "experts.down_proj" if routed[2] == "down_proj" else "experts.gate_up_proj"
        for name in fused & {stacked, f"switch_mlp.{routed[2]}"}:
            yield block.removesuffix("experts") + name


class Names:
    """Finds the matrices that a pattern means."""

    def __init__(self, matrices: Iterable[Matrix], family: Family, patterns: Iterable[str]) -> None:
        self.matrices, written = list(matrices), "\n".join(patterns)
        if _ONE_EXPERT.search(written):
            if sum(each.copies for each in self.matrices) > _MOST_NAMED_EXPERTS:
                raise UnknownStructure("it has too many experts to place one by one")
            self.matrices = [
                replace(each, copies=1, expert=n)
                for each in self.matrices
                for n in range(each.copies)
            ]
        renames = dict(tables.load("families")["names"].get(family.get("names"), {}))
        roots = [renames.pop("root", "model.")]
        # transformers has moved the language model within a multimodal one, and both are in use.
        roots += _NESTED_ROOTS if "language_model" in written else ()
        # A fused name counts only where it is written, or `mlp.up_proj` would match MLX's experts.
        fused = set(_FUSED.findall(written.replace("\\", "")))
        self._spelled: dict[str, list[int]] = {}
        for number, matrix in enumerate(self.matrices):
            for name in _spellings(matrix, renames, fused):
                for root in ("", *roots[1:]) if matrix.kind == "output" else roots:
                    self._spelled.setdefault(root + name, []).append(number)

    def find(self, pattern: str, syntax: Syntax) -> set[int]:
        """The positions in `matrices` of those that `pattern` matches."""
        if syntax == "exact" or (syntax == "path" and pattern in self._spelled):
            return set(self._spelled.get(pattern, ()))
        try:
            matches = re.compile(_expression(pattern, syntax)).match
        except re.error as error:
            raise UnknownStructure(f"{pattern[:80]!r} is no pattern ({error.msg})") from error
        # Most of the time would go on names that lack the pattern's longest plain part.
        is_plain = syntax != "regex" and not _REGEX_SIGNS.search(pattern)
        part = max(re.split(r"[*?]", _bare(pattern)), key=len) if is_plain else ""
        found = {
            number
            for name, numbers in self._spelled.items()
            if part in name and matches(name)
            for number in numbers
        }
        if re.search(r"\(\?<?!", pattern) and any(
            found.intersection(numbers) and not matches(name)
            for name, numbers in self._spelled.items()
        ):
            raise UnknownStructure(f"what {pattern[:80]!r} leaves out depends on the library")
        return found


def _bare(path: str) -> str:
    return path.removesuffix(".weight").strip(".")


def _expression(pattern: str, syntax: Syntax) -> str:
    if syntax == "regex":
        return pattern
    if syntax == "substring":
        return f".*{re.escape(pattern)}"
    start = rf"(?:{pattern.removeprefix('re:')})(?:(?<=\.)|(?=\.|$))"
    if syntax == "end":
        return f"{start}|.*{re.escape(pattern)}$"
    if _REGEX_SIGNS.search(pattern):
        return start
    path = _bare(pattern)
    return "|".join(map(translate, (path, f"{path}.*", f"*.{path}", f"*.{path}.*")))
