"""Decoding as a share of the memory's limit, and what others make of a generator's modes."""

import pytest

import jido
from jido.analysis import decoding, figures
from jido.analysis.derive import derive
from jido.model_sizes.geometry import read_config
from jido.schema.model import ModelFacts
from jido.server.audit import audit
from tests.support.advised import LLAMA_8B, ask, config, h100, option
from tests.support.made_up import case, result

LLAMA_1B = LLAMA_8B | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
LLAMA_1B |= {"tie_word_embeddings": True}


def decoded(folder, sizes, rates, batch=1, device="cuda:0"):
    """`rates` are the steps a second of each mode."""
    point = {"model": "m", "prompt_tokens": 512, "new_tokens": 32, "batch": batch}
    same = {"op": "generate", "params": point, "dtype": "bf16", "device": device}
    cases = [case("pytorch", 1 / rate, None, mode=mode, **same) for mode, rate in rates.items()]
    for each in cases:
        each.case_id += f"/{each.mode}"
    geometry = read_config(config(folder, sizes))
    models = [ModelFacts(name="m", format="transformers", size_bytes=1, geometry=geometry)]
    machine = jido.scan(replay=h100(folder)).machine
    made = result(*cases).model_copy(update={"kind": "model", "machine": machine, "models": models})
    derive(made)
    return made


def share_of(case):
    return next((each.value for each in case.metrics if each.name == decoding.SHARE), None)


@pytest.mark.parametrize(("sizes", "rate", "limit"), [(LLAMA_1B, 600, 1230), (LLAMA_8B, 138, 200)])
def test_the_limit_on_an_h100_is_the_measured_one(folder, sizes, rate, limit):
    (found,) = decoded(folder, sizes, {None: rate}).results
    assert share_of(found) == pytest.approx(100 * rate / limit, rel=0.02)


def test_only_the_chosen_experts_and_each_sequences_cache_count(folder):
    experts = LLAMA_8B | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
    dense, sparse, batched = (
        share_of(decoded(folder, sizes, {None: 50}, batch).results[0])
        for sizes, batch in ((LLAMA_8B, 1), (experts, 1), (LLAMA_8B, 64))
    )
    assert sparse / dense == pytest.approx(13.1 / 7.5, rel=0.02)
    assert batched / dense == pytest.approx((15.0 + 64 * 0.0714) / 15.07, rel=0.02)


def test_an_unknown_bandwidth_gives_no_share(folder):
    assert share_of(decoded(folder, LLAMA_1B, {None: 9}, device="cpu").results[0]) is None


def test_the_audit_passes_a_file_without_the_share_and_not_a_raised_one(folder):
    made = decoded(folder, LLAMA_1B, {None: 86})
    older, raised = made.model_copy(deep=True), made.model_copy(deep=True)
    older.results[0].metrics.pop()
    raised.results[0].metrics[-1].value *= 2
    assert [len(audit(each).mismatches) for each in (made, older, raised)] == [0, 0, 1]


def test_a_graphs_speed_does_not_pass_for_eagers(folder):
    made = decoded(folder, LLAMA_1B, {None: 86, "graph": 399})
    assert made.results[1].speedup.ratio == pytest.approx(399 / 86, rel=0.02)
    answer = ask(jido.scan(replay=h100(folder)), made, model=config(folder, LLAMA_1B), context=545)
    speed = option(answer, "pytorch", "bf16").speed
    assert (speed.basis, speed.tokens_per_s) == ("measured", pytest.approx(86, rel=0.02))
    assert len({title for _, title, _ in figures._measured(made)}) == 2
