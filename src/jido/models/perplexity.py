"""The quality of GGUF files: perplexity on a text, and divergence from the most precise file."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from jido.analysis.grouping import grouped
from jido.backends import file_cache
from jido.config.values import read_text
from jido.errors import JidoError, UsageError
from jido.hardware.environments import cache_folder
from jido.harness.cases import Observed
from jido.harness.group import WorkerGroup
from jido.harness.process import Failure
from jido.models.engine import LOAD_LIMIT_S, ModelEngine
from jido.schema.model import Quality
from jido.schema.record import Notice
from jido.wire import Message

_LEAST_CHARACTERS = 200
# Ample for the chunks that are scored, and quick to tokenise.
_MOST_CHARACTERS = 200_000


def read_quality_text(path: str) -> str:
    text = read_text(Path(path), "text").replace("\r\n", "\n").replace("\r", "\n").strip()
    if "\0" in text:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    if len(text) < _LEAST_CHARACTERS:
        raise UsageError(f"{path} is too short for --quality. Give it a few thousand words.")
    if not shutil.which("llama-perplexity"):
        raise JidoError("--quality needs llama.cpp's llama-perplexity on the PATH.")
    return text[:_MOST_CHARACTERS]


def _model_of(engine: ModelEngine) -> object:
    assert engine.source.facts.geometry
    return engine.source.facts.geometry.outline


class Perplexities:
    def __init__(self, text: str | None) -> None:
        self._text = text
        self._found: dict[object, Quality | Failure] = {}

    def measure(
        self,
        engines: Sequence[ModelEngine],
        workers: WorkerGroup[ModelEngine],
        announce: Callable[[str], object],
    ) -> None:
        ggufs = [
            x for x in engines if x.source.facts.format == "gguf" and x.source not in self._found
        ]
        for files in grouped(ggufs if self._text else [], _model_of).values():
            files.sort(key=lambda each: -each.source.facts.size_bytes)
            # The logits take a gigabyte or so, and the usual place may be in memory.
            with file_cache.scratch(cache_folder()) as folder:
                Path(folder, "text").write_text(self._text or "", "utf-8")
                self._measure_one_model(files, str(folder), workers, announce)

    def _measure_one_model(
        self,
        files: Sequence[ModelEngine],
        folder: str,
        workers: WorkerGroup[ModelEngine],
        announce: Callable[[str], object],
    ) -> None:
        base: tuple[str, int, int] | None = None
        for engine in files:
            name = engine.source.facts.name
            announce(f"perplexity of {name}")
            order = {"folder": folder, "context": base and base[1], "save": len(files) > 1}
            try:
                limit_s = max(LOAD_LIMIT_S, engine.settings.timeout_s)
                said = workers.worker(engine).ask(Message("perplexity", order), limit_s).fields
            except Failure as failure:
                self._found[engine.source] = failure
                continue
            base = base or (name, said.pop("context"), said.pop("tokens"))
            self._found[engine.source] = Quality(
                against=base[0], inputs="text", samples=base[2], **said
            )

    def note(self, engine: ModelEngine, found: Observed) -> None:
        known = self._found.get(engine.source)
        if isinstance(known, Failure):
            message = f"Its perplexity is unknown: {known.reason}."
            found.notices.append(Notice(code="no_quality", message=message))
        else:
            found.quality = known
