"""One declaration stands behind each flag, keyword and suite key, with one rule for each value."""

import inspect

import pytest
from click.testing import CliRunner

import jido
from jido.cli.main import group
from jido.config.options import RunOptions, make_settings
from jido.errors import UsageError
from jido.fleet import request
from jido.kernels.job import make_job
from jido.models.options import ModelOptions, ProfileOptions, TuneOptions, read_settings
from jido.schema.fleet import ROSTER_FILE
from jido.schema.settings import Settings
from tests.support.rigs import DATA

MODELS = {"run": RunOptions, "model": ModelOptions, "tune": TuneOptions, "profile": ProfileOptions}


def typed(*words):
    """What click passes to the command."""
    command, words = group, list(words)
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    return command.make_context("jido", words).params


def refusal(*words):
    with pytest.raises(UsageError) as raised:
        CliRunner().invoke(group, words, standalone_mode=False, catch_exceptions=False)
    return str(raised.value)


@pytest.mark.parametrize("name", MODELS)
def test_every_option_is_a_flag_and_a_keyword_with_its_help(name):
    function, declared = getattr(jido, name), MODELS[name].offered()
    assert declared.keys() <= typed(name).keys()
    assert declared.keys() <= inspect.signature(function).parameters.keys()
    assert "\ntimeout: A limit for one" in function.__doc__
    with pytest.raises(UsageError, match=r"unknown keyword 'dtyp'. Did you mean dtype?"):
        function(dtyp="fp32")


def test_options_reach_the_stored_fields_of_their_names():
    given = {"warmup": "0", "warm_cache": True, "graph": "OFF", "stat": "trimmed_mean"}
    stored = make_settings(given).model_dump(exclude_defaults=True, exclude={"selections"})
    assert stored == {"warmup": 0, "warm_cache": True, "graph": "off", "stat": "trimmed-mean"}
    model = read_settings({"models": "m.onnx", "new_tokens": "7", "dim": {"h": [2, 3]}}).model
    assert (model.models, model.new_tokens, model.dims) == (["m.onnx"], 7, {"h": [2, 3]})


@pytest.mark.parametrize(
    ("words", "replay"), [((), None), (("--replay",), True), (("--no-replay",), False)]
)
def test_a_switch_can_have_three_states(words, replay):
    given = {"replay": typed("profile", *words)["replay"]}
    assert read_settings(given, also=["numpy"]).profile.replay is replay


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 90),
        (90, 90),
        ("1.5 S", 1.5),
        ("50ms", 0.05),
        ("20000µs", 0.02),
        ("10m", 600),
        ("2min", 120),
        ("2h", 7200),
    ],
)
def test_a_duration_means_the_same_in_every_command(folder, text, seconds):
    given = {"budget": text, "timeout": text}
    (folder / "s.toml").write_text(f"budget = {text!r}\ntimeout = {text!r}", encoding="utf-8")
    for settings in (
        make_settings(given),
        make_settings({"suite": "s.toml"}),
        read_settings(given, tuning=True),
        read_settings(given, also=["numpy"]),
    ):
        assert (settings.budget_s, settings.timeout_s) == pytest.approx((seconds, seconds))


@pytest.mark.parametrize(
    "text", ["", "m", "0", "-5s", "1m30s", "10 mins", "1,5", "nan", "inf", True]
)
def test_what_is_no_duration_is_refused(text):
    with pytest.raises(UsageError, match=r"--budget must be .* 50ms, 10m or 2h"):
        make_settings({"budget": text})


def test_the_server_and_measure_take_durations_too():
    assert "from 1 to 3600" in refusal("serve", "--request-timeout=2h")
    assert jido.measure(lambda: None, budget="20ms").timing.median_s > 0


@pytest.mark.parametrize(
    ("limit", "sent"), [("2h", "120"), ("90s", "2"), ("30", "30"), ("1-0:00", "1-0:00")]
)
def test_a_fleet_takes_durations_and_slurms_own_times(limit, sent):
    given = typed("fleet", "run", "--nodes=2", f"--time={limit}")
    roster = request.new_roster("run", ["--budget=10m"], {"budget": "10m"}, given)
    assert (roster.reach.options, roster.node_timeout_s) == ([f"--time={sent}"], 4200)


@pytest.mark.parametrize("value", ["5%", 0.05, "0.05", " 5 % "])
def test_a_share_means_the_same_in_every_command(value, caplog):
    result = DATA / "result-v1.json"
    assert make_settings({"threshold": value}).threshold == 0.05
    assert jido.compare(result, result, threshold=value).threshold == 0.05
    assert read_settings({"max_error": value}, tuning=True).model.tune.max_error == 0.05
    assert caplog.text == ""


@pytest.mark.parametrize(
    "words", [("run", "--threshold"), ("compare", "a", "b", "--threshold"), ("tune", "--max-error")]
)
def test_a_bare_share_of_one_or_more_is_refused_with_both_spellings(words):
    assert refusal(*words, "1") == f"{words[-1]} 1 is ambiguous. Write 1% or 0.01."
    assert refusal(*words, "5") == f"{words[-1]} 5 is ambiguous. Write 5% or 0.05."
    assert "as in 5% or 0.05" in refusal(*words, "-1%")


def test_the_error_that_compare_accepts_is_a_share():
    with pytest.raises(UsageError, match=r"Write 1% or 0.01"):
        jido.compare(lambda: 1.0, lambda: 1.5, check=1)
    with pytest.raises(jido.JidoError, match="disagree"):
        jido.compare(lambda: 1.0, lambda: 1.5, check="1%")


def test_a_share_that_may_lack_its_percent_sign_is_spelt_out_once(caplog):
    assert make_settings({"threshold": "0.5"}).threshold == 0.5
    assert caplog.text.count("0.5 means 50%") == 1


def test_an_old_fleet_resumes_with_the_threshold_that_it_began_with(folder):
    given = typed("fleet", "run", "--nodes=2")
    old = request.new_roster("run", ["--threshold=5", "--budget=9"], {}, given)
    (folder / ROSTER_FILE).write_text(old.model_dump_json())
    roster = request.resumed_roster(folder, "run", ["--budget=9", "--threshold=5%"], given)
    assert roster.order.arguments == ["run", "--threshold=5%", "--budget=9"]


def test_switches_become_modes_and_devices(folder):
    assert make_settings({"xla": True, "cuda": True}) == make_settings(
        {"mode": "usual,xla", "device": "cuda"}
    )
    (folder / "s.toml").write_text('mode = "eager"\ncuda = true')
    settings = make_settings({"suite": "s.toml", "xla": True, "cpu": True})
    assert (settings.mode, settings.xla, settings.device) == (["eager", "xla"], False, ["cpu"])


def test_a_run_that_was_stored_with_xla_resumes_with_those_variants(folder):
    asked = {"backend": "numpy,jax,tensorflow", "shape": "8x8x8", "dtype": "fp32", "cpu": True}
    job = make_job({**asked, "xla": True})
    planned = job.forecast()[0]
    assert [each.split("/", 3)[3] for each in planned] == [
        "numpy/eager/cpu",
        "jax/compiled/cpu",
        "tensorflow/compiled/cpu",
        "tensorflow/xla/cpu",
    ]
    job.result.settings = Settings(**{**make_settings(asked).model_dump(), "xla": True})
    (folder / "old.json").write_text(job.result.model_dump_json())
    assert jido.load("old.json").settings.xla is True
    assert make_job({}, "old.json").forecast()[0] == planned
