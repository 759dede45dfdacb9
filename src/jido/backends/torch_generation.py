"""Generation on PyTorch, through transformers: a causal model, or an encoder and its decoder."""

import inspect
from collections.abc import Mapping
from functools import partial
from time import perf_counter
from typing import Any

import torch
import transformers

from jido.backends import torch_models, torch_profiler
from jido.backends.adapter import BadOutput, Unsupported
from jido.backends.engine import LIKELIEST, EngineOrder, ModelFile, Reply
from jido.backends.pytorch import Adapter
from jido.dtypes import Array


class _Stopwatch(transformers.generation.BaseStreamer):  # type: ignore[misc]
    """`generate` hands over the prompt, then each step's tokens once they are on the host."""

    def __init__(self) -> None:
        self.moments_s: list[float] = []

    def put(self, tokens: Any) -> None:
        self.moments_s.append(perf_counter())

    def end(self) -> None:
        """Every step has been noted by then."""


class Engine:
    def __init__(self, order: EngineOrder) -> None:
        self._adapter = adapter = Adapter(order.target)
        transformers.utils.logging.disable_progress_bar()
        self._dtype, self._encoded = adapter.types[order.dtype], None
        if order.encodes:
            loaded = torch_models.load(order.file, self._dtype)
            model, self._encoded = loaded.network, loaded
            start = {"decoder_start_token_id": loaded.inputs[-1]["fill"]}
        else:
            model, start = self._causal(order.file), {}
        # The model's own settings may sample, penalise repeats or stop early.
        model.generation_config = transformers.GenerationConfig(
            do_sample=False, pad_token_id=0, **start
        )
        self.facts: dict[str, Any] = {
            "version": adapter.version,
            "compute_dtype": adapter.compute_dtype(order.dtype),
            "implementation": f"transformers {transformers.__version__}",
            "parameters": model.num_parameters(),
        }
        self.model = self._placed(model.to(adapter.device).eval(), order)

    def _causal(self, file: ModelFile) -> Any:
        try:
            with torch_models.asking_for_trust():
                return transformers.AutoModelForCausalLM.from_pretrained(
                    file.path,
                    dtype=self._dtype,
                    trust_remote_code=file.trust_remote_code,
                    local_files_only=True,
                )
        except ValueError as error:
            if "Unrecognized configuration class" not in str(error):
                raise
            raise Unsupported("it is not a model that generates text from text alone") from error

    def _placed(self, model: Any, order: EngineOrder) -> Any:
        return model

    def profile(self, prompts: Mapping[str, Array], folder: str, backward: bool) -> dict[str, Any]:
        """The prompt up to its last token's logits, then one step with the cache."""
        model, state = self.model, {}
        tokens = torch.tensor(prompts["input_ids"], device=self._adapter.device)
        takes = inspect.signature(model.forward).parameters
        last = {"logits_to_keep": 1} if "logits_to_keep" in takes else {}

        @torch.inference_mode()  # type: ignore[untyped-decorator]
        def prompt() -> None:
            found = model(tokens, use_cache=True, **last)
            state.update({k: found[k] for k in ("past_key_values", "cache_params") if k in found})

        @torch.inference_mode()  # type: ignore[untyped-decorator]
        def decode() -> None:
            if not state:
                raise Unsupported("it returns no cache to decode with")
            model(tokens[:, -1:], use_cache=True, **state)

        phases: torch_profiler.Phases = {"prompt": prompt, "decode": decode}
        if backward:
            loss = partial(model, tokens, labels=tokens, use_cache=False)
            phases = {"training step": torch_profiler.training_step(model, lambda: [loss().loss])}
        return torch_profiler.record(phases, model, self._adapter, folder)

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def generate(self, prompts: Mapping[str, Array], steps: int) -> Reply:
        accelerator, stopwatch = self._adapter.accelerator, _Stopwatch()
        allocator = accelerator.allocator if accelerator else None
        if allocator:
            allocator.reset_peak()
        device, generate = self._adapter.device, self.model.generate
        if self._encoded:  # Whisper's own method would detect the language, and stop early.
            generate = partial(transformers.GenerationMixin.generate, self.model)
            tensors = self._encoded.tensors(prompts, self._dtype, device)
            given = {x["name"]: y for x, y in zip(self._encoded.inputs, tensors, strict=True)}
            tokens = given["decoder_input_ids"]
        else:
            tokens = torch.tensor(prompts["input_ids"], device=device)
            given = {"inputs": tokens, "attention_mask": torch.ones_like(tokens)}
        first: list[Any] = []

        def keep_first(tokens: Any, scores: Any) -> Any:
            first[:] = first or [scores[0].clone()]
            return scores

        began_s = perf_counter()
        output = generate(
            **given,
            max_new_tokens=steps + 1,
            streamer=stopwatch,
            logits_processor=transformers.LogitsProcessorList([keep_first]),
        )
        made = output.shape[1] - tokens.shape[1]
        if made != steps + 1:
            raise BadOutput(f"it made {made} tokens, not {steps + 1}")
        if not torch.isfinite(first[0]).all():
            raise BadOutput("its logits are NaN or infinite; try a wider --dtype")
        handed_s, first_s, *_ = moments_s = stopwatch.moments_s
        return Reply(
            first_s - (began_s if self._encoded else handed_s),  # An encoder has run by then.
            (moments_s[-1] - first_s) / steps,
            allocator.used_bytes() if allocator else None,
            first[0].topk(LIKELIEST).indices.tolist(),
        )
