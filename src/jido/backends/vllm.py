"""A causal language model on vLLM, stepped by hand so that the first token can be timed."""

import ctypes
import math
import os
from collections.abc import Mapping
from ctypes import byref
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import count
from time import perf_counter
from typing import Any

from jido.backends import cuda_driver
from jido.backends.adapter import BadOutput, NoDevice, Unsupported
from jido.backends.engine import LIKELIEST, Decoder, EngineOrder, ModelVariant, Reply
from jido.dtypes import DTYPES, Array

_BLOCK_TOKENS = 128
_GROUPERS = (
    ("vllm.v1.core.kv_cache_planning", "get_kv_cache_groups_from_builder"),  # From 0.33.
    ("vllm.v1.core.kv_cache_utils", "get_kv_cache_groups"),
)
_MOST_OF_MEMORY = 0.92
# What vLLM's libraries take before it looks at the free memory.
_START_BYTES = 3 << 29


def _replace_uuid_by_number() -> None:
    """CUDA reads the variable once, so it is started first, and stays on the GPU of the UUID.

    The number is NVML's, which is what the engine uses it for. CUDA's own numbers match those
    only in the order of the bus, so that is set for any process that the engine starts.
    """
    name = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if not name.startswith(("GPU-", "MIG-")):
        return
    cuda_driver.synchronize()
    os.environ.update(CUDA_VISIBLE_DEVICES=str(_nvml_index(name)), CUDA_DEVICE_ORDER="PCI_BUS_ID")


def _nvml_index(uuid: str) -> int:
    nvml, handle, index = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p(), ctypes.c_uint()

    def call(name: str, *arguments: object) -> None:
        if code := getattr(nvml, name)(*arguments):
            raise NoDevice(f"NVML cannot tell the number of {uuid} (error {code}); see jido info")

    call("nvmlInitWithFlags", 0)
    call("nvmlDeviceGetHandleByUUID", uuid.encode(), byref(handle))
    if uuid.startswith("MIG-"):
        call("nvmlDeviceGetDeviceHandleFromMigDeviceHandle", handle, byref(handle))
    call("nvmlDeviceGetIndex", handle, byref(index))
    return index.value


def _blocks_of(group: Any, config: Any) -> int:
    """The most that one sequence holds in a cache group."""
    if hasattr(group, "max_allocated_blocks_per_request"):
        return int(group.max_allocated_blocks_per_request(config))
    spec = group.kv_cache_spec
    return math.ceil(float(spec.max_memory_usage_bytes(config) / spec.page_size_bytes))


def _count_blocks_by_group(sequences: int) -> list[int] | None:
    """Layers with a window or a recurrent state form cache groups, each with blocks of its own.

    vLLM knows the groups only once it has loaded the model, and has no setting for each group.
    Returns a list that gains each count that is made, or None if there is no place to make them.
    """
    counts: list[int] = []
    for module_name, name in _GROUPERS:
        module = import_module(module_name) if find_spec(module_name) else None
        if find_groups := getattr(module, name, None):
            break
    else:
        return None

    def grouping(*arguments: Any, **keywords: Any) -> Any:
        groups = find_groups(*arguments, **keywords)
        config = next(x for x in (*arguments, *keywords.values()) if hasattr(x, "cache_config"))
        counts.append(sequences * sum(_blocks_of(each, config) + 1 for each in groups) + 1)
        config.cache_config.num_gpu_blocks_override = counts[-1]
        return groups

    setattr(module, name, grouping)
    return counts


def _free_share(device: Any) -> float:
    """vLLM starts only if its share of the whole memory is free, however little it will use."""
    free, total = device.mem_get_info()
    return float(min(max((free - _START_BYTES) / total, 0.01), _MOST_OF_MEMORY))


