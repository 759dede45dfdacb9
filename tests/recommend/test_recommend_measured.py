"""Measurements replace estimates, and only those that can be trusted."""

import json
from datetime import timedelta

import pytest

import jido
from jido.analysis.footprint import as_gguf
from jido.model_sizes.geometry import read_config, read_gguf
from jido.schema import store
from jido.schema.model import ModelFacts, Quality
from jido.schema.record import Notice
from jido.schema.result import Error
from tests.support.advised import GIB, LLAMA_8B, ask, config, h100, laptop, option
from tests.support.made_up import case, result, rounds, timing
from tests.support.tiny_models import write_gguf

CUBE = "512x512x512"


@pytest.fixture
def machine(folder):
    return jido.scan(replay=laptop(folder))


def ran(scan, *cases, day=0, **fields):
    made = result(*cases)
    when = made.created_at + timedelta(days=day)
    return made.model_copy(
        update={"machine": scan.machine, "created_at": when, "run_id": f"day{day}", **fields}
    )


def timed(backend, ms, shape=CUBE, error=1e-7, **fields):
    seed = len(backend)
    return case(backend, ms / 1e3, shape, seed, error=Error(relative=error), **fields)


@pytest.mark.parametrize(
    ("mode", "named"), [("eager", "odd"), ("custom", "openvino"), ("external", "openvino")]
)
def test_an_absent_plugin_counts_and_a_users_kernel_does_not(machine, mode, named):
    answer = ask(machine, ran(machine, timed("openvino", 2), timed("odd", 1, mode=mode)))
    assert answer.backend.value == named
    assert answer.install != "jido setup odd"


def test_the_fastest_is_named_and_cited(machine):
    answer = ask(machine, ran(machine, timed("pytorch", 2), timed("jax", 1), timed("openvino", 3)))
    pick = answer.backend
    assert (pick.value, pick.tied, pick.basis) == ("jax", [], "measured")
    assert (pick.citations[0].run_id, len(pick.citations[0].case_ids)) == ("day0", 3)
    assert answer.kernels[0].lead == pytest.approx(2, rel=0.02)
    assert (answer.install, answer.attention.basis) == ("jido setup jax", "estimate")


@pytest.mark.parametrize(("ms", "noise", "tie"), [(1.02, 0.001, True), (1.1, 0.6, False)])
def test_a_small_gap_is_a_tie_and_an_uncertain_one_is_not(machine, ms, noise, tie):
    other = timed("jax", ms, timing=timing(rounds(ms / 1e3, noise, seed=5)))
    pick = ask(machine, ran(machine, timed("pytorch", 1), other, timed("numpy", 3))).backend
    assert {pick.value, *pick.tied, *pick.inconclusive} == {"pytorch", "jax"}
    assert (bool(pick.tied), "a tie" in pick.reason) == (tie, tie)
    assert (bool(pick.inconclusive), "inconclusive" in pick.reason) == (not tie, not tie)


def test_threads_are_not_given_up_for_a_wide_gap_that_is_inconclusive(machine):
    busy = {"warnings": [Notice(code="contended", message="")]}
    sweep = [timed("pytorch", ms, threads=n, **busy) for n, ms in ((1, 1.9), (2, 1))]
    pick = ask(machine, ran(machine, *sweep)).threads
    assert (pick.value, pick.tied, pick.inconclusive) == ("2", [], ["1"])


def test_one_wrong_answer_bars_a_backend_from_that_operation(machine):
    wrong = timed("openvino", 0.1, "256x256x256", status="incorrect")
    cases = [wrong, timed("openvino", 0.5), timed("pytorch", 2), timed("numpy", 3)]
    answer = ask(machine, ran(machine, *cases), shape=["256x256x256", CUBE])
    assert [pick.value for pick in (answer.backend, *answer.kernels)] == ["pytorch"] * 3
    assert "openvino at matmul in fp32" in answer.notices[0].message


