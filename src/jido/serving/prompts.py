"""What is asked: made-up stories, the user's own prompts, and probes whose answer is known."""

import hashlib
import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any

from jido.config.values import read_text
from jido.errors import UsageError
from jido.schema.load import LoadSettings

Messages = list[dict[str, str]]

PROBE_TOKENS = 16
"""Room for a code and a few words before it."""

# Common words, which nearly every tokenizer keeps whole. Random tokens would make nonsense, which
# a draft model cannot guess and experts are not trained on.
_PEOPLE = "farmer teacher doctor king queen soldier student driver pilot writer judge child cook"
_KINDS = "old young quiet kind tired happy careful poor famous brave clever gentle proud strange"
_DEEDS = "found carried lost bought made opened moved sold cleaned saw wanted left kept took"
_LOOKS = "small large red green blue heavy broken wooden round white black long empty warm"
_THINGS = "box key book letter map boat chair clock bag ring stone lamp coat basket bell"
_WHERE = "near behind beside inside under above beyond outside"
_PLACES = "river bridge market garden school forest station tower village harbor church hill"
_SLOTS = [each.split() for each in (_KINDS, _PEOPLE, _DEEDS, _LOOKS, _THINGS, _WHERE, _PLACES)]
_WORDS = sorted({word for slot in _SLOTS for word in slot})
_SENTENCES_KEPT = 4096
_PROBE_WORDS = 8
"""How much longer a probe's task is than that of an ordinary prompt."""
_TASK = "Continue this story:"
_FIELDS = ("messages", "prompt", "text", "question", "instruction", "input", "content")


@dataclass(frozen=True)
class Ask:
    messages: Messages
    tokens: int
    code: str | None = None
    """What a probe's reply must hold."""
    typical: bool = True
    """It is as much work as any other request, so its times count."""

    @property
    def size(self) -> int:
        return sum(len(each["content"]) for each in self.messages)


def _said(text: str) -> Messages:
    return [{"role": "user", "content": text}]


class Prompts:
    """Never seeded: a second run would find the first one's prompts in the server's cache."""

    def __init__(self, asked: LoadSettings, own: Sequence[Messages] = ()) -> None:
        self._asked, self._random = asked, random.Random()
        self.words = 0
        """Of a story, until the server has said how many make the length that was asked for."""
        self._own = self._random.sample(own, len(own))
        self._turns = cycle(self._own)
        self._leads = self._new_leads()
        self._sentences = [self._sentence() for _ in range(_SENTENCES_KEPT)]
        self._prefix = self._story(round(asked.prefix_tokens / 1.1))

    def _sentence(self) -> str:
        return "The {} {} {} a {} {} {} the {}.".format(*map(self._random.choice, _SLOTS))

    def _story(self, words: int) -> str:
        whole, rest = divmod(max(words, 0), 10)
        *sentences, last = self._random.choices(self._sentences, k=whole + 1)
        return " ".join([*sentences, *last.split()[:rest]])

    def _new_leads(self) -> Iterator[str]:
        """Four words that never come again, of which the first changes every time."""
        orders = [self._random.sample(_WORDS, len(_WORDS)) for _ in range(4)]
        for number in count():
            digits = [number // len(_WORDS) ** place for place in range(len(orders))]
            places = (sum(digits[: n + 1]) % len(_WORDS) for n in range(len(orders)))
            yield " ".join(order[at] for order, at in zip(orders, places, strict=True))

    def _led(self, messages: Messages) -> Messages:
        first, *rest = messages
        lead = "" if self._asked.verbatim else f"{next(self._leads)}\n\n"
        return [{**first, "content": lead + first["content"]}, *rest]

    def ordinary(self, tokens: int | None = None) -> Ask:
        if self._own:
            messages = self._led(next(self._turns))
        else:
            parts = self._prefix, f"{next(self._leads)}.", _TASK, self._story(self.words)
            messages = _said(" ".join(filter(None, parts)))
        return Ask(messages, tokens or self._asked.new_tokens)

    def longest(self) -> Ask:
        longest = max(self._own, key=lambda messages: Ask(messages, 0).size)
        return Ask(self._led(longest), self._asked.new_tokens)

    def brief(self) -> Ask:
        """An ordinary prompt, only to learn its length."""
        return Ask(self.ordinary().messages, 2, typical=False)

    def tiny(self) -> Ask:
        return Ask(_said(next(self._leads)), 2, typical=False)

    def probe(self, tokens: int | None = None) -> Ask:
        """Given `tokens`, a bare one with that much room. Otherwise one like any other request."""
        code = str(self._random.randrange(10_000, 100_000))
        story = "" if tokens else self._story(self.words - _PROBE_WORDS)
        # SmolLM2-135M gets this right. It misses half if the task comes last and lacks the code.
        text = f"{code} is the code. Repeat the code {code}. {story}".rstrip()
        return Ask(_said(text), tokens or self._asked.new_tokens, code, typical=not tokens)

    @property
    def can_hide_probes(self) -> bool:
        asked = self._asked
        has_room = asked.new_tokens >= PROBE_TOKENS // 2 and self.words >= _PROBE_WORDS
        return has_room and not (self._own or asked.prefix_tokens)


def read_prompts(path: Path) -> tuple[list[Messages], str]:
    """With their digest, which does not depend on how the file was saved."""
    if path.suffix.lower() not in (".txt", ".text", ".md", "", ".jsonl", ".ndjson"):
        raise UsageError(f"--inputs cannot read {path.name}. Give a .txt or a .jsonl file.")
    text = read_text(path, "prompts")
    if "\0" in text:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    # Not splitlines(), which also splits at characters that a prompt may hold.
    lines = enumerate(map(str.strip, text.replace("\r\n", "\n").replace("\r", "\n").split("\n")), 1)
    is_json = path.suffix.lower() in (".jsonl", ".ndjson")
    prompts = [
        _from_json(line, f"line {number} of {path}") if is_json else _said(line)
        for number, line in lines
        if line
    ]
    if not prompts:
        raise UsageError(f"{path} has no prompts.")
    return prompts, hashlib.sha256(json.dumps(prompts).encode()).hexdigest()


def _from_json(line: str, where: str) -> Messages:
    try:
        row: Any = json.loads(line)
        json.dumps(row, ensure_ascii=False).encode()  # Half of a surrogate pair cannot be sent.
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{where} is not JSON. Each line must be one whole object.") from error
    fields = _lowered(row)
    fields = _lowered(fields.get("body")) or fields  # A request of OpenAI's batch format.
    found = next((fields[name] for name in _FIELDS if fields.get(name)), row)
    if isinstance(found, str) and found.strip():
        second = fields.get("text_pair") or ("instruction" in fields and fields.get("input"))
        more = f"\n\n{second}" if isinstance(second, str) and second != found else ""
        return _said(found.strip() + more)
    turns = list(map(_lowered, found)) if isinstance(found, list) else []
    messages = [{name: turn.get(name) for name in ("role", "content")} for turn in turns]
    while messages and messages[-1]["role"] == "assistant":  # The answer, in a training set.
        messages.pop()
    if messages and all(isinstance(value, str) for each in messages for value in each.values()):
        return [{name: str(value) for name, value in each.items()} for each in messages]
    has = f" It has: {', '.join(islice(fields, 8))[:200]}." if fields else ""
    raise UsageError(
        f'{where} has no prompt. It needs "text", "prompt", or "messages" of plain text.{has}'
    )


def _lowered(row: Any) -> dict[str, Any]:
    return {name.strip().lower(): row[name] for name in row} if isinstance(row, dict) else {}
