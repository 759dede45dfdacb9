"""A script: builds the config on its stdin in transformers, without weights, and prints its shapes.

On the meta device a tensor has a shape and no values, so a model of any size fits.
"""

import inspect
import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

_TOKENS = 256
_TIED = "tie_word_embeddings"
_ALIASES = ("num_hidden_layers", "hidden_size", "num_attention_heads", "max_position_embeddings")


def _plain(config: Any) -> Any:
    """Without the settings that would make transformers load a quantiser, a kernel or code."""
    if not isinstance(config, dict):
        return config
    return {
        key: _plain(value)
        for key, value in config.items()
        if key not in ("quantization_config", "auto_map") and "_implementation" not in key
    }


def _build(config: dict[str, Any]) -> Any:
    import torch
    import transformers

    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_plain(config)))
        whole = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    described = whole.get_text_config(decoder=True)
    if _TIED in config and _TIED not in (config.get("text_config") or config):
        setattr(described, _TIED, config[_TIED])
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(
            described, dtype=torch.bfloat16, trust_remote_code=False
        ).eval()


def _filled_cache(model: Any) -> Any:
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class WithoutValues(TorchDispatchMode):  # type: ignore[misc,unused-ignore]
        """Masks and routers ask for values, on which the cache's shape does not depend."""

        def __torch_dispatch__(
            self, call: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if call is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
                return torch.zeros((), dtype=args[0].dtype, device="cpu").item()
            if call is torch.ops.aten.nonzero.default and args[0].is_meta:
                return args[0].new_empty((0, args[0].ndim), dtype=torch.long)
            return call(*args, **(kwargs or {}))

    with torch.no_grad(), WithoutValues():  # type: ignore[no-untyped-call,unused-ignore]
        found = model(torch.zeros((1, _TOKENS), dtype=torch.long, device="meta"), use_cache=True)
    for name in ("past_key_values", "cache", "cache_params"):
        if (cache := found.get(name)) is not None:
            return cache
    raise ValueError("it returns no cache")


def _values(held: Any) -> int:
    if isinstance(held, dict):
        return sum(map(_values, held.values()))
    return 0 if held is None else int(held.numel())


def _layer(layer: Any) -> dict[str, Any]:
    keys = getattr(layer, "keys", None)
    state = sum(_values(getattr(layer, name, None)) for name in ("conv_states", "recurrent_states"))
    compressed = _values(getattr(layer, "compressed_states", None))
    found = {"state": state, "compressed": -(-compressed // _TOKENS)}
    if not _values(keys):
        return found
    assert keys is not None
    return found | {
        "kv_heads": keys.shape[1],
        "key_size": keys.shape[-1],
        "value_size": layer.values.shape[-1],
        "window": getattr(layer, "sliding_window", None),
    }


def _refusal(config: dict[str, Any]) -> str | None:
    package = find_spec("transformers")
    if not (package and package.origin and find_spec("torch")):
        return f"transformers is not installed with PyTorch in {sys.executable}"
    # Its lists of families answer at once, where importing it takes seconds.
    lists = (Path(package.origin).parent / "models" / "auto").glob("*.py")
    family = json.dumps(config.get("model_type") or "")
    if family == '""' or not any(family in file.read_text("utf-8") for file in lists):
        return "the installed transformers does not know it"
    return None


def describe(config: dict[str, Any]) -> dict[str, Any]:
    if refusal := _refusal(config):
        return {"refusal": refusal}
    model = _build(config)
    settings = model.config.to_dict()
    for name in _ALIASES:
        settings[name] = getattr(model.config, name, None)
    folder = Path(inspect.getfile(type(model))).parent
    source = "".join(file.read_text("utf-8") for file in folder.glob("*.py"))
    source += inspect.getsource(type(model.config).__mro__[1])
    names = {*config, *(config.get("text_config") or ())}
    layers = [_layer(layer) for layer in _filled_cache(model).layers]
    recurrent = "linear_attention" in (settings.get("layer_types") or ())
    if not any(each["state"] or ("kv_heads" in each and not recurrent) for each in layers):
        raise ValueError("it keeps its state outside the usual cache")
    return {
        "settings": settings,
        "unused": sorted(name for name in names if name not in source),
        "shapes": {name: list(each.shape) for name, each in model.named_parameters()},
        "layers": layers,
    }


if __name__ == "__main__":
    # This folder's `kernels` would stand in for the package that transformers looks for.
    sys.path = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
    reply = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    with reply:
        json.dump(describe(json.load(sys.stdin)), reply, default=str)