class Engine:
    def __init__(self, order: EngineOrder) -> None:
        kind = order.target.device
        if kind == "cuda" and find_spec("vllm"):
            _replace_uuid_by_number()  # Before 0.24, vLLM fails on a UUID as it is imported.
        import vllm
        from vllm.platforms import current_platform

        built = current_platform.device_type
        if built != {"rocm": "cuda"}.get(kind, kind):
            raise NoDevice(
                f"this build of vLLM computes on {built or 'no device here'}, not {kind}"
            )
        self._on_cpu = kind == "cpu"
        self._device = None if self._on_cpu else getattr(import_module("torch"), built)
        self._sampling = partial(
            vllm.SamplingParams, temperature=0, ignore_eos=True, detokenize=False
        )
        blocks = order.most_sequences * (math.ceil(order.most_tokens / _BLOCK_TOKENS) + 1) + 1
        counts = _count_blocks_by_group(order.most_sequences)
        share = {"gpu_memory_utilization": _free_share(self._device)} if self._device else {}
        self._llm = vllm.LLM(
            order.file.path,
            dtype=DTYPES[order.dtype].spellings[0],
            trust_remote_code=order.file.trust_remote_code,
            skip_tokenizer_init=True,
            generation_config="vllm",
            max_model_len=order.most_tokens,
            max_num_seqs=order.most_sequences,
            # All prompts in one step, as in the other engines, and none remembered.
            max_num_batched_tokens=order.most_tokens * order.most_sequences,
            enable_prefix_caching=False,
            # Left alone, it takes nearly all memory for its cache, whatever the work needs.
            block_size=_BLOCK_TOKENS,
            num_gpu_blocks_override=None if counts is None else blocks,
            enforce_eager=self._on_cpu,
            disable_log_stats=True,
            **share,
        )
        how, self._sized = "eager" if self._on_cpu else "compiled, with graphs", counts is not None
        if counts is None:
            how += ", with a cache of vLLM's own size"
        elif not counts:
            how += ", with a cache sized for one group of layers"
        self._numbers, self._order = count(), order
        self.facts: dict[str, Any] = {
            "version": vllm.__version__,
            "compute_dtype": order.target.computes_in(order.dtype),
            "implementation": how,
        }

    def decoder(self, variant: ModelVariant, given: Mapping[str, Array], steps: int) -> Decoder:
        prompts, order = given["input_ids"].tolist(), self._order
        if variant.dtype != order.dtype or len(prompts) > order.most_sequences:
            raise Unsupported(
                f"this vLLM was started for {order.most_sequences} sequences in {order.dtype}"
            )
        timed = partial(self._generate, prompts, steps)
        return Decoder(timed, partial(self._likeliest, prompts, steps))

    def _generate(self, prompts: list[list[int]], steps: int) -> Reply:
        module = self._device
        if module:
            module.reset_peak_memory_stats()
        engine, made = self._llm.llm_engine, {}
        wanted = self._sampling(max_tokens=steps + 1)
        began_s, first_s, in_turns = perf_counter(), None, False
        for prompt in prompts:
            engine.add_request(f"pass-{next(self._numbers)}", {"prompt_token_ids": prompt}, wanted)
        while engine.has_unfinished_requests():
            made.update({each.request_id: len(each.outputs[0].token_ids) for each in engine.step()})
            if made and (len(made) < len(prompts) or len(set(made.values())) > 1):
                in_turns = True
            if first_s is None and len(made) == len(prompts) and all(made.values()):
                first_s = perf_counter()
        ended_s = perf_counter()
        if first_s is None or set(made.values()) != {steps + 1}:
            raise BadOutput(f"it made {min(made.values(), default=0)} tokens, not {steps + 1}")
        if in_turns:
            raise Unsupported("vLLM ran the batch's sequences in turns; try a smaller --batch")
        # A cache of its own size fills the free memory, which says nothing of the model.
        peak_bytes = module.max_memory_allocated() if module and self._sized else None
        return Reply(first_s - began_s, (ended_s - first_s) / steps, peak_bytes or None)

    def _likeliest(self, prompts: list[list[int]], steps: int) -> list[list[int]]:
        """Apart from the timed passes, since asking for them costs time."""
        wanted = self._sampling(max_tokens=steps + 1, logprobs=LIKELIEST)
        requests = [{"prompt_token_ids": each} for each in prompts]
        first = self._llm.generate(requests, wanted, use_tqdm=False)[0].outputs[0]
        pairs = zip(first.token_ids, first.logprobs, strict=True)
        return [list(dict.fromkeys([chosen, *others])) for chosen, others in pairs]