def test_an_estimate_does_not_bring_back_what_was_wrong(machine):
    answer = ask(machine, ran(machine, timed("openvino", 1, status="incorrect")), shape=CUBE)
    assert (answer.backend.value, answer.kernels[0].value, answer.install) == (None, None, None)


def test_the_newest_run_of_a_case_counts(machine):
    before = ran(machine, timed("jax", 1), timed("pytorch", 2), timed("numpy", 4))
    broken = ran(machine, timed("jax", 1, status="incorrect"), day=1)
    mended = ran(machine, timed("jax", 1), day=2)
    assert ask(machine, broken, before).backend.value == "pytorch"
    assert ask(machine, broken, mended, before).backend.value == "jax"


def test_a_disturbed_run_does_not_replace_a_quiet_one(machine):
    busy = ran(machine, timed("jax", 9, warnings=[Notice(code="contended", message="")]), day=1)
    assert (
        ask(machine, ran(machine, timed("jax", 1), timed("numpy", 2)), busy).backend.value == "jax"
    )
    assert ask(machine, busy).notices[0].code == "contended"


def test_numpy_alone_has_beaten_nobody(machine):
    pick = ask(machine, ran(machine, timed("numpy", 1))).backend
    assert (pick.value, pick.basis) == ("openvino", "estimate")


def test_winning_one_task_of_many_is_not_winning(machine):
    shapes = [f"{n}x64x64" for n in (64, 128, 256, 512)]
    cases = [timed(b, ms, shape) for shape in shapes for b, ms in (("jax", 2), ("numpy", 3))]
    cases[0] = timed("jax", 3.5, shapes[0])
    assert ask(machine, ran(machine, *cases, timed("pytorch", 1, shapes[0]))).backend.value == "jax"


@pytest.mark.parametrize(
    ("ms", "emulated", "dtype", "tied", "error"),
    [
        (0.4, False, "bf16", [], 2e-3),
        (0.99, False, "fp32", ["bf16"], 1e-7),
        (0.4, True, "fp32", [], 1e-7),
    ],
)
def test_a_lower_precision_must_earn_its_error(machine, ms, emulated, dtype, tied, error):
    half = timed("pytorch", ms, error=2e-3, dtype="bf16", emulated=emulated)
    pick = ask(machine, ran(machine, timed("pytorch", 1), half)).dtype
    assert (pick.value, pick.tied, pick.relative_error) == (dtype, tied, error)


def test_settings_keep_an_engine_from_a_dtype_that_it_got_wrong(machine):
    cases = [timed("pytorch", 2), timed("pytorch", 1, dtype="bf16")]
    wrong = timed("openvino", 1, dtype="bf16", status="incorrect")
    settings = ask(machine, ran(machine, *cases, wrong)).settings
    assert settings.pytorch.dtype == "bfloat16"
    assert settings.openvino.config["INFERENCE_PRECISION_HINT"] == "f32"


def test_a_sweep_sets_the_threads(machine):
    sweep = [timed("pytorch", ms, threads=n) for n, ms in ((2, 2), (4, 1.01), (8, 1), (16, 3))]
    answer = ask(machine, ran(machine, *sweep))
    assert (answer.threads.value, answer.threads.tied) == ("4", ["8"])
    assert answer.settings.variables["OMP_NUM_THREADS"] == "4"


def test_attention_names_the_kernel_that_ran(machine):
    task = {"op": "attention", "shape": "1x8x256x64"}
    cases = [timed("pytorch", 1, implementation="flash attention", **task), timed("jax", 2, **task)]
    pick = ask(machine, ran(machine, *cases)).attention
    assert (pick.value, pick.basis, "flash attention" in pick.reason) == (
        "pytorch",
        "measured",
        True,
    )


def test_a_new_shape_follows_its_neighbours(machine):
    row = "1x1024x1024"
    cases = [timed("jax", 1), timed("numpy", 2), timed("jax", 2, row), timed("numpy", 1, row)]
    asked = [CUBE, "640x384x512", "2x2048x1024", "9000x9000x9000"]
    picks = ask(machine, ran(machine, *cases), shape=asked).kernels
    assert [(pick.value, pick.basis, pick.time_s is None) for pick in picks] == [
        ("jax", "measured", False),
        ("jax", "predicted", True),
        ("numpy", "predicted", True),
        ("jax", "estimate", True),
    ]


