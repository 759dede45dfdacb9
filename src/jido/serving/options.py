"""The options of `jido load`, and the settings that they make."""

import os
from collections.abc import Callable
from typing import Annotated, Any

from jido.config import values
from jido.config.declaration import Duration, Options, Switch, many, option, read_by, switch
from jido.errors import UsageError
from jido.schema.load import MAX_LEVELS, MAX_USERS, LoadSettings

MAX_RATE = 10_000
MAX_PROMPT_TOKENS, MAX_NEW_TOKENS = 1 << 20, 1 << 15
DEFAULT_TOKENS = 128
DEFAULT_TIMEOUT_S = 300.0


def _levels(value: Any, flag: str, read: Callable[..., float], *bounds: float) -> list[float]:
    levels = sorted({read(word, flag, *bounds) for word in values.words(value, flag)})
    if len(levels) > MAX_LEVELS:
        raise UsageError(f"{flag} takes up to {MAX_LEVELS} values.")
    return levels


Limit = Annotated[float, read_by(values.latency)]


class LoadOptions(Options):
    model: Annotated[str, read_by(lambda given, _: str(given))] | None = option(
        "NAME",
        "The model to ask for, or its GGUF file or folder. Default: the only one that is served.",
    )
    max_ttft: Limit | None = option("TIME", "The limit on the time to the first token, such as 2s.")
    max_tpot: Limit | None = option(
        "TIME", "The limit on a request's mean time for each later token, such as 50ms."
    )
    concurrency: Annotated[list[int], read_by(_levels, values.whole, 1, MAX_USERS)] = many(
        "COUNTS", f"Measure these numbers of users, up to {MAX_USERS:,}. Default: search."
    )
    rate: Annotated[list[float], read_by(_levels, values.number, 0.001, MAX_RATE)] = many(
        "RATES", "Send these numbers of requests a second, at random times."
    )
    prompt_tokens: Annotated[int, read_by(values.whole, 1, MAX_PROMPT_TOKENS)] | None = option(
        "N", f"The length of a prompt, with the server's chat template. Default: {DEFAULT_TOKENS}."
    )
    new_tokens: Annotated[int, read_by(values.whole, 1, MAX_NEW_TOKENS)] | None = option(
        "N", f"The length of a reply. Default: {DEFAULT_TOKENS}."
    )
    prefix_tokens: Annotated[int, read_by(values.whole, 0, MAX_PROMPT_TOKENS)] | None = option(
        "N", "Let all prompts share about this many of their first tokens. Default: none."
    )
    inputs: Annotated[str, read_by(lambda given, _: str(given))] | None = option(
        "FILE", "Your own prompts: one on each line of a .txt or .jsonl file."
    )
    verbatim: Switch = switch(
        "Send your prompts as they are, so that the server may have them in its cache."
    )
    budget: Duration | None = option(
        "TIME",
        "The most time that a search may take, or the time to share among the given levels. "
        "Default: 5 minutes for a search, and up to one for a level. A slow server gets more.",
    )
    timeout: Duration | None = option(
        "TIME", "The longest that one request may take. Default: 5 minutes."
    )

    def settings(self, url: str) -> LoadSettings:
        if self.concurrency and self.rate:
            raise UsageError("choose one of --concurrency and --rate.")
        if self.inputs is not None and (self.prompt_tokens or self.prefix_tokens):
            raise UsageError("--prompt-tokens and --prefix-tokens do not go with --inputs.")
        if self.verbatim and self.inputs is None:
            raise UsageError("--verbatim needs --inputs.")
        prompt_tokens = None if self.inputs is not None else self.prompt_tokens or DEFAULT_TOKENS
        if prompt_tokens and (self.prefix_tokens or 0) >= prompt_tokens:
            raise UsageError(f"--prefix-tokens must be under --prompt-tokens, {prompt_tokens:,}.")
        if self.max_tpot and self.new_tokens == 1:
            raise UsageError("--max-tpot needs replies of two tokens or more. Raise --new-tokens.")
        inputs = None if self.inputs is None else os.path.abspath(os.path.expanduser(self.inputs))
        return self.stored_as(LoadSettings, url=url, prompt_tokens=prompt_tokens, inputs=inputs)
