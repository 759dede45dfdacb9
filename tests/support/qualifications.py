"""Brief qualifications, and what they found."""

from dataclasses import replace

from jido.qualify.scale import CPU_SCALE

BRIEF = replace(
    CPU_SCALE, shapes=9, preheat_s=0.3, heat_s=0, measure_s=0.05, soak_s=0.5, memory_test_s=0,
    stream_bytes=1 << 24, message_bytes=1 << 16, large_message_bytes=1 << 20,
    axis=range(128, 513, 128), leaders=2, hot_reading_s=0.05, decoder=(2, 16, 1, 128),
    storage_s=0.05, storage_bytes=1 << 26, checkpoint_bytes=1 << 26,
)  # fmt: skip


def found(result, *outcomes):
    findings = result.qualification.health.findings
    return {(f.code, f.device): f for f in findings if f.outcome in (outcomes or ("warn", "fail"))}


def dtype_of(request):
    return request.fields.get("problem", [None] * 3)[2]
