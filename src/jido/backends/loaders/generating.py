"""The written loader for a text generator of transformers."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers

from jido.backends.loaders.on_pytorch import from_transformers, prepare_torch
from jido.backends.torch_decoding import StaticLoop

Texts = Sequence[Sequence[int]]


class _StaticWriter(StaticLoop):
    def continued(self, prompts: Texts, most: int, ends: set[int]) -> Texts:
        """There is no padding, so a longer prompt is fed its own tokens until they run out."""
        rows = [prompts[at % len(prompts)] for at in range(len(self._token))]
        start, made = min(map(len, rows)), [list[int]() for _ in rows]
        logits = self._start(self._token.new_tensor([row[:start] for row in rows]))
        for position in range(start, max(map(len, rows)) + most):
            self._token.copy_(logits[:, -1:].argmax(-1))
            for at, (token,) in enumerate(self._token.tolist()):
                if position < len(rows[at]):
                    self._token[at] = rows[at][position]
                else:
                    made[at].append(token)
            if all(len(each) >= most or not ends.isdisjoint(each) for each in made):
                break
            logits = self._step()
        return made[: len(prompts)]


def _by_library(model: Any, prompts: Texts, most: int) -> Texts:
    longest = max(map(len, prompts))
    rows = [[0] * (longest - len(row)) + list(row) for row in prompts]
    masks = [[0] * (longest - len(row)) + [1] * len(row) for row in prompts]
    tokens, mask = (torch.tensor(each, device=model.device) for each in (rows, masks))
    with torch.inference_mode():
        made = model.generate(input_ids=tokens, attention_mask=mask, max_new_tokens=most)
    return list(made[:, longest:].tolist())


def of_generator(folder: Path, setup: Mapping[str, Any]) -> Callable[..., list[list[int]]]:
    device, dtype = prepare_torch(setup)
    model = from_transformers(folder, setup, dtype).to(device).eval().requires_grad_(False)
    end = model.generation_config.eos_token_id
    ends = set(end if isinstance(end, list) else [end]) - {None}
    # The model's own settings may sample or penalise repeats, which was not measured.
    model.generation_config = transformers.GenerationConfig(
        do_sample=False, pad_token_id=0, eos_token_id=end
    )
    measured, mode = setup["prompt_tokens"] + setup["new_tokens"] + 1, setup["mode"]
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)

    @cache
    def writer(tokens: int) -> _StaticWriter:
        prompt = torch.zeros((setup["batch"], tokens - 1), dtype=torch.int64, device=device)
        return _StaticWriter(model, prompt, 0, "compiled" in mode, "graph" in mode)

    def generate(prompts: Texts, new_tokens: int = setup["new_tokens"]) -> list[list[int]]:
        prompts = [list(map(int, row)) for row in prompts]
        if not (0 < len(prompts) <= setup["batch"] and all(prompts) and new_tokens > 0):
            raise ValueError(
                f"give from 1 to {setup['batch']} prompts, and a token or more for each"
            )
        tokens = max(map(len, prompts)) + new_tokens
        if context and tokens > context:
            raise ValueError(f"the text would have {tokens} tokens, and the model takes {context}")
        if mode == "eager":
            made = _by_library(model, prompts, new_tokens)
        else:  # A step reads the whole cache, so that grows only for a text that needs it.
            room = measured if tokens <= measured else 1 << (tokens - 1).bit_length()
            made = writer(room).continued(prompts, new_tokens, ends)
        stops = (next((n + 1 for n, x in enumerate(row) if x in ends), None) for row in made)
        return [list(row[:stop][:new_tokens]) for row, stop in zip(made, stops, strict=True)]

    if mode != "eager":
        writer(measured)  # So that no request waits for it.
    return generate
