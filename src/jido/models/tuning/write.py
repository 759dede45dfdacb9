"""`--write`: the chosen form of the model, and a `load.py` that runs it without jido."""

import logging
import pprint
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jido.backends.padding import DYNAMIC, Padding
from jido.dtypes import DTYPES
from jido.errors import JidoError, UsageError
from jido.harness.process import Failure
from jido.models.engine import ModelEngine, Params
from jido.models.forward import Forward, needs_fixed_shapes
from jido.models.sources import Source
from jido.models.tuning import needed_files
from jido.models.tuning.bundle import bundled
from jido.models.tuning.destination import LOADER, filling
from jido.models.tuning.job import TuneJob
from jido.worker import feeds

_FORWARD = """\
load() returns one function for each stream. Call each from a thread of its own, with a dict of
NumPy arrays. INPUTS has their names, and the largest shapes that were measured. A batch may be
smaller, and its texts of any length up to SETUP["longest"]. The function returns the list of the
arrays in OUTPUTS."""
_GENERATOR = """\
load() returns generate(prompts, new_tokens). It takes up to BATCH lists of token ids, and returns
the list of the tokens that follow each, chosen greedily. Call it from one thread at a time."""
_TEMPLATE = '''"""The settings that jido tune chose.

{usage}
"""

{imports}

HERE = Path(__file__).resolve().parent
SETUP = {setup}
{names}


def load():
    return {entry}(HERE, SETUP)


{definitions}
'''
_MOST_TOKENS = 1 << 20

log = logging.getLogger("jido")


def check_writable(job: TuneJob) -> None:
    """Before the search. It leaves out the engines that have no loader and were not asked for."""
    families = job.space.families
    engines = {family: job.engine(family) for family in families}
    lacking = [x for x in families if engines[x].generates and x.who.backend != "pytorch"]
    if refused := lacking if lacking == families else [x for x in lacking if x.who.is_named]:
        raise UsageError(
            f"--write has no loader for {refused[0].who.backend}, which runs the model as it is. "
            "Leave it out, and give that engine the settings that are chosen."
        )
    families[:] = [each for each in families if each not in lacking]


def write(job: TuneJob, folder: Path) -> Path:
    """Returns the loader's path."""
    if job.chosen is None:
        raise JidoError("--write needs the search itself. Run jido tune again, without --resume.")
    chosen: Any = job.chosen
    if chosen.engine.generates:
        return write_generator(chosen.engine.source, chosen.engine, chosen.point, folder)
    return write_forward(chosen, folder)


def write_generator(source: Source, engine: ModelEngine, point: Params, folder: Path) -> Path:
    """For PyTorch. `point` has the batch, the prompt's tokens and the new ones."""
    loader, trusted = "AutoModelForCausalLM", engine.options.trust_remote_code
    setup = {**_how(engine), **point, "loader": loader, "trust_remote_code": trusted}
    with filling(folder) as draft:
        needed_files.copy_published(source, loader if trusted else None, draft / "model")
        _save(draft, "generating", "of_generator", _GENERATOR, setup, ["batch", "threads"])
    return folder / LOADER


def write_forward(chosen: Forward, folder: Path) -> Path:
    engine, original = chosen.engine, chosen.original
    try:
        with filling(folder) as draft:
            facts = original.loader_facts(engine.who, engine.dtype, chosen.point)
            setup = {**_how(engine), "streams": chosen.streams or 1, **_shapes(chosen, facts)}
            if engine.who.backend == "pytorch":
                entry = f"of_{original.source.facts.format}"
                setup.update(_copy_for_pytorch(chosen, facts, draft))
            else:
                entry = "of_file"
                setup.update(file=_copy_export(chosen, draft), config=chosen.config)
            names = ["inputs", "outputs", "threads", "streams"]
            _save(draft, f"on_{engine.who.backend}", entry, _FORWARD, setup, names)
    except Failure as failure:
        raise JidoError(f"cannot write to {folder}: {failure.reason.rstrip('.')}.") from failure
    finally:
        original.close()
    return folder / LOADER


