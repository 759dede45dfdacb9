"""A config.json's sizes, as transformers builds it in the Python that has PyTorch."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

import jido
from jido.hardware.software import interpreter_of
from jido.model_sizes.formula import HEADS, INNER, head_sizes
from jido.model_sizes.keys import Keys, UnknownStructure
from jido.model_sizes.layer_plan import CHOSEN, LayerCache, cache_fields

_SCRIPT = Path(jido.__file__).parent / "worker" / "meta_model.py"
_TIMEOUT_S = 180
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "CUDA_VISIBLE_DEVICES": ""}


def build(config: dict[str, Any]) -> dict[str, Any]:
    try:
        ran = subprocess.run(
            [interpreter_of("pytorch"), _SCRIPT],
            input=json.dumps(config),
            capture_output=True,
            text=True,
            errors="replace",
            env={**os.environ, **_OFFLINE},
            timeout=_TIMEOUT_S,
            check=False,
        )
    except subprocess.TimeoutExpired as error:
        raise UnknownStructure(f"transformers did not build it in {_TIMEOUT_S} s") from error
    if ran.returncode:
        cause = (ran.stderr.strip() or "it crashed").splitlines()[-1].strip()[:120]
        raise UnknownStructure(f"transformers cannot run it without weights ({cause})")
    built: dict[str, Any] = json.loads(ran.stdout)
    if "refusal" in built:
        raise UnknownStructure(built["refusal"])
    return built


def sizes(built: dict[str, Any], keys: Keys, width: int) -> dict[str, Any]:
    """The fields of a geometry that the tensors' shapes do not give."""
    cached = [layer for layer in built["layers"] if "kv_heads" in layer]
    caches = [
        LayerCache(x["kv_heads"], x["kv_heads"] * (x["key_size"] + x["value_size"]), x["window"])
        for x in cached
    ]
    fields = cache_fields(caches)
    # An indexer's keys, and tokens that were pooled, grow with the context beside any window.
    pooled = [LayerCache(1, x["compressed"], None) for x in built["layers"] if x["compressed"]]
    fields["caches"] += cache_fields(pooled)["caches"]
    first = cached[0] if cached else {"kv_heads": 0, "key_size": 0, "value_size": 0}
    inner = keys.number(*INNER) or 4 * width
    if chosen := keys.number(*CHOSEN):
        inner = chosen * (keys.number("moe_intermediate_size") or inner)
    if keys.number("kv_lora_rank") and keys.number("qk_nope_head_dim"):
        heads = head_sizes(keys, width)  # A latent does not show them.
    else:
        heads = {
            "heads": keys.number(*HEADS) or 0,
            "kv_heads": first["kv_heads"],
            "head_size": first["key_size"],
            "value_size": first["value_size"],
        }
    state = sum(layer["state"] for layer in built["layers"])
    return fields | heads | {"feed_forward": inner, "state_values": state}
