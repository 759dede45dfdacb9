"""The server without load: what it serves, what it takes, and which probes it gets right."""

import asyncio
import os
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PureWindowsPath
from statistics import median
from time import perf_counter
from typing import Any

from jido.analysis.derive.load_notices import FAILURES
from jido.errors import JidoError, UsageError, unknown_name
from jido.report.units import cut
from jido.schema.load import LoadSettings, Outcome, ServerFacts, ServingEngine
from jido.serving.address import key_variable
from jido.serving.chat import DIALECTS, MAX_LINE_BYTES, MAX_REPLY_BYTES, Chat, ChatReply
from jido.serving.prompts import PROBE_TOKENS, Ask, Prompts
from jido.wording import some

LEAST_PATIENCE_S = 5.0

_TRIES = 8
_PASSES = 3
_REASONING_TOKENS = 512
_MOST_RECHECKS = 6
_MOST_WARM_UPS, _LONGEST_WARM_UP_S = 8, 2.0
_ENGINES: dict[str, ServingEngine] = {
    "llamacpp": "llama.cpp",
    "vllm": "vllm",
    "sglang": "sglang",
    "library": "ollama",
}
_FINAL: tuple[Outcome, ...] = ("unreachable", "unauthorized", "not_found", "redirected", "context")


@dataclass(frozen=True)
class IdlePace:
    """Of an ordinary request to the idle server."""

    ttft_s: float
    latency_s: float
    longest_s: float
    probe_tokens: int | None
    """The room that a bare probe needs. None where probes look like any other request."""


def short_name(model: str) -> str:
    """Some servers name a model by its path."""
    is_path = model.startswith(("/", ".", "~")) or "\\" in model or model.lower().endswith(".gguf")
    is_path |= model.count("/") > 1  # A name on a hub has one.
    return cut(PureWindowsPath(model).name if is_path else model, 200)


