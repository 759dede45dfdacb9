"""A model of transformers, of timm or of a Python file, as a function of named tensors."""

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from jido.backends import preprocess, torch_modules
from jido.backends.adapter import Unsupported
from jido.backends.engine import Input, ModelFile
from jido.dtypes import Array
from jido.ops.reference import BadReference

_SAMPLING_HZ, _AUDIO_S = 16_000, 5
_USUAL_TOKENS = 128


@dataclass
class TorchModel:
    network: Any
    """As its library made it."""
    module: Any
    """It takes the tensors of `inputs`, in their order, and returns a tuple."""
    inputs: list[Input]
    library: str
    facts: dict[str, Any] = field(default_factory=dict)
    """Its `usual` and `longest` sizes, its `task`, and how it was loaded."""

    def outputs(self, tensors: Sequence[Any]) -> dict[str, Array]:
        plain = [f"output_{n + 1}" for n in range(len(tensors))]
        names = getattr(self.module, "output_names", None) or plain
        narrow = (each.float() if each.is_floating_point() else each for each in tensors)
        return {name: x.detach().cpu().numpy() for name, x in zip(names, narrow, strict=True)}

    def tensors(self, feeds: Mapping[str, Array], dtype: Any, device: Any = "cpu") -> list[Any]:
        given = (torch.from_numpy(feeds[each["name"]]) for each in self.inputs)
        return [x.to(device, dtype if x.is_floating_point() else None, copy=True) for x in given]


def load(file: ModelFile, dtype: Any) -> TorchModel:
    torch_modules.seed(0)  # A checkpoint may lack some weights, which every process must share.
    loader = {"transformers": _of_transformers, "timm": _of_timm, "module": _of_file}[file.format]
    model = loader(file, dtype)
    model.module.eval()
    if not file.loss:  # In training, a file's frozen weights stay frozen.
        model.module.requires_grad_(False)
    return model


@contextmanager
def asking_for_trust() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        message = "it has code of its own. Read that, then pass --trust-remote-code"
        raise Unsupported(message) from error


class _ByKeyword(torch.nn.Module):  # type: ignore[misc]
    """A transformers model's answer to its task, without its caches and inner states."""

    def __init__(self, network: Any, names: Sequence[str], pooled: bool) -> None:
        super().__init__()
        self.network, self._names, self._pooled = network, list(names), pooled
        takes_cache = "use_cache" in inspect.signature(network.forward).parameters
        self.options = {"use_cache": False} if takes_cache else {}
        self.output_names: list[str] = []

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        found = self.network(**dict(zip(self._names, tensors, strict=True)), **self.options)
        if not self.output_names:
            names = [name for name, each in found.items() if isinstance(each, torch.Tensor)]
            answers = [name for name in names if "logits" in name or name.startswith("pred")]
            self.output_names = answers or names[: 1 if self._pooled else None]
        return tuple(found[name] for name in self.output_names)


def _model_class(config: Any, pooled: bool, trusted: bool) -> Any:
    import transformers

    name = next(iter(config.architectures or ()), "")
    own = getattr(config, "auto_map", None) or {}
    if trusted and (auto := [key for key, to in own.items() if str(to).endswith(f".{name}")]):
        return getattr(transformers, auto[0])
    # A sentence encoder's configuration may still name the head that it was pretrained with.
    headless = pooled and not name.endswith("EncoderModel")
    return (
        transformers.AutoModel if headless else getattr(transformers, name, transformers.AutoModel)
    )


def _of_transformers(file: ModelFile, dtype: Any) -> TorchModel:
    import transformers

    transformers.utils.logging.disable_progress_bar()
    where = {"trust_remote_code": file.trust_remote_code, "local_files_only": True}
    with asking_for_trust():
        config = transformers.AutoConfig.from_pretrained(file.path, **where)
        kind = _model_class(config, file.pooled, file.trust_remote_code)
        network = kind.from_pretrained(file.path, dtype=dtype, **where)
    facts: dict[str, Any] = {"usual": {}, "task": type(network).__name__}
    facts["multi_label"] = getattr(config, "problem_type", None) == "multi_label_classification"
    facts["generates"] = bool(config.is_encoder_decoder and network.can_generate())
    facts["is_causal"] = file.loss == "next_token"
    inputs = list(_transformers_inputs(network, file, facts))
    module = _ByKeyword(network, [each["name"] for each in inputs], file.pooled)
    facts["loader"], facts["options"] = kind.__name__, module.options
    return TorchModel(network, module, inputs, f"transformers {transformers.__version__}", facts)


def _input(name: str, dtype: str, *shape: int | str, **values: int | None) -> Input:
    return {"name": name, "dtype": dtype, "shape": ["batch", *shape], **values}


