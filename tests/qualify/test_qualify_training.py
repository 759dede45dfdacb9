"""The runbook's training step: real gradients on the CPU, and their verdicts on stand-in nodes."""

import pytest

from jido.analysis.runbook import DECODER, decoder_flops
from jido.backends.adapter import Target
from jido.qualify.job import make_job
from jido.qualify.training import judge_digests
from tests.support.planted_faults import is_gradients, planted
from tests.support.qualifications import found
from tests.support.rigs import H100

slow = pytest.mark.slow


def verdicts(*digests, promised=True):
    failures = judge_digests({f"gpu{n}": own for n, own in enumerate(digests)}, promised)
    return {device: failure.status for device, failure in failures.items()}


@slow
def test_the_decoder_has_its_size_and_the_flops_that_pytorch_counts():
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from jido.worker.runbook.training import decoder

    batch, length, layers, width = DECODER
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        model = decoder(layers, width)
        model(torch.zeros(batch, length, dtype=torch.long)).sum().backward()
    assert sum(weight.numel() for weight in model.parameters()) == pytest.approx(1.208e9, rel=1e-3)
    counted = counter.get_total_flops() / (batch * length)
    assert decoder_flops(length, layers, width) == pytest.approx(counted, rel=1e-6)


@slow
def test_one_flipped_bit_is_found_as_far_as_the_number_of_gpus_allows():
    import torch

    from jido.backends.pytorch import Adapter
    from jido.worker.runbook.training import Training

    def digests(*bad_passes):
        adapter = Adapter(Target("cpu", torch.get_num_threads(), ["fp32"], "eager"))
        training, passes = Training(adapter, (2, 16, 1, 128), "fp32"), iter(range(2))

        def flip(weight):
            if next(passes) in bad_passes:
                weight.grad.view(torch.int32)[5, 7] ^= 1

        training._model[1].qkv.weight.register_post_accumulate_grad_hook(flip)
        return training.gradients().digests

    with torch.enable_grad():
        right, once, always = digests(), digests(1), digests(0, 1)
        assert verdicts(right, digests()) == {}
    assert verdicts(once) == {"gpu0": "incorrect"}
    assert verdicts(always) == {}  # One GPU cannot see an error that repeats.
    assert verdicts(right, once) == {"gpu1": "incorrect"}
    assert verdicts(right, always) == {"gpu0": "incorrect", "gpu1": "incorrect"}
    assert verdicts(right, always, right) == {"gpu1": "incorrect"}


def test_software_that_never_repeats_is_not_blamed_on_the_gpus():
    assert set(verdicts("ab", "cd").values()) == {"unsupported"}
    assert verdicts("ab", promised=False) == {"gpu0": "unsupported"}


@slow
def test_wrong_gradients_fail_health_and_leave_the_scores(node):
    planted(where=is_gradients, facts={"digests": ["wrong"] * 2})(node.build(3))
    result = node.qualify(code=2)
    assert list(found(result)) == [("wrong_answers", "cuda:1")]
    assert result.qualification.scores.grade == "Premium"
    assert "on which 2 identical GPUs agree" in node.output


@slow
def test_a_slow_exchange_and_unrepeatable_gradients_warn(node):
    node.speed = lambda gpu, request: 0.5 if request.kind == "train_together" else 1.0
    node.facts = lambda gpu, request: {"digests": ["a", "b"]} if is_gradients(request) else {}
    result = node.build(2).qualify("--training-only")
    assert list(found(result)) == [("slow_exchange", None)]
    assert "Its gradients were not compared" in node.output


@slow
@pytest.mark.parametrize(("mib", "ranged"), [("81559", True), ("24000", False)])
def test_only_the_whole_decoder_is_held_against_an_h100s_speed(node, mib, ranged):
    fields = H100.split("|")
    node.speed = lambda gpu, request: 0.7
    result = node.build(1, "|".join([*fields[:3], mib, *fields[4:]])).qualify("--training-only")
    assert (make_job({}).scale.decoder == DECODER) == ranged
    assert (("slow", "cuda:0") in found(result, "warn")) == ranged
