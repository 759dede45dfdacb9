"""The requests that time a text generator, and that check its logits."""

from collections.abc import Mapping
from dataclasses import asdict
from time import perf_counter
from typing import Any

import numpy as np

from jido.backends.adapter import Target, Unsupported
from jido.backends.engine import Decoder, LanguageEngine, ModelVariant
from jido.dtypes import Array
from jido.wire import Message
from jido.worker import memory
from jido.worker.buffers import taken
from jido.worker.deviation import Deviation

# A model rules a token out with a logit below this.
_RULED_OUT = -1e4


def feeds_of(given: Mapping[str, Any]) -> dict[str, Array]:
    """The arrays of an offer, or else random tokens of a `shape`."""
    if "shape" not in given:
        return taken(dict(given))
    return {"input_ids": np.random.default_rng(0).integers(0, given["below"], given["shape"])}


def _loss(found: Array, right: Array) -> dict[str, Any]:
    """Each token's mean is taken off. It changes no choice, and GPT-2's would hide any error."""
    possible, deviation = ~(right <= _RULED_OUT), Deviation()
    got, wanted = (
        {"logits": np.where(possible, x - x.mean(-1, keepdims=True, where=possible), 0)}
        for x in (found, right)
    )
    deviation.add(got, wanted)
    return asdict(deviation.loss())


class GenerationRequests:
    """A part of the model server."""

    target: Target
    language: LanguageEngine
    decoders: dict[str, Decoder]

    def prompt(self, request: Message) -> Message:
        """Make a variant ready to `generate` from these prompts. It may compile."""
        fields, began_s = request.fields, perf_counter()
        variant, prompts = ModelVariant(**fields["variant"]), feeds_of(fields["feeds"])
        decoder = self.language.decoder(variant, prompts, fields["steps"])
        self.decoders[fields["key"]] = decoder
        return Message("ok", {"load_s": perf_counter() - began_s, "facts": decoder.facts})

    def likeliest(self, request: Message) -> Message:
        """One pass, which also warms up."""
        show, began_s = self.decoders[request.fields["key"]].likeliest, perf_counter()
        return Message("ok", {"likeliest": show and show(), "pass_s": perf_counter() - began_s})

    def check_logits(self, request: Message) -> Message:
        """The variant's `loss`, and in 16 bits the `usual` one. Or else why it is `unchecked`."""
        if (forced := self.decoders[request.fields["key"]].logits) is None:
            return Message("ok", {"unchecked": "this engine gives no logits to compare"})
        try:
            found, right, plain = forced()
        except Unsupported as error:
            return Message("ok", {"unchecked": str(error)})
        finally:
            memory.return_freed_memory()  # Else the reference would count in the variant's peak.
        usual = None if plain is None else _loss(plain, right)["relative"]
        return Message("ok", {"loss": _loss(found, right), "usual": usual})

    def generate(self, request: Message) -> Message:
        memory.reset_family_peak()
        reply = asdict(self.decoders[request.fields["key"]].generate())
        if reply["peak_bytes"] is None and self.target.device == "cpu":
            reply["peak_bytes"] = memory.family_peak_bytes() or None
        return Message("ok", reply)

    def drop_prompt(self, request: Message) -> Message:
        self.decoders.pop(request.fields["key"], None)
        return Message("ok")

    def perplexity(self, request: Message) -> Message:
        return Message("ok", self.language.perplexity(**request.fields))  # type: ignore[attr-defined]
