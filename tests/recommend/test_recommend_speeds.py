"""The speeds that `jido recommend` expects, against llama-bench on rented machines."""

import sys
from statistics import median

import pytest

from jido.analysis.footprint import Usage, Weights
from jido.harness.placement import CPU, Placement
from jido.recommend import paces, speed
from jido.schema.geometry import Geometry
from jido.schema.machine import Cpu
from tests.support.advised import LLAMA_2_7B, ask, config, h100, option, refitted
from tests.support.rigs import MEASUREMENTS, ROOT


def test_a_t4_is_not_expected_to_read_as_well_as_other_cards(folder):
    """Rented ones give 33 to 44 tokens a second."""
    card = {"name": "Tesla T4", "compute_capability": "7.5", "peak_bandwidth_gbs": 320}
    answer = ask(refitted(h100(folder), **card), model=config(folder, LLAMA_2_7B), context=128)
    assert 33 < option(answer, "llama.cpp", "Q4_K_M").speed.tokens_per_s < 44


@pytest.mark.parametrize(
    ("model", "flags", "expected"),
    [
        ("AMD EPYC 9B45", ["avx512f", "avx512_vp2intersect"], "zen5"),
        ("Intel(R) Xeon(R) 7990", ["avx512f", "amx_tile"], "sapphire-rapids"),
        ("Ampere-1", ["asimddp"], "neoverse-n1"),
        (None, [], "older"),
    ],
)
def test_a_cpu_is_placed_by_its_flags(model, flags, expected):
    assert paces.cpu_class(Cpu(model=model, flags=flags, usable_cores=4)) == expected


def test_no_cpu_decodes_faster_than_its_memory_was_measured_to_read():
    cpu = Cpu(model="AMD EPYC", family=26, physical_cores=64, usable_cores=64)
    assert speed._cpu_pace(cpu, 12.0, []).gbs <= 12


@pytest.fixture(scope="module")
def fits():
    if not MEASUREMENTS.is_dir():
        pytest.skip("Spare Cores' measurements are not beside this checkout")
    sys.path.insert(0, str(ROOT / "benchmarks"))
    import fit_speeds

    sys.path.pop(0)
    return fit_speeds


def workload(fits, row):
    layers, width, feed_forward, vocabulary, heads, kv_heads, size, _ = fits.MODELS[row.model]
    geometry = Geometry(
        counted="tensors",
        parameters=row.parameters,
        active_parameters=row.parameters,
        layers=layers,
        cached_layers=layers,
        width=width,
        feed_forward=feed_forward,
        vocabulary=vocabulary,
        heads=heads,
        kv_heads=kv_heads,
        head_size=size,
        value_size=size,
    )
    return Usage("llama.cpp", geometry, Weights("Q4_K_M", row.bytes, row.lookup_bytes, 0), 64, 1)


@pytest.mark.parametrize(("on_gpu", "most_error"), [(True, 0.10), (False, 0.20)])
def test_real_speeds_lie_in_the_stated_range(fits, on_gpu, most_error):
    errors, inside = [], []
    for row in fits.read(MEASUREMENTS)[on_gpu].itertuples():
        place = Placement("cuda:0", "cuda", fits.device_of(row)) if on_gpu else CPU
        step = speed._step(workload(fits, row), speed.pace_of(place, fits.cpu_of(row), []))
        ratio = 1 / step.seconds / row.tokens_per_s
        errors.append(abs(ratio - 1))
        inside.append(1 / step.spread <= ratio <= step.spread)
    print(f"median error {median(errors):.1%}, {sum(inside) / len(inside):.1%} inside")
    assert median(errors) <= most_error
    assert sum(inside) >= 0.85 * len(inside)