def _save(
    draft: Path, module: str, entry: str, usage: str, setup: Mapping[str, Any], names: list[str]
) -> None:
    imports, definitions = bundled(f"jido.backends.loaders.{module}", entry)
    text = _TEMPLATE.format(
        usage=usage,
        imports=imports,
        setup=pprint.pformat(setup, width=92, sort_dicts=False).replace("\n", "\n" + " " * 8),
        names="\n".join(f'{name.upper()} = SETUP["{name}"]' for name in names),
        entry=entry,
        definitions=definitions,
    )
    (draft / LOADER).write_text(text, "utf-8")


def _how(engine: ModelEngine) -> dict[str, Any]:
    who = engine.who
    how = {"device": who.placement.kind, "dtype": engine.dtype, "threads": engine.threads}
    if who.backend == "pytorch":
        held = DTYPES["fp32" if engine.dtype == "int8" else engine.dtype].spellings[0]
        how.update(mode=who.backend_mode, torch_dtype=held)
    return how


def _shapes(chosen: Forward, facts: Mapping[str, Any]) -> dict[str, Any]:
    """What the loader's `AnyShape` needs, to take other shapes than the measured ones."""
    original, who, batch = chosen.original, chosen.engine.who, chosen.original.batch(chosen.point)
    places = zip(batch["names"], batch["places"], strict=True)
    inputs = {name: (shape, np.dtype(dtype).name) for name, (_, shape, dtype) in places}
    fills, fixed = original.fills, original.fixed_axes(who, chosen.path)
    rigid, longest = needs_fixed_shapes(who) is not False, original.described.get("longest")
    one_length = bool(fills) and (1 in fixed or not facts["any_length"])
    measured = list(chosen.padded.buckets)
    if fills and not measured and (one_length or (rigid and chosen.padding != DYNAMIC)):
        measured = [inputs["input_ids"][0][1]]
    buckets = list(measured)
    if one_length:
        longest = buckets[-1]
        if 1 not in fixed:
            log.warning(
                "ONNX Runtime did not show that the export is right at other lengths, so the "
                "loader pads texts to the measured length and takes at most %d tokens.",
                longest,
            )
    while buckets and buckets[-1] < (longest or _MOST_TOKENS):  # Built if ever they are needed.
        buckets.append(min(1 << buckets[-1].bit_length(), longest or _MOST_TOKENS))
    axes = original.token_axes(chosen.point) if buckets and not facts["own_length"] else {}
    return {
        "inputs": inputs,
        "outputs": facts["outputs"],
        "batch": chosen.batch or 1,
        "batched": sorted(feeds.batched_inputs(original.inputs)),
        "fills_batch": facts["samples_apart"] and (rigid or 0 in fixed),
        "rigid": rigid,
        "longest": longest,
        "varying": [] if buckets else list(fills),
        "measured_buckets": measured,
        "padding": vars(Padding(fills, buckets, axes)),
    }


def _copy_export(chosen: Forward, draft: Path) -> str:
    path, original = Path(chosen.path), chosen.original
    if path.suffix.lower() == ".onnx":
        weights = original.copy_graph(chosen.engine.who, path, draft / path.name)
    else:
        weights = [path.name, path.with_suffix(".bin").name]  # OpenVINO's own form.
    needed_files.copy(path.parent, weights, draft)
    return path.name


def _copy_for_pytorch(chosen: Forward, facts: Mapping[str, Any], draft: Path) -> dict[str, Any]:
    """PyTorch runs the model as it was published, so that is what is saved."""
    source, said = chosen.original.source, chosen.original.described
    if source.facts.format == "module":
        read = map(Path, facts["files"])
        file, directory = needed_files.copy_module(source.path, read, draft / "model")
        return {
            **{key: said[key] for key in ("member", "is_called", "examples")},
            "file": file.relative_to(draft).as_posix(),
            "directory": directory and directory.name,
        }
    trusted, loader = chosen.engine.options.trust_remote_code, said.get("loader")
    needed_files.copy_published(source, loader if trusted else None, draft / "model")
    return {"loader": loader, "options": said.get("options"), "trust_remote_code": trusted}
