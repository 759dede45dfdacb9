"""The bytes of a quantised checkpoint, added up matrix by matrix from its config.json."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jido.config.hub import QUANTIZER_FILES
from jido.config.values import read_file
from jido.model_sizes import checkpoint, schemes
from jido.model_sizes.keys import UnknownStructure
from jido.model_sizes.layer_plan import Family
from jido.model_sizes.matrices import Matrix, Names
from jido.model_sizes.schemes import PLAIN, Form, Rule, Scheme
from jido.model_sizes.towers import Towers

_SECTIONS = ("quantization_config", "compression_config")
_BESIDE = ("expert_dtype", "transformers_version")
_MOST_DOUBT = 0.015
"""Of the size, for each part that the config leaves open."""
_TOWER_MATRIX = Matrix("tower", 1024, 1024)
_ENCODER = re.compile(r"vision|visual|audio|\bvit\b")
_ONLY_TEXT = re.compile(r"lm_head|language_model|^model\W+layers|expert|router|projector|gate\b")
_NO_LARGE_MATRIX = re.compile(
    r"norm|\bln_|bias|conv|rotary|embed|router|gate\b(?![|)])|projector|merger|modality_proj"
    r"|mtp|nextn|eh_proj|indexers_proj|weights_proj|A_log|\.D$|sinks|scal(e|ar)|act_fn|^mlp1"
)


def section_of(
    config: Mapping[str, Any], text: Mapping[str, Any], folder: Path | None
) -> dict[str, Any] | None:
    """The quantiser's settings, wherever it wrote them. `text` is the language model's part."""
    mlx = config.get("quantization") or text.get("quantization")
    if isinstance(mlx, dict) and "bits" in mlx:
        return {**mlx, "quant_method": "mlx"}
    found = [part[name] for name in _SECTIONS for part in (config, text) if part.get(name)]
    found += [mlx] if mlx else []
    for path in (folder / name for name in QUANTIZER_FILES) if folder and not found else ():
        if path.is_file():
            try:
                found.append(json.loads(read_file(path, "configuration")))
            except ValueError as error:
                raise ValueError(f"the {path.name} beside it is not JSON") from error
    if not found:
        return None
    if not isinstance(found[0], dict):
        raise ValueError("its quantisation settings are not a JSON object")
    beside = {name: text.get(name) or config.get(name) for name in _BESIDE}
    return beside | found[0]


def _means_nothing_large(rule: Rule, scheme: Scheme, names: Names, layers: int) -> bool:
    """Whether a pattern that matches no matrix is for something that is small, or not loaded."""
    text = rule.pattern.replace("\\", "")
    if _NO_LARGE_MATRIX.search(text) or _ENCODER.search(text):
        return True
    if re.search("lm_head|output_layer", text):
        is_tied = all(each.kind != "output" for each in names.matrices)
        return is_tied or rule.form == scheme.forms.get("output", PLAIN) or text == "output_layer"
    if "shared_expert" in text and not any("shared" in each.name for each in names.matrices):
        return True
    # compressed-tensors lists some blocks, though a block's name does not cover its matrices.
    if rule.syntax == "exact" and rule.form == PLAIN and text.endswith(".linear_attn"):
        return True
    return not checkpoint.is_loaded(f".{text.rstrip('.*$')}.", layers)


def _forms(scheme: Scheme, names: Names, layers: int) -> list[Form]:
    """The form of each of the matrices in `names`."""
    ruled: dict[int, Form] = {}
    slack = _MOST_DOUBT / 3 * sum(each.parameters for each in names.matrices)
    for rule in scheme.rules:
        found = names.find(rule.pattern, rule.syntax)
        if not found and not _means_nothing_large(rule, scheme, names, layers):
            raise UnknownStructure(f"{rule.pattern[:80]!r} matches no matrix that jido knows in it")
        # AutoAWQ takes `gate` for gate_proj too, where transformers takes only the router.
        if rule.syntax == "substring" and (whole := names.find(rule.pattern, "path")):
            disputed = sum(names.matrices[number].parameters for number in found - whole)
            if disputed > slack:
                raise UnknownStructure(f"libraries differ on what {rule.pattern[:80]!r} matches")
        for number in found:
            ruled.setdefault(number, rule.form)
    return [
        ruled.get(number, scheme.forms[each.kind]) if each.kind in scheme.forms else PLAIN
        for number, each in enumerate(names.matrices)
    ]


def _tower_bytes(scheme: Scheme, towers: Towers | None, others: float) -> float:
    """The encoders' bytes. They are refused if their doubt matters beside the `others`."""
    if towers is None:
        raise UnknownStructure("it does not give the sizes of its encoder for images or sound")
    plain = 2.0 * towers.parameters
    share = scheme.forms.get("linear", PLAIN).size_bytes(_TOWER_MATRIX) / _TOWER_MATRIX.parameters
    least, most = share * towers.parameters, plain
    named = [rule for rule in scheme.rules if _ENCODER.search(rule.pattern)]
    text = " ".join(rule.pattern for rule in named)
    blocks = {bool(re.search(block, text)) for block in ("att[ne]|qkv", "mlp|feed_forward|fc1")}
    if any(rule.form != PLAIN for rule in named):
        least = towers.parameters / 2
    elif scheme.towers == "plain" or (named and len(blocks) == 1):
        least = plain
    elif scheme.towers == "quantized" and not named:
        # A pattern such as `.*mlp` takes in a part of an encoder without naming it.
        if any(x.syntax != "exact" and not _ONLY_TEXT.search(x.pattern) for x in scheme.rules):
            least = towers.parameters / 2
        else:
            most = least
    if (most - least) / 2 > _MOST_DOUBT * (others + least):
        raise UnknownStructure("it does not say how much of its encoders is quantised")
    if not towers.is_known and most / 2 > _MOST_DOUBT * (others + least):
        raise UnknownStructure("jido has no formula for its encoder for images or sound")
    return (least + most) / 2


def sizes(
    section: Mapping[str, Any],
    matrices: Sequence[Matrix],
    family: Family,
    fields: Mapping[str, Any],
    towers: Towers | None,
) -> dict[str, int]:
    """The bytes of a geometry whose counts are in `fields`. All but `matrices` is in 16 bits."""
    scheme, method = schemes.read(section), schemes.method_of(section)
    if method == "bitsandbytes" and fields["expert_parameters"]:
        raise UnknownStructure("whether its experts are quantised depends on what wrote it")
    names = Names(matrices, family, (rule.pattern for rule in scheme.rules))
    saved = dict.fromkeys(("linear", "routed", "router", "output", "table"), 0.0)
    for matrix, form in zip(names.matrices, _forms(scheme, names, fields["layers"]), strict=True):
        if method == "mlx" and matrix.columns % (form.group or 1):
            continue  # MLX passes over a matrix that does not divide into groups.
        saved[matrix.kind] += 2 * matrix.parameters - form.size_bytes(matrix)
    if method == "mxfp4" and not saved["routed"]:
        raise UnknownStructure("jido knows mxfp4 only for routed experts")
    total = 2 * fields["parameters"] - sum(saved.values())
    in_tables = sum(each.parameters for each in matrices if each.kind == "table")
    lookup = fields["lookup_parameters"] * (2 - saved["table"] / max(in_tables, 1))
    encoders = _tower_bytes(scheme, towers, total)
    return {
        "checkpoint_bytes": round(total + encoders),
        "lookup_bytes": round(lookup + encoders),
        "expert_bytes": round(2 * fields["expert_parameters"] - saved["routed"]),
    }
