"""Generation on PyTorch, through transformers: a causal model, or an encoder and its decoder."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import transformers

from jido.backends import torch_models, torch_profiler
from jido.backends.adapter import BadOutput, Unsupported
from jido.backends.engine import LIKELIEST, Decoder, EngineOrder, ModelFile, ModelVariant, Reply
from jido.backends.pytorch import Adapter
from jido.backends.torch_decoding import (
    Loop,
    StaticLoop,
    cache_name,
    last_logits_only,
    library_loop,
)
from jido.backends.torch_logits import forced_logits
from jido.backends.torch_models import TorchModel
from jido.dtypes import Array


class Engine:
    def __init__(self, order: EngineOrder) -> None:
        self._adapter, self._order = Adapter(order.target), order
        transformers.utils.logging.disable_progress_bar()
        self._models: dict[str, TorchModel] = {}
        self.facts: dict[str, Any] = {
            "version": self._adapter.version,
            "implementation": f"transformers {transformers.__version__}",
        }
        if not order.shared:
            self._model(order.dtype)
            self.facts["compute_dtype"] = self._adapter.compute_dtype(order.dtype)

    def _model(self, dtype: str) -> TorchModel:
        """Every mode and batch of a dtype has the same weights. Its `module` is what generates."""
        if dtype not in self._models:
            file, kind = self._order.file, self._adapter.types[dtype]
            if self._order.encodes:
                loaded = torch_models.load(file, kind)
                model, inputs = loaded.network, loaded.inputs
                start = {"decoder_start_token_id": inputs[-1]["fill"]}
            else:
                model, inputs, start = self._causal(file, kind), [{"name": "input_ids"}], {}
            # The model's own settings may sample, penalise repeats or stop early.
            model.generation_config = transformers.GenerationConfig(
                do_sample=False, pad_token_id=0, **start
            )
            self.facts["parameters"] = model.num_parameters()
            placed = self._placed(model.to(self._adapter.device).eval(), kind)
            self._models[dtype] = TorchModel(model, placed, inputs, "transformers")
        return self._models[dtype]

    def _causal(self, file: ModelFile, dtype: Any) -> Any:
        try:
            with torch_models.asking_for_trust():
                return transformers.AutoModelForCausalLM.from_pretrained(
                    file.path,
                    dtype=dtype,
                    trust_remote_code=file.trust_remote_code,
                    local_files_only=True,
                )
        except ValueError as error:
            if "Unrecognized configuration class" not in str(error):
                raise
            raise Unsupported("it is not a model that generates text from text alone") from error

    def _placed(self, model: Any, dtype: Any) -> Any:
        return model

    def _is_its_own_reference(self, model: Any) -> bool:
        return True

    def profile(self, prompts: Mapping[str, Array], folder: str) -> dict[str, Any]:
        """The prompt up to its last token's logits, then one step with the cache."""
        if self._order.target.mode != "eager":
            raise Unsupported("a text generator is profiled in eager mode only")
        model, state = self._model(self._order.dtype).module, {}
        tokens = torch.tensor(prompts["input_ids"], device=self._adapter.device)
        last, name = last_logits_only(model), cache_name(model)

        @torch.inference_mode()  # type: ignore[untyped-decorator]
        def prompt() -> None:
            found = model(tokens, use_cache=True, **last)
            state.update({name: found[name]} if name and name in found else {})

        @torch.inference_mode()  # type: ignore[untyped-decorator]
        def decode() -> None:
            if not state:
                raise Unsupported("it returns no cache to decode with")
            model(tokens[:, -1:], use_cache=True, **state)

        phases: torch_profiler.Phases = {"prompt": prompt, "decode": decode}
        return torch_profiler.record(phases, model, self._adapter, folder)

    def decoder(self, variant: ModelVariant, prompts: Mapping[str, Array], steps: int) -> Decoder:
        self._refuse_other_modes(variant)
        adapter, model = self._adapter, self._model(variant.dtype)
        torch.set_num_threads(variant.threads)
        tensors = model.tensors(prompts, adapter.types[variant.dtype], adapter.device)
        given = {x["name"]: y for x, y in zip(model.inputs, tensors, strict=True)}
        if not self._order.encodes:
            given["attention_mask"] = torch.ones_like(given["input_ids"])
        if variant.mode == "eager":
            loop = library_loop(model.module, given, steps)
        else:
            how = variant.uses("compiled"), variant.uses("graph")
            loop = StaticLoop(model.network, given["input_ids"], steps, *how)
        logits = partial(forced_logits, model.network, loop, given, steps)
        return Decoder(
            partial(self._timed, loop, variant.threads),
            partial(_likeliest, loop),
            logits if self._is_its_own_reference(model.network) else None,
            {**self.facts, "compute_dtype": adapter.compute_dtype(variant.dtype)},
        )

    def _refuse_other_modes(self, variant: ModelVariant) -> None:
        if variant.uses("channels_last"):
            raise Unsupported("channels-last is for images, and not for generating text")
        if variant.uses("graph") and self._adapter.device.type != "cuda":
            raise Unsupported("a CUDA graph needs an NVIDIA or AMD GPU")
        if variant.mode != "eager" and self._order.encodes:
            raise Unsupported("an encoder-decoder generates in eager mode only")

    def _timed(self, loop: Loop, threads: int) -> Reply:
        torch.set_num_threads(threads)
        accelerator = self._adapter.accelerator
        if allocator := accelerator.allocator if accelerator else None:
            allocator.reset_peak()
        prompt_s, step_s = loop(None)
        return Reply(prompt_s, step_s, allocator.used_bytes() if allocator else None)


def _likeliest(loop: Loop) -> list[list[int]]:
    found: list[list[int]] = []

    def note(logits: Any) -> None:
        if not torch.isfinite(logits.amax(-1)).all():
            raise BadOutput("its logits are NaN or infinite; try a wider --dtype")
        best = [int(logits[0].argmax()), *logits[0].topk(LIKELIEST).indices.tolist()]
        found.append(list(dict.fromkeys(best)))

    loop(note)
    return found