def test_the_cpus_rows_do_not_speak_for_the_gpu(folder):
    node = jido.scan(replay=h100(folder))
    on_cpu = ran(node, timed("jax", 1, device="cpu"), timed("pytorch", 2, device="cpu"))
    assert ask(node, on_cpu).backend.basis == "estimate"
    assert ask(node, on_cpu, device="cpu").backend.value == "jax"


def generated(scan, geometry, steps_s, backend="llama.cpp", **fields):
    """`steps_s` is by context."""
    cases = [
        case(
            backend,
            seconds,
            None,
            op="generate",
            params={"model": "m", "prompt_tokens": context - 33, "new_tokens": 32, "batch": 1},
            **{"dtype": geometry.quantization or "fp32", "device": "cpu", **fields},
        )
        for context, seconds in steps_s.items()
    ]
    facts = ModelFacts(name="m", format="gguf", size_bytes=1, geometry=geometry)
    return ran(scan, *cases, kind="model", models=[facts])


def test_a_measured_model_is_reported_as_it_was_measured(machine, folder):
    path = write_gguf(folder / "m.gguf")
    run = generated(machine, read_gguf(path), {256: 0.01}, peak_memory_bytes=70 << 20)
    choice = ask(machine, run, model=path, context=256).model.choice
    assert (choice.speed.basis, choice.memory_basis) == ("measured", "measured")
    assert (round(choice.speed.tokens_per_s), choice.memory_bytes) == (100, 70 << 20)
    assert (
        ask(machine, run, model=path, context=256, batch=2).model.choice.speed.basis == "predicted"
    )


