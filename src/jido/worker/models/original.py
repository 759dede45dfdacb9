"""The requests about a model that are never timed: its inputs, right answers and other forms."""

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from pathlib import Path
from typing import Any

from jido.backends import file_cache, preprocess
from jido.backends.adapter import Unsupported
from jido.backends.engine import Batches, ModelFile, Quantizer
from jido.wire import Message
from jido.worker.models.engine import absent_reply, feeds_in, with_arrays

Handler = Callable[[Any, Message], Message]


def _naming_what_is_absent(handler: Handler) -> Handler:
    @wraps(handler)
    def handle(self: Any, request: Message) -> Message:
        self.file = ModelFile(**request.fields.pop("file"))
        self.user_file = self.file.path
        try:
            return handler(self, request)
        except ModuleNotFoundError as error:
            return absent_reply(error)

    return handle


def _file_reply(make: Callable[[], object]) -> Message:
    """That a file cannot be written says nothing of the model, so it is no failure of a case."""
    try:
        return Message("ok", {"path": str(make())})
    except OSError as error:
        return Message("ok", {"unwritable": str(error)})


def _quantized(module: Any, path: Path, folder: Path, batches: Batches, saturates: bool) -> Path:
    """An ONNX file in int8, by the quantiser in a backend's module."""
    from jido.backends import onnx_file

    quantizer: Quantizer = module.Quantizer()

    def make(draft: Path) -> None:
        try:
            quantizer.write(path, draft / quantizer.file_name, batches, saturates)
        except (Unsupported, MemoryError, OSError):
            raise
        except Exception as error:
            cause = (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
            raise Unsupported(f"it cannot be quantised: {cause}") from error

    weights = [path.parent / name for name in onnx_file.weight_files(str(path))]
    seen = [values.tobytes() for batch in batches for values in batch.values()]
    key = [Path(module.__file__), quantizer.versions, saturates, *seen, path, *weights]
    return file_cache.entry(folder, key, make) / quantizer.file_name


class OriginalServer:
    user_file: str | None = None
    file: ModelFile

    def __init__(self) -> None:
        self._loaded: dict[str, Any] = {}

    def is_spoiled_by(self, request: Message) -> bool:
        return False

    def _original(self) -> Any:
        file = self.file
        if file.path not in self._loaded:
            if file.format == "onnx":
                from jido.backends.onnxruntime import OnnxOriginal

                self._loaded[file.path] = OnnxOriginal(file.path)
            else:
                from jido.worker.models.torch_original import TorchOriginal

                self._loaded[file.path] = TorchOriginal(file)
        return self._loaded[file.path]

    @_naming_what_is_absent
    def describe(self, request: Message) -> Message:
        if self.file.format == "onnx":
            from jido.backends import onnx_file

            return Message("ok", onnx_file.describe(self.file.path))
        return Message("ok", self._original().describe())

    @_naming_what_is_absent
    def examples(self, request: Message) -> Message:
        return with_arrays("ok", self._original().examples(**request.fields))

    @_naming_what_is_absent
    def text(self, request: Message) -> Message:
        return with_arrays("ok", preprocess.text(self.file, **request.fields))

    @_naming_what_is_absent
    def images(self, request: Message) -> Message:
        network = self._original().network if self.file.format == "timm" else None
        pixels = preprocess.images(self.file, request.fields["paths"], network)
        return with_arrays("ok", {"pixel_values": pixels})

    @_naming_what_is_absent
    def answer(self, request: Message) -> Message:
        outputs, random = self._original().answer(feeds_in(request))
        return with_arrays("ok", outputs, random=random)

    @_naming_what_is_absent
    def behaviour(self, request: Message) -> Message:
        return Message("ok", {"digest": self._original().behaviour(feeds_in(request))})

    @_naming_what_is_absent
    def export(self, request: Message) -> Message:
        folder, dtype = Path(request.fields["folder"]), request.fields["dtype"]
        return _file_reply(lambda: self._original().export(folder, dtype, feeds_in(request)))

    @_naming_what_is_absent
    def quantize(self, request: Message) -> Message:
        """The arrays are the batches to calibrate on, each stacked along a first axis."""
        stacked, fields = feeds_in(request), request.fields
        batches = [
            dict(zip(stacked, each, strict=True)) for each in zip(*stacked.values(), strict=True)
        ]
        module = import_module(fields["engine"], "jido.backends")
        path, folder = Path(self.file.path), Path(fields["folder"])
        return _file_reply(lambda: _quantized(module, path, folder, batches, fields["saturates"]))
