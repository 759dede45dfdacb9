"""What the reports of real profiles advise, and what becomes of them in a frame or an upload."""

import json
import shlex

import pytest

import jido
from jido.analysis.comparison.profiles import is_pass
from jido.client.payload import scrub_result
from jido.report.document import Facts
from jido.report.documents import machines, run
from jido.schema.result import Result
from jido.server.audit import audit
from tests.profiling.test_profile_traces import SMALL, event, saved, text_of
from tests.report.test_contention import PROFILES, released, slowed


def commands(result):
    blocks = (x for section in run.document(result, brief=True).sections for x in section.blocks)
    return {
        name: shlex.split(text) for x in blocks if isinstance(x, Facts) for name, text in x.pairs
    }


def test_resnet_opens_with_its_batch_norms_and_calls_no_slower_replay_the_best():
    result = released("h100/resnet-profile")
    opening, _, rows = text_of(run.document(result, brief=True)).partition("The forward pass of")
    assert "batch norms 53 2.57 ms 33%" in opening
    assert "Compiling fuses them" in opening
    assert "less than a tenth on pytorch in fp32. No other ran" in opening
    assert ("none faster" in rows, "pytorch fp32" in rows) == (True, False)
    assert commands(result)["Confirm the modes"][-1] == (
        "eager,compiled,channels_last,compiled+channels_last"
    )


def test_nothing_is_said_of_engines_that_never_ran():
    result = released("profile")
    for row in result.profile.operators:
        row.replays = [x for x in row.replays if (x.backend, x.dtype) == ("pytorch", "fp32")]
    assert "so their gain is unknown" in text_of(run.document(result))


def test_an_idle_gpu_gets_a_graph_and_a_larger_batch_with_the_profiles_options():
    result = released("h100/llama-profile")
    text = text_of(run.document(result, brief=True))
    assert "idle for 83% of the time, waiting for Python. A CUDA graph would remove that" in text
    settings, model = result.settings, result.settings.model
    model.models, model.inputs, model.dims = ["my model"], ["/a b/it's.txt"], {"frames": [8]}
    settings.threads, settings.device, model.trust_remote_code = 3, ["gpu"], True
    found = commands(result)
    assert found["Confirm the modes"] == shlex.split(
        "jido model 'my model' --batch 1 --prompt-tokens 128 --dtype bf16 --backend pytorch "
        '--mode eager,compiled,graph,compiled+graph --dim frames=8 --inputs "/a b/it\'s.txt" '
        "--device cuda:0 --threads 3 --trust-remote-code"
    )
    assert found["Confirm the batch"][3:5] == ["--batch", "1,4"]
    assert all(words[-9:] == found["Confirm the modes"][-9:] for words in found.values())


def test_sizes_are_kept_whatever_the_model_calls_them():
    result = released("h100/resnet-profile")
    result.settings.model.batch, result.settings.model.prompt_tokens = [16], [512]
    for case in filter(is_pass, result.results):
        case.params = {"model": "m", "batch_size": 16, "sequence_length": 512}
    words = commands(result)["Confirm the modes"]
    assert words[3:7] == ["--batch", "16", "--prompt-tokens", "512"]


def test_a_training_step_is_confirmed_by_training():
    result = released("h100/resnet-profile")
    result.settings.profile.backward = True
    assert {words[-1] for words in commands(result).values()} == {"--train"}


def test_a_frame_has_a_profiles_operators_and_marks_a_searchs_choice():
    frame = released("h100/resnet-profile").to_pandas()
    assert frame.groupby("kind").share.sum()["batch norms"] == pytest.approx(0.33, abs=0.005)
    tuned = released("h100/tune-resnet")
    frame = tuned.to_pandas()
    assert list(frame[frame.chosen].case_id) == [tuned.tuning.choice.case_id]


@pytest.mark.parametrize("name", PROFILES)
def test_a_released_profile_passes_the_audit(name):
    assert audit(released(name)).mismatches == []


def test_replays_do_not_dilute_the_gap_between_two_profiles():
    before, after = released("profile"), slowed("profile", 3)
    after.results[1:] = before.results[1:]
    assert "takes 3.00x the time" in text_of(machines.document([before, after]))


def test_an_upload_names_no_file_class_or_layer(folder):
    events = [event("aten::mm", 0, 30, **SMALL), event("SecretAttention", 40, 9, **SMALL)]
    result = jido.profile(saved(folder, events, "secret-host_7.pt.trace.json"), save=False)
    result.profile.operators[0].layers = ["secret_head (SecretHead)"]
    sent = scrub_result(result.model_dump(mode="json"), result)
    assert "secret" not in json.dumps(sent).lower()
    assert [row["op"] for row in sent["profile"]["operators"]][::2] == ["matmul", "attention"]
    assert audit(Result.model_validate(sent)).status == "matches"
