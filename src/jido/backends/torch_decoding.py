"""Two loops that generate with a transformers model: its own, and one over a static cache."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import Any

import torch
import transformers

from jido.backends.adapter import BadOutput, Launch, Unsupported
from jido.backends.torch_device import captured_model

Watcher = Callable[[Any], Any]
"""Sees the logits of each token in turn. It returns the tokens to force, or else None."""
Loop = Callable[[Watcher | None], tuple[float, float]]
"""One pass. It gives the time to the first token, and that of each later one."""

_WARM_UP_TOKENS = 8
# Attention's fused kernels take a mask without padding it if its rows are a multiple of this.
_ALIGNMENT = 8


def takes(model: Any, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters


def cache_name(model: Any) -> str | None:
    """Of the argument that takes a cache, and of the output that has it. Releases differ."""
    return next((x for x in ("cache", "past_key_values", "cache_params") if takes(model, x)), None)


def last_logits_only(model: Any) -> dict[str, int]:
    return {"logits_to_keep": 1} if takes(model, "logits_to_keep") else {}


class _Stopwatch(transformers.generation.BaseStreamer):  # type: ignore[misc]
    """`generate` hands over the prompt, then each step's tokens once they are on the host."""

    def __init__(self) -> None:
        self.moments_s: list[float] = []

    def put(self, tokens: Any) -> None:
        self.moments_s.append(perf_counter())

    def end(self) -> None:
        """Every step has been noted by then."""


def library_loop(model: Any, given: Mapping[str, Any], steps: int) -> Loop:
    """transformers' `generate`, with the cache that it chooses."""
    encodes, generate = "decoder_input_ids" in given, model.generate
    if encodes:  # Whisper's own method would detect the language, and stop early.
        generate = partial(transformers.GenerationMixin.generate, model)
    length = given["decoder_input_ids" if encodes else "input_ids"].shape[1]

    def run(watcher: Watcher | None) -> tuple[float, float]:
        def watched(tokens: Any, scores: Any) -> Any:
            forced = watcher and watcher(scores)
            return scores if forced is None else torch.zeros_like(scores).scatter_(1, forced, 1.0)

        processors = transformers.LogitsProcessorList([watched] if watcher else [])
        stopwatch, began_s = _Stopwatch(), perf_counter()
        with torch.inference_mode():
            output = generate(
                **given, max_new_tokens=steps + 1, streamer=stopwatch, logits_processor=processors
            )
        if (made := output.shape[1] - length) != steps + 1:
            raise BadOutput(f"it made {made} tokens, not {steps + 1}")
        handed_s, first_s, *_, last_s = stopwatch.moments_s
        # An encoder has run before the prompt is handed over.
        return first_s - (began_s if encodes else handed_s), (last_s - first_s) / steps

    return run


class StaticLoop:
    """Every step has the same shapes and addresses, so that it can be compiled, or be a graph.

    The prompt runs eagerly, into the same cache.
    """

    def __init__(self, model: Any, prompt: Any, steps: int, compiled: bool, graph: bool) -> None:
        self._model, self._prompt, self._steps = model, prompt, steps
        if (name := cache_name(model)) is None:
            raise Unsupported("it cannot take a static cache: its layers keep a state of their own")
        self._name, self._last = name, last_logits_only(model)
        self._token = token = prompt[:, :1].clone()
        tokens = max(prompt.shape[1] + steps, 2 * _WARM_UP_TOKENS)
        self._cache = cache = _static_cache(model, tokens + -tokens % _ALIGNMENT)

        def step(forward: Any) -> Any:
            return forward(input_ids=token, use_cache=True, **{name: cache}).logits

        # Steps that warm up fill the cache too, and after the whole prompt they might overrun it.
        with _unsupported_if("it cannot take a static cache"):
            self._start(prompt[:, :_WARM_UP_TOKENS])
            before = _python_state(cache)
            step(model)
        if moved := [key for key, now in _python_state(cache).items() if before.get(key) != now]:
            raise Unsupported(f"its cache is not static: Python changes {moved[0][1]} in each step")
        self._step: Launch = partial(step, model)
        if compiled:
            torch._dynamo.config.cache_size_limit = 256
            self._step = partial(step, torch.compile(model.forward, fullgraph=True, dynamic=False))
            with _unsupported_if("its step cannot be compiled as a whole"):
                self._step()
        if graph:
            self._step = captured_model(self._step)

    def _start(self, prompt: Any) -> Any:
        self._cache.reset()
        found = self._model(prompt, use_cache=True, **{self._name: self._cache}, **self._last)
        if found.get(self._name) is not self._cache:
            raise Unsupported("it cannot take a static cache: it makes one of its own")
        return found.logits

    def _choose(self, logits: Any, watcher: Watcher | None) -> float:
        """The token becomes the next step's input, and reaches the host. Returns that moment."""
        forced = watcher and watcher(logits[:, -1])
        self._token.copy_(logits[:, -1:].argmax(-1) if forced is None else forced)
        self._token.cpu()
        return perf_counter()

    def __call__(self, watcher: Watcher | None) -> tuple[float, float]:
        began_s = perf_counter()
        first_s = last_s = self._choose(self._start(self._prompt), watcher)
        for _ in range(self._steps):
            last_s = self._choose(self._step(), watcher)
        return first_s - began_s, (last_s - first_s) / self._steps


def _static_cache(model: Any, tokens: int) -> Any:
    with _unsupported_if("it cannot take a static cache"):
        cache = transformers.StaticCache(config=model.config, max_cache_len=tokens)
        # A window's layer counts its position in Python, which a graph would freeze. A whole layer
        # counts on the device, and the model's mask still applies the window.
        for at, layer in enumerate(cache.layers):
            if type(layer) is transformers.StaticSlidingWindowLayer:
                cache.layers[at] = transformers.StaticLayer(max_cache_len=tokens)
    return cache


def _python_state(cache: Any) -> dict[tuple[int, str], object]:
    """All of a cache that a replayed step cannot change: its numbers, and its tensors' places."""

    def plain(value: Any) -> object:
        if isinstance(value, torch.Tensor):
            return value.data_ptr(), value.shape
        if isinstance(value, dict | list | tuple):
            return list(map(plain, value.values() if isinstance(value, dict) else value))
        return value if isinstance(value, int | float) else None

    owners = enumerate([cache, *cache.layers])
    return {(at, name): plain(x) for at, owner in owners for name, x in vars(owner).items()}


@contextmanager
def _unsupported_if(what: str) -> Iterator[None]:
    """Each of the hundreds of architectures refuses with an error of its own."""
    try:
        yield
    except (Unsupported, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise Unsupported(f"{what}: {type(error).__name__}: {cause}") from error