def _transformers_inputs(network: Any, file: ModelFile, facts: dict[str, Any]) -> Iterator[Input]:
    config, main, usual = network.config, network.main_input_name, facts["usual"]
    takes = inspect.signature(network.forward).parameters
    both = hasattr(config, "text_config") and hasattr(config, "vision_config")
    text, vision = (getattr(config, f"{part}_config", config) for part in ("text", "vision"))
    if main == "input_ids" or both:
        facts["longest"] = getattr(text, "max_position_embeddings", None)
        usual["sequence_length"] = min(facts["longest"] or _USUAL_TOKENS, _USUAL_TOKENS)
        # Some heads read the state at the token that ends the text.
        end = getattr(text, "eos_token_id", None)
        legal = {"below": text.vocab_size, "last": end if isinstance(end, int) else None}
        yield _input("input_ids", "int64", "sequence_length", **legal)
        if "attention_mask" in takes:
            yield _input("attention_mask", "int64", "sequence_length")
        if "token_type_ids" in takes and getattr(text, "type_vocab_size", 0) > 1:
            yield _input("token_type_ids", "int64", "sequence_length")
    if facts["is_causal"]:  # One that also sees images learns from text alone too.
        return
    if main == "pixel_values" or both:
        usual["height"], usual["width"] = preprocess.image_size(file, vision)
        channels = getattr(vision, "num_channels", 3)
        yield _input("pixel_values", "float32", channels, "height", "width")
    elif main == "input_values":
        usual["audio_samples"] = _SAMPLING_HZ * _AUDIO_S
        yield _input(main, "float32", "audio_samples")
    elif main == "input_features" and hasattr(config, "num_mel_bins"):
        frames = 2 * getattr(config, "max_source_positions", 500)
        yield _input(main, "float32", config.num_mel_bins, frames)
    elif main == "input_features" and hasattr(config, "feature_projection_input_dim"):
        usual["frames"] = 50 * _AUDIO_S
        yield _input(main, "float32", "frames", config.feature_projection_input_dim)
    elif main != "input_ids":
        raise Unsupported(f"jido cannot tell the shape of its {main}. Wrap it in a Python file")
    if "decoder_input_ids" in takes and (facts["generates"] or network.base_model is network):
        if file.loss:  # A decoder learns a whole text at once.
            longest = facts.setdefault("longest", getattr(config, "max_target_positions", None))
            usual.setdefault("sequence_length", min(longest or _USUAL_TOKENS, _USUAL_TOKENS))
            words = getattr(config, "decoder", text).vocab_size
            yield _input("decoder_input_ids", "int64", "sequence_length", below=words)
            return
        starts = (getattr(each, "decoder_start_token_id", None) for each in (config, text))
        start = next((each for each in starts if each is not None), 0)
        yield _input("decoder_input_ids", "int64", 1, fill=start)


def _of_timm(file: ModelFile, dtype: Any) -> TorchModel:
    import timm

    network = timm.create_model(f"local-dir:{file.path}", pretrained=True).to(dtype)
    channels, height, width = timm.data.resolve_model_data_config(network)["input_size"]
    module = torch_modules.OfTensors(network, [torch.empty(0)])
    module.output_names = ["logits" if network.num_classes else "embedding"]
    inputs = [_input("pixel_values", "float32", channels, "height", "width")]
    facts = {"usual": {"height": height, "width": width}, "task": type(network).__name__}
    return TorchModel(network, module, inputs, f"timm {timm.__version__}", facts)


def _member_of(file: ModelFile) -> str:
    code, name = torch_modules.problem_file(file.path), Path(file.path).name
    own = [
        key
        for key, each in vars(code).items()
        if isinstance(each, type)
        and issubclass(each, torch.nn.Module)
        and each.__module__ == code.__name__
    ]
    member = file.member or (own[0] if len(own) == 1 else "Model")
    if not hasattr(code, member):
        hint = f" Write {name}:CLASS with one of: {', '.join(own)}" if own else ""
        raise BadReference(f"it defines no {file.member or 'Model'}.{hint}")
    return member


def _of_file(file: ModelFile, dtype: Any) -> TorchModel:
    """Its member may be a class, a function that makes the model, or the model itself."""
    found = getattr(torch_modules.problem_file(file.path), member := _member_of(file))
    is_called = not isinstance(found, torch.nn.Module)
    make = found if is_called else lambda *_, **__: copy.deepcopy(found)
    network = torch_modules.built(file.path, make).to(dtype)
    takes = list(inspect.signature(network.forward).parameters)
    has_examples = hasattr(torch_modules.problem_file(file.path), "get_inputs")
    if has_examples:
        arguments = torch_modules.example_arguments(file.path)
    elif file.arrays:
        arrays = sorted(
            file.arrays, key=lambda x: takes.index(x["name"]) if x["name"] in takes else 0
        )
        if len(takes) == 1 and takes != ["args"]:  # Further files hold further samples.
            arrays = arrays[:1]
        arguments = [
            torch.empty(x["shape"], dtype=getattr(torch, x["dtype"]), device="meta") for x in arrays
        ]
    else:
        raise BadReference("it has no get_inputs(). Add one, or give arrays with --inputs")
    tensors = torch_modules.tensors_in(arguments)
    if not tensors:
        raise BadReference("get_inputs() gives no tensor")
    plain = len(tensors) == len(arguments) <= len(takes) and "args" not in takes
    # The exporter would rename "input".
    names = ["input_1" if name == "input" else name for name in takes] if plain else []
    firsts = {each.shape[0] if each.ndim else None for each in tensors}
    batch = firsts.pop() if len(firsts) == 1 and any(x.ndim > 1 for x in tensors) else None
    inputs: list[Input] = [
        {
            "name": names[at] if names else f"input_{at + 1}",
            "dtype": "float32" if x.is_floating_point() else str(x.dtype).removeprefix("torch."),
            "shape": ["batch", *x.shape[1:]] if batch else list(x.shape),
        }
        for at, x in enumerate(tensors)
    ]
    facts: dict[str, Any] = {
        "usual": {"batch": batch if has_examples else 1},
        "examples": has_examples,
    }
    facts.update(task=type(network).__name__, member=member, is_called=is_called)
    return TorchModel(network, torch_modules.OfTensors(network, arguments), inputs, "", facts)


def weights_by_kind(network: Any) -> tuple[int, int]:
    """The numbers of weights in linear layers, and in convolutions."""
    linear, convolution = (
        sum(each.weight.numel() for each in network.modules() if isinstance(each, kind))
        for kind in (torch.nn.Linear, torch.nn.modules.conv._ConvNd)
    )
    return linear, convolution
