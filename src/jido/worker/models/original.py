"""The requests about a model that are never timed: its inputs, right answers and other forms."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from jido.wire import Message
from jido.worker.models import preprocess
from jido.worker.models.engine import ModelFile, absent_reply, engine_module, feeds_in, with_arrays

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
                self._loaded[file.path] = engine_module("onnxruntime").OnnxOriginal(file.path)
            else:
                self._loaded[file.path] = engine_module("torch_original").TorchOriginal(file)
        return self._loaded[file.path]

    @_naming_what_is_absent
    def describe(self, request: Message) -> Message:
        if self.file.format == "onnx":
            return Message("ok", engine_module("onnx_file").describe(self.file.path))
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
        quantize = getattr(engine_module("quantize"), f"for_{fields['engine']}")
        path, folder = Path(self.file.path), Path(fields["folder"])
        return _file_reply(lambda: quantize(path, folder, batches, fields["saturates"]))
