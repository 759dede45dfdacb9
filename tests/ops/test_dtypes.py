import pytest

from jido.dtypes import DEFAULT_DTYPES, DTYPES, MODEL_DTYPES, native_on_cpu, native_on_gpu

FP8 = ["fp8_e4m3", "fp8_e5m2"]


@pytest.mark.parametrize(
    ("kind", "architecture", "beyond_fp16"),
    [
        ("cuda", "7.5", []),
        ("cuda", "8.0", ["bf16", "tf32"]),
        ("cuda", "8.9", ["bf16", "tf32", *FP8]),
        ("cuda", "12.0", ["bf16", "tf32", *FP8]),
        ("rocm", "gfx906", []),
        ("rocm", "gfx90a", ["bf16"]),
        ("rocm", "gfx942", ["bf16", "tf32", *FP8]),
        ("rocm", "gfx950", ["bf16", *FP8]),
    ],
)
def test_what_a_gpu_has_natively(kind, architecture, beyond_fp16):
    assert native_on_gpu(kind, architecture) == ["fp32", "fp16", *beyond_fp16, "int8"]


def test_what_a_cpu_has_natively():
    assert native_on_cpu(["avx2"]) == ["fp32"]
    assert native_on_cpu(["avx512_bf16"]) == ["fp32", "bf16"]
    assert native_on_cpu(["asimdhp", "bf16"]) == ["fp32", "fp16", "bf16"]


def test_unknown_hardware_has_unknown_dtypes():
    assert native_on_cpu([]) is native_on_gpu("cuda", None) is native_on_gpu("xpu", "12") is None


def test_traits_default_to_the_dtype_itself():
    found = {name: (each.stored_as, each.output, each.family) for name, each in DTYPES.items()}
    assert found["fp16"] == ("fp16", "fp16", "fp16")
    assert found["tf32"] == ("fp32", "fp32", "tf32")
    assert found["fp8_e5m2"] == ("fp8_e5m2", "bf16", "fp8")
    assert DEFAULT_DTYPES == MODEL_DTYPES == ("fp32", "fp16", "bf16")
