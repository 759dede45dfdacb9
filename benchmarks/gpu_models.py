"""Whether `jido tune` and `--train` reach an expert's speed on a GPU. `gpu_targets.py` runs these.

The models have random weights, so no network is needed. On a CPU they are tiny, and run eagerly.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

import jido
from jido.backends.torch_device import captured_model
from jido.schema.tuning import Candidate

Row = tuple[str, float, float, float]

_TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 512}
_LLAMA_1B = {
    **{"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    **{"num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": True},
}


def _tuned(
    model: Any, name: str, folder: Path, device: str, **options: Any
) -> tuple[Candidate, Row]:
    """Its choice, and the row of the time that it took."""
    if device == "cpu":
        options |= {"mode": "eager", "dtype": "fp32", "threads": 1, "streams": 1}
    with TemporaryDirectory() as scratch:
        model.save_pretrained(saved := Path(scratch, name))
        began_s = time.perf_counter()
        output = folder / f"tune-{name}.json"
        result = jido.tune(saved, device=device, backend="pytorch", output=output, **options)
    assert result.tuning
    assert result.tuning.choice
    took = f"jido tune on {name}, seconds", time.perf_counter() - began_s, 0, 120
    return result.tuning.choice, took


def llama_rows(folder: Path, device: str) -> Iterator[Row]:
    """On an H100, a static cache with compiling and a graph gave 600 tokens a second."""
    config = transformers.LlamaConfig(**(_TINY if device == "cpu" else _LLAMA_1B))
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    choice, took = _tuned(model, "llama", folder, device, batch=1, prompt_tokens=512)
    yield took
    yield f"tokens a second, on {choice.label}", choice.samples_per_s, 550, float("inf")


def resnet_rows(folder: Path, device: str) -> Iterator[Row]:
    batch, side, sizes = 64, 224, {}
    if device == "cpu":
        batch, side, sizes = 2, 32, {"depths": [1], "hidden_sizes": [16]}
    config = transformers.ResNetConfig(num_labels=1000, **sizes)
    model, dims = transformers.ResNetForImageClassification(config), {"height": side, "width": side}
    choice, took = _tuned(model, "resnet-50", folder, device, batch=batch, dim=dims)
    yield took
    images = torch.randn(batch, 3, side, side, device=device)
    last = {"memory_format": torch.channels_last}
    yield _against_an_expert(choice, model.to(**last), images.contiguous(**last))


def bert_rows(folder: Path, device: str) -> Iterator[Row]:
    sizes = {**_TINY, "num_attention_heads": 2} if device == "cpu" else {}
    model = transformers.BertModel(transformers.BertConfig(**sizes))
    choice, took = _tuned(model, "bert", folder, device, batch=1)
    yield took
    yield _against_an_expert(choice, model, torch.randint(512, (1, 128), device=device))


def training_rows(folder: Path, device: str) -> Iterator[Row]:
    """Against a plain loop on an H100, eager and then with each block compiled."""
    decoder, output = Path(__file__).with_name("decoder.py"), folder / "train.json"
    cases = [] if device == "cpu" else jido.model(decoder, train=True, output=output).results
    for case, rate, gib in zip(cases, (54_400, 64_800), (31.8, 26.9), strict=False):
        own = 4 * 2048 / case.timing.median_s if case.timing else 0
        yield f"training on {case.label}, tokens a second", own, 0.95 * rate, float("inf")
        yield "and its peak, GiB", (case.peak_memory_bytes or 0) / 2**30, 0.9 * gib, 1.1 * gib
        yield "and its gradients were checked", bool(case.error), 1, 1


@torch.inference_mode()
def _against_an_expert(choice: Candidate, model: Any, given: Any) -> Row:
    """It comes after the search, which so gets nothing from the compiler's cache."""
    torch.backends.cudnn.benchmark = True
    model.eval().to(given.device)
    calls: list[Callable[[], object]] = [lambda: model(given)]
    if given.is_cuda:
        compiled = torch.compile(model.half())
        given = given.half() if given.is_floating_point() else given
        calls += [lambda: compiled(given)]
        calls += list(map(captured_model, calls))
    best = len(given) / min(_median_s(each, given.device) for each in calls)
    return f"{choice.label} / the best plain loop", choice.samples_per_s / best, 0.95, float("inf")


def _median_s(call: Callable[[], object], device: Any) -> float:
    times_s = []
    for _ in range(100):
        began_s = time.perf_counter()
        call()
        getattr(torch, device.type).synchronize()
        times_s.append(time.perf_counter() - began_s)
    return statistics.median(times_s)
