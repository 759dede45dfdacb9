"""An fp32 ONNX file in int8, by each engine's own quantiser.

`saturates` is true of x86 CPUs without VNNI, whose sums overflow unless the weights have 7 bits.
"""

import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from jido.backends import file_cache
from jido.backends.adapter import Unsupported
from jido.dtypes import Array
from jido.worker.models import onnx_file

Batches = Sequence[Mapping[str, Array]]


def _cached(
    path: Path, folder: Path, batches: Batches, how: object, make: Callable[[Path], object]
) -> Path:
    def explained(draft: Path) -> None:
        try:
            make(draft)
        except (Unsupported, MemoryError, OSError):
            raise
        except Exception as error:
            cause = (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
            raise Unsupported(f"it cannot be quantised: {cause}") from error

    weights = [path.parent / name for name in onnx_file.describe(str(path))["files"]]
    seen = [zlib.crc32(values.tobytes()) for batch in batches for values in batch.values()]
    return file_cache.entry(folder, [how, seen, Path(__file__), path, *weights], explained)


def for_onnxruntime(path: Path, folder: Path, batches: Batches, saturates: bool) -> Path:
    """Static with `batches`, else dynamic: its makers' advice for convolutions and for the rest."""
    import onnxruntime
    from onnxruntime import quantization

    class Calibration(quantization.CalibrationDataReader):  # type: ignore[misc]
        def __init__(self) -> None:
            self._left = iter(batches)

        def get_next(self) -> Any:
            return next(self._left, None)

    def make(draft: Path) -> None:
        model, to = onnx.load(path), draft / "model.onnx"
        del model.graph.value_info[:]  # It transposes weights, and would then trip over these.
        options = {"per_channel": True, "reduce_range": saturates, "use_external_data_format": True}
        if batches:
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(
                model, to, Calibration(), activation_type=unsigned, **options
            )
        else:
            quantization.quantize_dynamic(model, to, ["MatMul", "LSTM"], **options)
        if onnx_file.describe(str(to))["dtype"] != "int8":
            raise Unsupported("it has no weights that ONNX Runtime quantises")

    how = "onnxruntime", onnxruntime.__version__, saturates
    return _cached(path, folder, batches, how, make) / "model.onnx"


def for_openvino(path: Path, folder: Path, batches: Batches, saturates: bool) -> Path:
    """Static, by NNCF."""
    from importlib.metadata import PackageNotFoundError, version

    import openvino as ov

    def make(draft: Path) -> None:
        import nncf

        model = ov.Core().read_model(path)
        used = {name for each in model.inputs for name in each.names}
        fed = [{name: x for name, x in batch.items() if name in used} for batch in batches]
        attends = sum(each.get_type_name() == "Softmax" for each in model.get_ops()) > 1
        fix = nncf.OverflowFix.ENABLE if saturates else nncf.OverflowFix.DISABLE
        quantized = nncf.quantize(
            model,
            nncf.Dataset(fed),
            subset_size=len(fed),
            model_type=nncf.ModelType.TRANSFORMER if attends else None,
            advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=fix),
        )
        if not any(each.get_type_name() == "FakeQuantize" for each in quantized.get_ops()):
            raise Unsupported("it has no weights that NNCF quantises")
        try:
            ov.save_model(quantized, draft / "model.xml", compress_to_fp16=False)
        except RuntimeError as error:
            raise OSError(str(error).strip().splitlines()[-1]) from error

    try:
        how = "openvino", ov.__version__, version("nncf"), saturates
    except PackageNotFoundError as error:
        raise ModuleNotFoundError(name="nncf") from error
    return _cached(path, folder, batches, how, make) / "model.xml"