def choose_model(typed: str | None, listed: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The server's entry for it. A file is served under its name, or is the only model."""
    by_name = {each["id"]: each for each in listed}
    if typed is None:
        if len(by_name) > 1:
            raise UsageError(f"the server has {some(by_name, 8)}. Choose one with --model.")
        return next(iter(listed), {"id": None})
    short = short_name(os.path.normpath(typed))
    if found := by_name.get(typed) or next((x for x in listed if short_name(x["id"]) == short), {}):
        return found
    if os.path.exists(os.path.expanduser(typed)) and len(by_name) == 1:
        return listed[0]
    # llama-server answers to any name, so a slip would credit its speed to another model.
    if listed and all(each.get("owned_by") == "llamacpp" for each in listed):
        if len(listed) == 1 and "/" in typed and not typed.lower().endswith(".gguf"):
            return listed[0]
        raise unknown_name("model", typed, by_name)
    return {"id": typed}


class IdleServer:
    """Asks one thing at a time. Where the server cannot be measured, it raises `JidoError`."""

    def __init__(self, chat: Chat, asked: LoadSettings, prompts: Prompts, timeout_s: float) -> None:
        self._chat, self._asked, self._prompts, self._timeout_s = chat, asked, prompts, timeout_s
        self._seen: list[ChatReply] = []
        self.served: dict[str, Any] = {}
        self.deadline = self.first_answer_by = float("inf")

    async def _once(self, ask: Ask, patience_s: float = 0, **more: Any) -> ChatReply:
        reply = ChatReply(ask, perf_counter())
        sending = asyncio.ensure_future(self._chat.send(reply, **more))
        silence_s = max(patience_s, self._patience_s(ask))
        try:
            while (await asyncio.wait([sending], timeout=0.1))[1]:
                now = perf_counter()
                overdue = now - reply.due > self._timeout_s or now > self.deadline
                overdue |= now > self.first_answer_by and not (reply.first or self._has_answered)
                if overdue or now - (reply.last or reply.due) > silence_s:
                    reply.fail("unfinished", f"it was given {now - reply.due:.0f} s")
                    break
            else:
                sending.result()
        finally:
            sending.cancel()
        self._seen.append(reply)
        return reply

    @property
    def _has_answered(self) -> bool:
        return any(each.first for each in self._seen)

    @property
    def prompt_tokens(self) -> int:
        """Of its last answer. If it does not say, a token is taken to be four characters."""
        last = [each for each in self._seen if each.outcome == "ok" and each.ask.typical][-1]
        return last.prompt_tokens or last.ask.size // 4 + 1

    def _patience_s(self, ask: Ask) -> float:
        """Before its first answer a server may be loading its model."""
        known = (
            (each.first - each.due) * max(ask.size / each.ask.size, 1)
            for each in self._seen
            if each.first
        )
        return max(10 * max(known, default=self._timeout_s), LEAST_PATIENCE_S)

    async def _answer(self, make: Callable[[], Ask], **more: Any) -> ChatReply:
        """A server that fails now and then can still be measured."""
        for attempt in range(_TRIES):
            reply = await self._once(make(), **more)
            if reply.outcome == "ok":
                return reply
            if reply.outcome == "rejected" and self._chat.dialect < len(DIALECTS) - 1:
                self._chat.dialect += 1
                continue
            never = reply.outcome == "unfinished" and not self._has_answered
            if never or reply.outcome in (*_FINAL, "rejected") or perf_counter() > self.deadline:
                break
            if reply.outcome == "rate_limited":
                await asyncio.sleep(0.1 * attempt)
            elif attempt == _TRIES // 2 and not self._chat.dialect:
                self._chat.dialect = 1
        raise JidoError(self.explain(reply))

    def explain(self, reply: ChatReply) -> str:
        address = self._chat.address
        said = reply.detail.replace(address.key, "KEY") if address.key else reply.detail
        said = cut(" ".join(said.split()), 300).rstrip(".")
        if reply.outcome == "unreachable":
            return f"cannot reach {address.name}: {said}. Check that the server runs there."
        prompts = "Shorten your prompts" if self._asked.inputs else "Lower --prompt-tokens"
        advice = {
            "unauthorized": "Check its key." if address.key else "It needs a key.",
            "not_found": f"Check --model, and that it serves {address.base}/chat/completions.",
            "redirected": "jido follows none, so that the key goes nowhere else. Give that URL.",
            "rate_limited": "It refuses even one request at a time. Check your quota.",
            "context": f"{prompts} or --new-tokens, or give each of its slots a longer context.",
            "malformed": "Check that it is an OpenAI-compatible server, and that it streams.",
            "too_large": f"A reply may have {MAX_REPLY_BYTES >> 20} MiB, and a line of it "
            f"{MAX_LINE_BYTES >> 20} MiB.",
            "unfinished": "If it is only slow, raise --budget or --timeout.",
        }.get(reply.outcome, "See the server's log.")
        if reply.outcome == "unauthorized":
            advice += f" Give it in {key_variable(address.base)} or --server-key."
        said = f" ({said})" if said else ""
        return f"a request to {address.name} {FAILURES[reply.outcome]}{said}.\n{advice}"

    async def examine(self) -> tuple[ServerFacts, IdlePace]:
        chat, prompts = self._chat, self._prompts
        async with chat:
            self.served = choose_model(self._asked.model, await chat.models())
            chat.model = self.served["id"]
            await (self._answer(prompts.longest) if self._asked.inputs else self._fit_prompts())
            passes, probe_tokens = await self._try_probes()
            await self._warm_up()
            await self._try_without_ignore_eos()
        good = [each for each in self._seen if each.outcome == "ok" and each.ask.typical]
        ttft_s = median((each.first or 0) - each.due for each in good[-3:])
        tpots = [each.tpot_s for each in good[-3:] if each.tpot_s is not None]
        if self._asked.max_tpot_s and not tpots:
            raise JidoError(
                "--max-tpot cannot be judged: the server reports no usage, or sends each reply in "
                "one piece. Leave it out."
            )
        facts = ServerFacts(
            host=chat.address.name,
            is_local=chat.address.is_local,
            model=chat.model and short_name(chat.model),
            engine=_ENGINES.get(str(self.served.get("owned_by"))),
            fixes_lengths=chat.dialect == 0,
            passes_probes=passes,
            idle_ttft_s=round(ttft_s, 6),
            idle_tpot_s=round(median(tpots), 7) if tpots else None,
        )
        latencies = list(map(_latency_s, good))
        longest_s = max(latencies if self._asked.inputs else latencies[-3:])
        return facts, IdlePace(ttft_s, median(latencies[-3:]), longest_s, probe_tokens)

    async def _fit_prompts(self) -> None:
        """Learn from `usage` how many words make the length. It comes from below, so as to fit."""
        prompts, wanted = self._prompts, self._asked.prompt_tokens or 0
        bare = (await self._answer(prompts.brief)).prompt_tokens
        left = max(wanted - (bare or self._asked.prefix_tokens + 20), 0)
        prompts.words = round(left / (1.3 if bare else 1.1))
        if bare and prompts.words >= 10:
            counted = (await self._answer(prompts.brief)).prompt_tokens or 0
            per_word = min(max((counted - bare) / prompts.words, 0.5), 4)
            prompts.words = round(left / per_word) if counted > bare else prompts.words
        else:
            prompts.words = round(left / 1.1)

    async def _try_probes(self) -> tuple[bool, int | None]:
        """The first form of probe that it always gets right. A model that reasons needs room."""
        forms = [None] * self._prompts.can_hide_probes + [PROBE_TOKENS, _REASONING_TOKENS]
        for tokens in forms:
            for _ in range(_PASSES):
                reply = await self._answer(partial(self._trial_probe, tokens))
                if not reply.is_right:
                    break
            else:
                return True, tokens
            if tokens and not (reply.reasoned or "<think>" in reply.text):
                break
        return False, None

    def _trial_probe(self, tokens: int | None) -> Ask:
        """Only its first tokens matter, and a slow server's whole reply would cost the budget."""
        ask = self._prompts.probe(tokens)
        whole = tokens or ask.tokens <= PROBE_TOKENS
        return ask if whole else replace(ask, tokens=PROBE_TOKENS, typical=False)

    async def _warm_up(self) -> None:
        """Until its answers stop getting faster. Of long ones, it takes as few as it can."""
        for _ in range(_MOST_WARM_UPS):
            own = [_latency_s(x) for x in self._seen if x.outcome == "ok" and x.ask.typical]
            steady = len(own) >= 3 and (self._asked.inputs or own[-1] > 0.7 * max(own[-3:]))
            if steady or sum(own) > _LONGEST_WARM_UP_S:
                return
            await self._answer(self._prompts.ordinary)

    async def _try_without_ignore_eos(self) -> None:
        """Past their natural end, some models write what their own server cannot parse."""
        if all(each.outcome not in ("stream_error", "server_error") for each in self._seen):
            return
        if self._chat.dialect > 1:
            return
        failures = []
        for self._chat.dialect in (0, 1):
            replies = [await self._once(self._prompts.ordinary()) for _ in range(_TRIES)]
            failures.append(sum(each.outcome != "ok" for each in replies))
        self._chat.dialect = int(failures[0] > 0 == failures[1])

    async def settle(self, patience_s: float) -> ChatReply | None:
        """Wait until it has dropped what was cancelled. Returns the failure if it has died."""
        async with self._chat:
            for attempt in range(_TRIES // 2):
                reply = await self._once(self._prompts.tiny(), patience_s)
                if reply.outcome not in (*_FINAL, "unfinished", "cut_short", "server_error"):
                    return None
                if perf_counter() > self.deadline:
                    return None
                await asyncio.sleep(0.05 * attempt)
        # It may only be failing at random, as it did before.
        flaky = any(each.outcome == reply.outcome for each in self._seen[: -(_TRIES // 2)])
        return None if flaky and reply.outcome not in _FINAL else reply

    async def recheck(self, missed: Sequence[Ask]) -> tuple[int, int]:
        """How many of these probes went wrong only under load, and how many go wrong anyway."""
        async with self._chat:
            # What it cached under load may be what is corrupt.
            ways: dict[str, dict[str, Any]] = {
                "llamacpp": {"cache_prompt": False},
                "vllm": {"cache_salt": secrets.token_hex(16)},
            }
            uncached = ways.get(str(self.served.get("owned_by")), {})
            replies = [await self._once(ask, 0, **uncached) for ask in missed[:_MOST_RECHECKS]]
        answered = [each.is_right for each in replies if each.outcome == "ok"]
        wrong = round(len(missed) * sum(answered) / len(answered)) if answered else len(missed)
        return wrong, len(missed) - wrong


def _latency_s(reply: ChatReply) -> float:
    return (reply.end or reply.due) - reply.due
