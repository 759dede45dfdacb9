"""The logits that a generator gives after forced tokens, beside those that it should give."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from jido.backends.adapter import Unsupported
from jido.backends.engine import Logits
from jido.backends.torch_decoding import Loop, takes
from jido.dtypes import Array

_MOST_POSITIONS = 17


def forced_logits(model: Any, loop: Loop, given: Mapping[str, Any], steps: int) -> Logits:
    """Of the batch's first and last sequences, from the first token to the last step.

    The tokens are random: a model's own often repeat, and then a stale cache would hardly show.
    """
    name = "decoder_input_ids" if "decoder_input_ids" in given else "input_ids"
    prompt = given[name]
    rows = sorted({0, len(prompt) - 1})
    positions = sorted({steps * n // (_MOST_POSITIONS - 1) for n in range(_MOST_POSITIONS)})
    draws, forced, kept = torch.Generator().manual_seed(0), list[Any](), list[Any]()

    def force(logits: Any) -> Any:
        if len(forced) in positions:
            kept.append(logits[rows].float().cpu())
        # The end of a vocabulary has the tokens that stand for images, or for nothing.
        tokens = torch.randint(logits.shape[-1] // 2 + 1, (len(prompt), 1), generator=draws)
        forced.append(tokens.to(prompt.device))
        return forced[-1]

    loop(force)
    whole = {key: values[rows] for key, values in given.items()}
    whole[name] = torch.cat([prompt, *forced[:-1]], 1)[rows]
    if name == "input_ids":
        whole["attention_mask"] = torch.ones_like(whole[name])
    at = torch.tensor(positions, device=prompt.device) + prompt.shape[1] - 1
    found = torch.stack(kept, 1).numpy()
    try:
        plain = _without_cache(model, whole, at)
    except Exception as error:  # Generating may work, and fit, where this does not.
        raise Unsupported(f"a pass without a cache failed with {type(error).__name__}") from error
    if model.dtype == torch.float32:
        return Logits(found, plain)
    try:
        with _in_fp32(model):
            wide = {k: x.float() if x.is_floating_point() else x for k, x in whole.items()}
            return Logits(found, _without_cache(model, wide, at), plain)
    except Exception:  # Quantised and fused kernels take 16 bits only, and memory may be short.
        return Logits(found, plain)


def _without_cache(model: Any, given: Mapping[str, Any], at: Any) -> Array:
    if takes(model, "logits_to_keep"):
        logits = model(**given, use_cache=False, logits_to_keep=at).logits
    else:
        logits = model(**given, use_cache=False).logits[:, at]
    values: Array = logits.float().cpu().numpy()
    return values


@contextmanager
def _in_fp32(model: Any) -> Iterator[None]:
    """Each block is widened only while it runs, so that a model that fills the device fits."""
    lists = (each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    blocks = {block for each in lists for block in each if not isinstance(block, type(each))}
    inside = {id(weight) for block in blocks for weight in block.parameters()}
    running: list[ExitStack] = []

    with ExitStack() as whole:

        def enter(block: Any, inputs: Any) -> None:
            running.append(whole.enter_context(_widened(block.parameters())))

        whole.enter_context(_widened(x for x in model.parameters() if id(x) not in inside))
        for block in blocks:
            whole.enter_context(block.register_forward_pre_hook(enter))
            whole.enter_context(block.register_forward_hook(lambda *_: running.pop().close()))
        yield


def _widened(weights: Iterable[Any]) -> ExitStack:
    """Closing it gives each weight its own memory back, at the address that graphs hold."""
    with ExitStack() as undo:
        for weight in weights:
            if weight.dtype in (torch.float16, torch.bfloat16):
                undo.callback(setattr, weight, "data", weight.data)
                weight.data = weight.data.float()
        return undo.pop_all()
