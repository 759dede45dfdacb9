"""The speed that a server on this machine should give one user, for `jido load` to check."""

from dataclasses import replace

from jido.analysis import footprint
from jido.errors import JidoError
from jido.recommend import evidence
from jido.recommend.model import setting_of
from jido.recommend.options import forms, option_of
from jido.recommend.subject import Subject
from jido.recommend.target import choose_target
from jido.schema.load import SpeedExpectation
from jido.schema.machine import Scan

_SAME_BYTES = 0.1


def expect_one_user(
    subject: Subject, here: Scan, engine: str | None, size_bytes: int | None, context: int
) -> SpeedExpectation:
    """`size_bytes` is that of the weights, if the server says. It tells the quantisation."""
    # The server holds its memory already, so the machine is taken as it would be without it.
    target = choose_target(here, False, [])
    results = [x for x in evidence.read_results([], here.machine, []) if not x.load]
    own = [each for each in results if each.machine.same_hardware(here.machine)]
    setting = setting_of(target, own, None, "bf16", context, 1, 16)
    of_gguf = bool(subject.gguf) or engine in ("llama.cpp", "ollama")
    found = [
        footprint.Usage(name, subject.geometry, weights, context, 1)
        for name, weights in forms(subject, setting)
        if (name == "llama.cpp") == of_gguf
    ]
    if of_gguf and size_bytes:
        found.sort(key=lambda each: abs(each.weights.total - size_bytes))
        found = [x for x in found if abs(x.weights.total / size_bytes - 1) < _SAME_BYTES]
    elif of_gguf:
        found = [each for each in found if each.weights.name == subject.quantization]
    if not found:
        raise JidoError("the form of its weights is unknown. Give its file or folder.")
    load, option = found[0], option_of(found[0], setting)
    if not (option.speed and option.speed.range):
        raise JidoError("jido recommend has no speed for it on this machine.")
    paces = [setting.paces[device] for device in option.devices]
    step_bytes = sum(footprint.read_bytes(replace(load, context=0)))
    # The server may use more GPUs than the model needs, or keep a small model in the CPU's cache.
    usable = [setting.paces[place.id] for place in target.gpus] or paces
    known = all(each.most_gbs and step_bytes > each.cache_bytes for each in usable)
    most_gbs = sum(each.most_gbs or 0 for each in usable)
    return SpeedExpectation(
        model=subject.name,
        outline=list(subject.geometry.outline),
        engine=load.engine,
        quantization=load.weights.name,
        context=context,
        devices=option.devices,
        tokens_per_s=option.speed.tokens_per_s,
        range=option.speed.range,
        limit_tokens_per_s=1e9 * most_gbs / step_bytes if known else None,
    )