def test_a_larger_model_is_scaled_by_its_bytes_and_a_repacked_copy_with_it(machine, folder):
    half = read_config(config(folder, LLAMA_8B | {"num_hidden_layers": 16}))
    half = half.model_copy(
        update={"quantization": "Q8_0", "tensor_bytes": half.parameters * 17 // 16}
    )
    run = generated(machine, half, {256: 0.1}, peak_memory_bytes=2 * half.tensor_bytes)
    answer = ask(machine, run, model=config(folder, LLAMA_8B), context=256)
    found = option(answer, "llama.cpp", "Q8_0")
    growth = found.weights_bytes / half.tensor_bytes
    assert found.speed.tokens_per_s == pytest.approx(10 / growth, rel=0.1)
    assert found.memory_bytes == pytest.approx(2 * found.weights_bytes, rel=0.05)
    assert (found.speed.basis, found.speed.citations[0].run_id) == ("predicted", "day0")


def test_two_contexts_tell_what_attention_costs(machine, folder):
    path = write_gguf(folder / "m.gguf")
    run = generated(machine, read_gguf(path), {256: 0.02, 512: 0.03})
    speed = ask(machine, run, model=path, context=2048).model.choice.speed
    assert 1 / speed.tokens_per_s == pytest.approx(0.09, rel=0.05)


@pytest.mark.parametrize("status", ["incorrect", "out_of_memory"])
def test_a_model_that_failed_is_not_said_to_fit(machine, folder, status):
    path = config(folder, LLAMA_8B | {"num_hidden_layers": 2})
    run = generated(machine, read_config(path), {256: 1}, "pytorch", status=status)
    assert option(ask(machine, model=path), "pytorch", "fp32").memory_bytes < 10 * GIB
    found = option(ask(machine, run, model=path), "pytorch", "fp32")
    assert (found.fits, found.failed) == (False, status)


@pytest.mark.slow
def test_results_are_found_unasked_and_only_this_machines_count(cli, folder, machine):
    here = jido.scan()
    own = folder / "jido-results" / here.machine.fingerprint[:12]
    own.mkdir(parents=True)
    store.save(ran(here, timed("jax", 1), timed("numpy", 2)), own / "a.json")
    store.save(ran(machine, timed("pytorch", 0.1), timed("numpy", 9), day=1), own / "b.json")
    (own / "c.json").write_text("{")
    answer = json.loads(cli("recommend", "--device=cpu", "--json").stdout)
    assert answer["backend"]["value"] == "jax"
    assert answer["backend"]["citations"][0]["file"] == str(own.resolve() / "a.json")
    assert [n["code"] for n in answer["notices"]][:2] == ["unreadable_result", "other_machine"]

    shown = cli("recommend", own / "b.json").stdout
    assert "i7-12850HX" in shown
    assert "The advice is for that one" in shown


def test_text_from_a_result_stays_text(cli, folder, machine):
    name = "[red]\x1b[2Jx"
    store.save(ran(machine, timed(name, 1), timed("numpy", 2)), folder / "r.json")
    shown = cli("recommend", "r.json").stdout
    assert ("[red]?[2Jx" in shown, "\x1b" in shown) == (True, False)


def two_quantisations(machine, folder, tokens_per_s, divergence=None):
    """Runs of one model in Q8_0 and in Q4_K_M, and the name of its config.json."""
    path = config(folder, LLAMA_8B)
    runs = []
    for name, rate in tokens_per_s.items():
        stored = round(as_gguf(read_config(path), name).total)
        geometry = read_config(path).model_copy(
            update={"quantization": name, "tensor_bytes": stored}
        )
        run = generated(machine, geometry, {161: 1 / rate})
        run.models[0].name, run.models[0].quantization = name, name
        run.results[0].params["model"] = name
        if divergence:
            lost = divergence if name != "Q8_0" else None
            run.results[0].quality = Quality(
                against="Q8_0", inputs="text", samples=5100, perplexity=9.5, kl_divergence=lost
            )
        runs.append(run)
    runs[0].results += runs[1].results
    runs[0].models += runs[1].models
    return runs[0], path


@pytest.mark.parametrize("context", [161, 4096, 8192])
@pytest.mark.parametrize("rates", [(35, 10), (12, 4), (19, 18)])
def test_what_is_both_slower_and_worse_is_never_chosen(machine, folder, rates, context):
    run, path = two_quantisations(
        machine, folder, dict(zip(("Q8_0", "Q4_K_M"), rates, strict=True))
    )
    advice = ask(machine, run, model=path, context=context, memory="64GiB").model
    chosen = advice.choice
    assert chosen.quantization != "Q4_K_M"
    larger = [x for x in advice.options if x.engine == "llama.cpp" and x.fits]
    larger = [each for each in larger if each.weights_bytes > chosen.weights_bytes]
    assert all(each.speed.tokens_per_s <= chosen.speed.tokens_per_s for each in larger)


@pytest.mark.parametrize(("divergence", "kept"), [(0.02, True), (0.3, False)])
def test_measured_quality_replaces_another_models(machine, folder, divergence, kept):
    run, path = two_quantisations(machine, folder, {"Q8_0": 4, "Q4_K_M": 12}, divergence)
    answer = ask(machine, run, model=path, context=161, memory="64GiB")
    assert (answer.model.choice.quantization == "Q4_K_M") == kept
    (own,) = (each for each in answer.model.options if each.quantization == "Q4_K_M")
    assert own.quality == f"perplexity 9.5 on your text, and KL divergence {divergence} from Q8_0"


def test_results_of_an_onnx_model_choose_the_engine(machine):
    fields = {"op": "infer", "params": {"model": "net", "batch": 1}, "device": "cpu"}
    cases = [
        case(name, s, None, **fields) for name, s in (("onnxruntime", 0.01), ("openvino", 0.02))
    ]
    answer = ask(machine, ran(machine, *cases, kind="model"))
    assert (answer.backend.value, answer.backend.basis) == ("onnxruntime", "measured")
    assert "measure " not in answer.backend.reason
    assert [(each.model, each.value) for each in answer.measured_models] == [("net", "onnxruntime")]
