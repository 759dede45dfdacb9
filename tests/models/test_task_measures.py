"""Which variants keep a model's predictions, and which of those `jido tune` may choose."""

import numpy as np
import pytest

from jido.analysis.derive.tuning import inexactness
from jido.schema.model import Quality, TuneSettings
from jido.schema.tuning import Candidate, Tuning
from jido.worker.deviation import Deviation

RNG = np.random.default_rng(0)
LOGITS, SCORES = RNG.standard_normal((200, 10)), 5 * RNG.standard_normal((200, 1))
VECTORS = RNG.standard_normal((200, 64))


def noisy(values, size):
    return values + size * np.random.default_rng(1).standard_normal(values.shape)


def loss_of(found, right, batch=8):
    deviation = Deviation()
    for at in range(0, len(next(iter(right.values()))), batch):
        parts = ({name: x[at : at + batch] for name, x in each.items()} for each in (found, right))
        deviation.add(*parts, batch=batch, fresh=batch)
    return deviation.loss()


def standing(found, right, dtype="bf16", inputs="arrays", **asked):
    loss = loss_of(found, right)
    quality = Quality(
        against="m",
        inputs=inputs,
        **{k: v for k, v in vars(loss).items() if k in Quality.model_fields},
    )
    candidate = Candidate.model_construct(
        dtype=dtype, error=loss.relative, quality=quality, case_id="infer.v1"
    )
    limits = {"max_error": 0.02, "min_agreement": 0.99, **asked}
    tuning = Tuning(model="m", max_p99_s=None, **limits)
    return inexactness(candidate, tuning, TuneSettings(**asked))


def test_every_output_is_judged_and_not_only_the_first():
    right = {"features": VECTORS, "logits": LOGITS - 100}
    found = {**right, "logits": noisy(right["logits"], 0.5)}
    loss = loss_of(found, right)
    assert (loss.relative < 0.01, loss.cosine, loss.top1_agreement < 0.8) == (True, 1, True)
    assert standing(found, right) == standing(found, right, max_error=0.5) == "changes_predictions"
    assert standing(found, right, min_agreement=0.5) is None


def test_a_near_tie_may_go_either_way():
    right = np.tile([3.0, 0, -1], (200, 1))
    right[:20, 1], found = 2.99, right.copy()
    found[:20, 1] = 3.01
    assert loss_of({"logits": found}, {"logits": right}).top1_agreement == 1
    right[:20, 1] = 2.5
    assert loss_of({"logits": found}, {"logits": right}).top1_agreement == 0.9


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("shape", [(-1, 1), (-1,)])
def test_a_ranker_is_held_to_its_order_across_batches(batch, shape):
    right = {"scores": SCORES.reshape(shape) + 1000}
    assert loss_of({"scores": right["scores"] + 3}, right, batch).order_agreement == 1
    shuffled = {"scores": noisy(right["scores"], 2)}
    assert 0.8 < loss_of(shuffled, right, batch).order_agreement < 0.95
    assert standing(shuffled, right) == "changes_predictions"


def test_one_logit_keeps_its_sign_and_labels_stay_equal():
    assert loss_of({"logits": SCORES + 2}, {"logits": SCORES}).top1_agreement < 0.9
    labels = LOGITS.argmax(1) + 1000
    changed = np.where(np.arange(200) < 10, labels + 1, labels)
    assert loss_of({"label": changed}, {"label": labels}).top1_agreement == 0.95


def test_an_excellent_measure_outweighs_the_raw_error_of_its_own_output_only():
    right, found = {"pooler_output": VECTORS}, {"pooler_output": noisy(VECTORS, 0.03)}
    assert loss_of(found, right).relative > 0.02
    assert standing(found, right, inputs="random") is None
    assert standing(found, right, max_error=0.02) == "over_error"
    assert standing({"pooler_output": noisy(VECTORS, 0.08)}, right) == "over_error"
    boxes = VECTORS.reshape(200, 16, 4)
    assert (
        standing({**found, "boxes": noisy(boxes, 0.03)}, {**right, "boxes": boxes}) == "over_error"
    )
    assert standing({"output_1": 1.05 * VECTORS}, {"output_1": VECTORS}) == "over_error"


def test_int8_of_an_embedding_needs_real_inputs():
    right = {"pooler_output": VECTORS}
    near, far = ({"pooler_output": noisy(VECTORS, size)} for size in (0.01, 0.03))
    assert standing(near, right, "int8") is standing(far, right, "int8") is None
    assert standing(near, right, "int8", inputs="random") == "unchecked"
    assert standing(far, right, "int8", inputs="random") == "over_error"
    assert standing(far, right, "int8", inputs="random", min_agreement=0.9) == "over_error"


def test_agreement_vouches_only_on_enough_real_samples():
    right, found = {"logits": LOGITS}, {"logits": 1.05 * LOGITS}
    assert standing(found, right, "int8") is None
    assert standing(found, right, "int8", inputs="random") == "over_error"
    assert standing({"logits": 1.05 * LOGITS[:16]}, {"logits": LOGITS[:16]}) == "over_error"
    close = {"logits": 1.01 * LOGITS}
    assert standing(close, right, "int8", inputs="random") == "unchecked"
    assert standing(close, right, "int8", inputs="random", max_error=0.02) is None


def test_rows_count_as_samples_where_no_batch_axis_is_known():
    deviation = Deviation()
    deviation.add({"logits": noisy(LOGITS - 100, 1)}, {"logits": LOGITS - 100})
    assert deviation.loss().top1_agreement < 0.6


def test_each_label_of_a_multi_label_classifier_must_stay():
    pair = {"logits": LOGITS + 0.1}, {"logits": LOGITS}
    deviation = Deviation(multi_label=True)
    deviation.add(*pair, batch=200, fresh=200)
    assert (loss_of(*pair).top1_agreement, deviation.loss().top1_agreement < 0.8) == (1, True)
