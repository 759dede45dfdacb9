"""How jido sizes and checks vLLM. The stand-in has the names and calls of three of its releases."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import pytest

from jido.backends import vllm
from jido.backends.adapter import Target
from jido.backends.engine import EngineOrder, ModelFile
from jido.harness.process import Failure
from jido.models.language import _hold_to_likeliest

GIB = 1 << 30
BY_SPEC = SimpleNamespace(
    kv_cache_spec=SimpleNamespace(max_memory_usage_bytes=lambda config: 250, page_size_bytes=100)
)
BY_GROUP = SimpleNamespace(max_allocated_blocks_per_request=lambda config: 3)
PLANNING, BUILDER = "kv_cache_planning", "get_kv_cache_groups_from_builder"


def started(monkeypatch, place, name, group, calls=True):
    """The engine's facts, and the blocks that its cache would get."""
    config, before = SimpleNamespace(cache_config=SimpleNamespace()), [object()] * (name == BUILDER)

    def module(name, **members):
        made = ModuleType(name)
        vars(made).update(members, __spec__=ModuleSpec(name, None), __path__=[])
        monkeypatch.setitem(sys.modules, name, made)
        return made

    def llm(path, num_gpu_blocks_override, **options):
        config.cache_config.num_gpu_blocks_override = num_gpu_blocks_override
        if calls:
            getattr(home, name)(*before, config, {})

    module("vllm", LLM=llm, SamplingParams=dict, __version__="0")
    module("vllm.platforms", current_platform=SimpleNamespace(device_type="cpu"))
    for each in ("vllm.v1", "vllm.v1.core", "vllm.v1.core.kv_cache_utils"):
        module(each)
    home = module(f"vllm.v1.core.{place}", **{name: lambda *given: [group] * 2})
    file, target = ModelFile("m", "transformers"), Target("cpu", 1, None, "eager")
    engine = vllm.Engine(EngineOrder(file, "fp32", target, most_tokens=300, most_sequences=5))
    return engine.facts["implementation"], config.cache_config.num_gpu_blocks_override


@pytest.mark.parametrize(
    "release",
    [
        ("kv_cache_utils", "get_kv_cache_groups", BY_SPEC),
        (PLANNING, BUILDER, BY_SPEC),
        (PLANNING, BUILDER, BY_GROUP),
    ],
    ids=["0.32", "0.33", "0.36"],
)
def test_each_cache_group_gets_its_blocks(monkeypatch, release):
    assert started(monkeypatch, *release) == ("eager", 5 * 2 * (3 + 1) + 1)


def test_a_release_that_groups_elsewhere_sizes_its_own_cache_and_says_so(monkeypatch):
    said, blocks = started(monkeypatch, "moved", BUILDER, BY_GROUP)
    assert ("of vLLM's own size" in said, blocks) == (True, None)
    said, blocks = started(monkeypatch, PLANNING, BUILDER, BY_GROUP, calls=False)
    assert ("for one group" in said, blocks) == (True, 21)


@pytest.mark.parametrize("free_gib", [79, 40, 6])
def test_it_asks_for_no_more_than_is_free(free_gib):
    gpu = SimpleNamespace(mem_get_info=lambda: (free_gib * GIB, 80 * GIB))
    assert 0.7 * free_gib < 80 * vllm._free_share(gpu) < free_gib - 1


def test_later_tokens_are_checked_until_a_near_tie():
    first = [[1, 2], [3, 4], [5, 6]]
    _hold_to_likeliest([[1, 2], [4, 3], [8, 9]], first)
    with pytest.raises(Failure, match="token 3"):
        _hold_to_likeliest([[1, 2], [3, 4], [8, 9]], first)
