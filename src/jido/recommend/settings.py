"""Settings for PyTorch, ONNX Runtime and OpenVINO, and a suite that measures what advice needs."""

from collections.abc import Sequence

from jido.backends import THREAD_VARIABLES
from jido.config.suite import suite_text
from jido.dtypes import DTYPES
from jido.ops import OPERATIONS
from jido.qualify.traffic import TORCH_DEVICES
from jido.recommend.target import GIB, Hardware
from jido.schema.geometry import Geometry
from jido.schema.recommendation import OnnxRuntimeSettings, OpenVinoSettings, TorchSettings

_OPENVINO_DTYPES = {"fp16": "f16", "bf16": "bf16"}


def variables(target: Hardware, threads: int) -> dict[str, str]:
    found = dict.fromkeys(THREAD_VARIABLES, str(threads))
    if target.architecture.startswith(("gfx90a", "gfx94", "gfx95")):
        found.update(HIP_FORCE_DEV_KERNARG="1", TORCH_BLAS_PREFER_HIPBLASLT="1")
    return found


def _ordinal(target: Hardware) -> str:
    return target.place.id.partition(":")[2] if target.kind in ("cuda", "rocm", "xpu") else ""


def pytorch(target: Hardware, dtype: str, threads: int, winner: str | None) -> TorchSettings:
    device = [TORCH_DEVICES.get(target.kind, target.kind), _ordinal(target)]
    return TorchSettings(
        device=":".join(filter(None, device)),
        dtype=DTYPES[DTYPES[dtype].stored_as].spellings[0],
        threads=threads,
        matmul_precision="high" if dtype == "tf32" else "highest",
        compile=(winner or "").startswith("pytorch:compiled"),
    )


def onnxruntime(target: Hardware, dtype: str, threads: int) -> OnnxRuntimeSettings:
    """It computes in the dtype of the model's file. Its CUDA provider uses TF32 unless told."""
    tf32 = str(int(dtype != "fp32" and "tf32" in target.native_dtypes))
    providers = {
        "cuda": ("CUDA", {"device_id": _ordinal(target), "use_tf32": tf32}),
        "rocm": ("MIGraphX", {"device_id": _ordinal(target)}),
        "metal": ("CoreML", {"ModelFormat": "MLProgram", "MLComputeUnits": "CPUAndGPU"}),
        "xpu": ("OpenVINO", {"device_type": "GPU"}),
    }
    chosen = [*filter(None, [providers.get(target.kind)]), ("CPU", {})]
    return OnnxRuntimeSettings(
        providers=[(f"{name}ExecutionProvider", options) for name, options in chosen],
        intra_op_num_threads=threads,
    )


def openvino(target: Hardware, dtype: str, threads: int) -> OpenVinoSettings | None:
    """Left alone, it picks a lower precision without saying so."""
    if target.kind not in ("cpu", "xpu"):
        return None
    config = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": _OPENVINO_DTYPES.get(dtype, "f32"),
    }
    if target.kind == "cpu":
        return OpenVinoSettings(
            device="CPU", config={**config, "INFERENCE_NUM_THREADS": str(threads)}
        )
    # OpenVINO numbers an integrated GPU first, which jido's ids need not.
    slots = sorted(d.pci_address or "" for d in target.scan.machine.devices if d.id[:4] == "xpu:")
    own = (target.place.device and target.place.device.pci_address) or ""
    name = f"GPU.{slots.index(own)}" if len(slots) > 1 and own in slots else "GPU"
    return OpenVinoSettings(device=name, config=config)


def _suite_width(target: Hardware, threads: int) -> int:
    """A power of two whose square product keeps the device busy for milliseconds."""
    machine = target.scan.machine
    host = machine.memory_limit_bytes or machine.memory_bytes or 0
    if target.kind == "cpu":
        return 1024 if threads < 8 or host < 4 * GIB else 2048 if threads < 32 else 4096
    memory = target.place.memory_bytes or host // 4
    return 8192 if memory >= 20 * GIB else 4096 if memory >= 6 * GIB else 2048


def _suite_cases(width: int, model: Geometry | None) -> list[dict[str, object]]:
    half, eighth, heads = width // 2, width // 8, width // 128
    # Backends change kernels with a product's proportions as much as with its size.
    products = [(m, width, width) for m in (1, 16, eighth, width)]
    products += [(eighth,) * 3, (half, eighth, half), (eighth, width, eighth), (width, half, 64)]
    if model and model.width <= 2 * width:
        products += [(m, model.width, min(model.feed_forward, 4 * width)) for m in (1, eighth)]
    shapes: dict[str, Sequence[tuple[int, ...]]] = {
        "matmul": products,
        "attention": [(1, heads, eighth, 64), (1, heads, half, 128)],
        "conv2d": [(heads // 8, 32, 112, 112, 32, 3), (heads // 2, 256, 14, 14, 256, 1)],
        "mlp": [(1, half, width, half), (eighth, half, width, half)],
    }
    return [
        {"bench": op, "shape": list(dict.fromkeys("x".join(map(str, each)) for each in shapes[op]))}
        for op in OPERATIONS
        if op in shapes
    ]


def suite(target: Hardware, dtype: str, threads: int, model: Geometry | None) -> str:
    head: dict[str, object] = {"device": target.place.id, "dtype": sorted({"fp32", dtype})}
    head.update({"threads": threads} if target.kind == "cpu" else {}, budget=180)
    return suite_text(head, _suite_cases(_suite_width(target, threads), model))
