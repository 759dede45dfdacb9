"""What each quantiser's section of a config.json says: which matrices are stored in which form.

The defaults, and the way in which each list of names is read, are those of vLLM 0.36,
transformers 5.27, compressed-tensors 0.21 and mlx-lm 0.32.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from jido.model_sizes.keys import Keys, UnknownStructure
from jido.model_sizes.matrices import Kind, Matrix, Syntax


@dataclass(frozen=True)
class Form:
    """How one matrix is stored."""

    bits: int
    group: int | None = None
    """The columns that share a scale. None: all of them."""
    shared_bits: float = 0
    """Of a group's scale and zero. One scale for a whole matrix is too small to count."""
    group_rows: int = 1
    column_bytes: int = 0
    """Of the index that gives each column its group."""

    def size_bytes(self, matrix: Matrix) -> float:
        across = -(-matrix.columns // self.group) if self.group else 1
        groups = across * -(-matrix.rows // self.group_rows)
        bits = matrix.rows * matrix.columns * self.bits + groups * self.shared_bits
        return matrix.copies * (bits / 8 + matrix.columns * self.column_bytes)


PLAIN = Form(16)
_MXFP4, _MXFP8, _NVFP4 = Form(4, 32, 8), Form(8, 32, 8), Form(4, 16, 8)
_FP8_BY_ROW = Form(8, None, 32)
_MODELOPT = {
    "FP8": Form(8),
    "W8A16_FP8": Form(8),
    "FP8_PER_CHANNEL_PER_TOKEN": _FP8_BY_ROW,
    "FP8_PB_WO": Form(8, 128, 32, 128),
    "MXFP8": _MXFP8,
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
}
_MLX_MODES = {"mxfp4": _MXFP4, "mxfp8": _MXFP8, "nvfp4": _NVFP4}
_SKIPPED = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
_BYTE_FORMATS = ("int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized")
_PACKED_FORMATS = ("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized")


class Rule(NamedTuple):
    pattern: str
    syntax: Syntax
    form: Form = PLAIN


@dataclass(frozen=True)
class Scheme:
    forms: Mapping[Kind, Form]
    """For matrices that no rule matches. A kind that is not listed is never quantised."""
    rules: list[Rule]
    """The first that matches a matrix decides its form."""
    towers: Literal["plain", "quantized", "unknown"] = "plain"
    """What becomes of the encoders for images and sound, if no rule names them."""


def _in_layers(form: Form) -> dict[Kind, Form]:
    return {"linear": form, "routed": form}


def _object(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UnknownStructure(f"its {name[:80]} is not a JSON object")
    return value


def _patterns(keys: Keys, *names: str) -> list[str]:
    found: list[Any] = []
    for name in names:
        listed = keys.get(name) or []
        for each in listed if isinstance(listed, list) else [None]:
            found += each if isinstance(each, list) else [each]
        if not all(each and isinstance(each, str) for each in found):
            raise UnknownStructure(f"its {name} is not a list of names")
    return found


def _skipped(keys: Keys, syntax: Syntax = "path") -> list[Rule]:
    return [Rule(each, syntax) for each in _patterns(keys, *_SKIPPED)]


def _bits(keys: Keys, *names: str) -> int:
    if (bits := keys.need(*names)) > 16:
        raise UnknownStructure(f"no weight is quantised to {bits} bits")
    return bits


def _group(keys: Keys, *names: str) -> int | None:
    return None if any(keys.get(name) == -1 for name in names) else keys.need(*names)


def _blocks(keys: Keys, name: str, bits: int, shared_bits: int) -> Form:
    block = keys.numbers(name)
    if len(block) != 2 or not all(block):
        raise UnknownStructure(f"its {name} is not two sizes")
    return Form(bits, block[1], shared_bits, block[0])


def _gptq(keys: Keys) -> Scheme:
    def form(own: Keys) -> Form:
        # Zeros and g_idx are stored whatever `sym` and `desc_act` say.
        bits = _bits(own, "bits")
        return Form(bits, _group(own, "group_size"), 16 + bits, column_bytes=4)

    keys = Keys({"group_size": 128, **keys.values})
    usual, rules = form(keys), _skipped(keys)
    for pattern, changes in _object(keys.get("dynamic") or {}, "dynamic").items():
        if pattern.startswith("-:"):
            rules.append(Rule(pattern[2:], "regex"))
        else:
            changed = form(keys.overlaid(_object(changes, pattern)))
            rules.append(Rule(pattern.removeprefix("+:"), "regex", changed))
    forms = _in_layers(usual)
    if listed := _patterns(keys, "modules_in_block_to_quantize"):
        if any(rule.form != PLAIN for rule in rules):
            raise UnknownStructure("it has both dynamic widths and modules_in_block_to_quantize")
        forms = _in_layers(PLAIN)
        rules += [Rule(each, "path", usual) for each in listed]
    if keys.flag("lm_head"):
        forms["output"] = usual
    return Scheme(forms, rules)


def _awq(keys: Keys) -> Scheme:
    if not keys.get("q_group_size"):
        keys = Keys({"group_size": 128, **keys.values})
    bits, group = _bits(keys, "bits", "w_bit"), _group(keys, "group_size", "q_group_size")
    form = Form(bits, group, 16 + (0 if keys.get("zero_point") is False else bits))
    forms = _in_layers(form)
    if keys.flag("lm_head"):
        forms["output"] = form
    return Scheme(forms, _skipped(keys, "substring"))


def _compressed_form(group: Keys, common_format: str | None) -> Form:
    if group.get("weights") is None:
        return PLAIN
    weights = Keys(_object(group.get("weights"), "weights"))
    bits, layout = _bits(weights, "num_bits"), group.text("format") or common_format
    if layout in _BYTE_FORMATS:
        bits = max(bits, 8)
    elif layout not in (*_PACKED_FORMATS, "mixed-precision", None) or 32 % bits:
        raise UnknownStructure(f"jido does not know {bits} bits in the format {layout!r:.40}")
    size = weights.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    strategy = weights.text("strategy") or implied
    is_micro = weights.text("type") == "float" and (bits == 4 or layout == "mxfp8-quantized")
    shared = (8 if is_micro else 16) + (bits if weights.get("symmetric") is False else 0)
    if strategy in ("group", "tensor_group"):
        reordered = weights.get("actorder") in (True, "group", "dynamic")
        return Form(bits, weights.need("group_size"), shared, column_bytes=4 * reordered)
    if strategy == "block":
        return _blocks(weights, "block_structure", bits, shared)
    if strategy not in ("channel", "tensor"):
        raise UnknownStructure(f"jido does not know the strategy {strategy[:40]!r}")
    return Form(bits, None, shared if strategy == "channel" else 0)


def _compressed_tensors(keys: Keys) -> Scheme:
    def rule(target: str, form: Form = PLAIN) -> Rule:
        is_regex = target.startswith("re:")
        return Rule(target.removeprefix("re:"), "regex" if is_regex else "exact", form)

    sparsity = _object(keys.get("sparsity_config") or {}, "sparsity_config")
    if sparsity.get("format", "dense") != "dense":
        raise UnknownStructure("its sparsity_config compresses the weights further")
    forms: dict[Kind, Form] = {**_in_layers(PLAIN), "output": PLAIN, "table": PLAIN}
    targeted = []
    for name, group in _object(keys.get("config_groups") or {}, "config_groups").items():
        own = Keys(_object(group, name))
        form = _compressed_form(own, keys.text("format"))
        if not (targets := _patterns(own, "targets")):
            raise UnknownStructure(f"its {name[:40]} has no targets")
        for target in targets:
            if target == "Linear":
                forms |= {**_in_layers(form), "output": form}
            elif target == "Embedding":
                forms["table"] = form
            else:
                targeted.append(rule(target, form))
    # A name comes before an expression, and both before a class.
    targeted.sort(key=lambda each: (each.syntax == "regex", each.pattern))
    return Scheme(forms, [*map(rule, _patterns(keys, "ignore")), *targeted], "quantized")


def _fp8(keys: Keys) -> Scheme:
    for name in ("modules_to_convert", "quantized_layers"):
        if keys.get(name):
            raise UnknownStructure(f"jido does not read {name} beside fp8")
    form = _FP8_BY_ROW if keys.text("quant_method") == "fbgemm_fp8" else Form(8)
    if keys.get("weight_block_size"):
        form = _blocks(keys, "weight_block_size", 8, 8 if keys.get("scale_fmt") == "ue8m0" else 32)
    experts = keys.text("store_dtype", "expert_dtype") or "fp8"
    if experts not in ("fp8", "fp4", "mxfp4"):
        raise UnknownStructure(f"jido does not know experts in {experts[:40]!r}")
    routed = form if experts == "fp8" else _MXFP4
    return Scheme({"linear": form, "routed": routed}, _skipped(keys), "unknown")


def _mxfp4(keys: Keys) -> Scheme:
    return Scheme({"routed": _MXFP4}, _skipped(keys))


def _bitsandbytes(keys: Keys) -> Scheme:
    if keys.flag("load_in_4bit"):
        # Double quantisation keeps each scale in a byte, with a float for 256 of them.
        form = Form(4, 64, 8 + 32 / 256 if keys.flag("bnb_4bit_use_double_quant") else 32)
    elif keys.flag("load_in_8bit"):
        form = PLAIN if keys.flag("llm_int8_has_fp16_weight") else Form(8, None, 32)
    else:
        raise UnknownStructure("it sets neither load_in_4bit nor load_in_8bit")
    # It quantises only Linear modules, and transformers 5 holds experts in plain tensors.
    forms: dict[Kind, Form] = {"linear": form}
    if keys.get("llm_int8_skip_modules") is not None:
        forms["output"] = form  # The list replaces the default, which is the output layer.
    # transformers 4 found a name anywhere in a path. Later releases look only at its ends.
    syntax: Syntax = "path" if (keys.text("transformers_version") or "4.")[:2] == "4." else "end"
    rules = [Rule(each, syntax) for each in _patterns(keys, "llm_int8_skip_modules")]
    return Scheme(forms, rules, "quantized")


def _modelopt(keys: Keys) -> Scheme:
    def form(own: Keys) -> Form:
        algorithm = (own.text("quant_algo") or "").upper()
        if algorithm not in _MODELOPT:
            raise UnknownStructure(f"jido does not know the quant_algo {algorithm[:40]!r}")
        found = _MODELOPT[algorithm]
        return replace(found, group=own.number("group_size") or 16) if found == _NVFP4 else found

    if isinstance(nested := keys.get("quantization"), dict):
        keys = Keys(nested)
    if keys.text("quant_algo") != "MIXED_PRECISION":
        return Scheme(_in_layers(form(keys)), _skipped(keys), "unknown")
    layers = _object(keys.get("quantized_layers"), "quantized_layers")
    rules = [Rule(name, "path", form(Keys(_object(own, name)))) for name, own in layers.items()]
    return Scheme({**_in_layers(PLAIN), "output": PLAIN}, _skipped(keys) + rules)


def _mlx(keys: Keys) -> Scheme:
    def form(own: Keys) -> Form:
        mode = own.text("mode") or "affine"
        if mode == "affine":
            return Form(_bits(own, "bits"), own.need("group_size"), 32)
        if mode not in _MLX_MODES:
            raise UnknownStructure(f"jido does not know the mode {mode[:40]!r}")
        return _MLX_MODES[mode]

    usual = form(keys)
    rules = [
        Rule(name, "path", form(Keys(own)) if isinstance(own, dict) else usual if own else PLAIN)
        for name, own in keys.values.items()
        if isinstance(own, dict | bool)
    ]
    return Scheme({**_in_layers(usual), "output": usual, "table": usual, "router": usual}, rules)


_READERS: dict[str, Callable[[Keys], Scheme]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "mxfp4": _mxfp4,
    "bitsandbytes": _bitsandbytes,
    "modelopt": _modelopt,
    "mlx": _mlx,
}


def method_of(section: Mapping[str, Any]) -> str:
    """The quantiser's name. Early releases of some did not write it."""
    if named := Keys(section).text("quant_method"):
        return "modelopt" if named.startswith("modelopt") else named.lower()
    if "quant_algo" in section or "producer" in section:
        return "modelopt"
    if "load_in_4bit" in section or "load_in_8bit" in section:
        return "bitsandbytes"
    if "w_bit" in section and "q_group_size" in section:
        return "awq"
    return "gptq" if "desc_act" in section else "quantized"


def read(section: Mapping[str, Any]) -> Scheme:
    method = method_of(section)
    if method == "quantized":
        raise UnknownStructure("it names no quant_method")
    if method not in _READERS:
        raise UnknownStructure(f"jido knows only the methods {', '.join(_READERS)}")
    return _READERS[method](Keys(section))
