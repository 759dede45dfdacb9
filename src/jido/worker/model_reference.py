"""A whole model in the reference worker: its inputs, its right answers, and its other forms."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from jido.backends import file_cache, preprocess
from jido.backends.adapter import Unsupported
from jido.backends.engine import Batches, Input, ModelFile, Quantizer
from jido.backends.padding import trimmed
from jido.dtypes import Array
from jido.worker import feeds, files_read
from jido.worker.buffers import Handle, Offers, of_numbers, taken
from jido.worker.deviation import Deviation, padding_mask, tolerance
from jido.worker.feeds import Feeds

_RANDOM_SAMPLES = 8
_ANSWER_BYTES = 512 << 20
_CALIBRATION_SAMPLES = 64
_LONGEST_CHECK = 512

Point = Mapping[str, int]
Fields = dict[str, Any]


@dataclass
class _Answers:
    """Of one file, to the first batches of one point."""

    outputs: list[Feeds] = field(default_factory=list)
    random: bool = False
    spent_s: float = 0.0


def _made(make: Callable[[], object]) -> Fields:
    """That a file cannot be written says nothing of the model, so it is no failure of a case."""
    try:
        return {"path": str(make())}
    except OSError as error:
        return {"unwritable": str(error)}


def _stacked(batches: Sequence[Feeds]) -> Feeds:
    return {name: np.stack([each[name] for each in batches]) for name in batches[0]}


def _at_length(batch: Feeds, names: Sequence[str], length: int) -> Feeds:
    """Its first text in every row, with the middle cut or repeated. Some heads need its ends."""
    real = np.flatnonzero(batch["attention_mask"][0])
    columns = [real[0], *np.resize(real[1:-1] if len(real) > 2 else real, length - 2), real[-1]]
    rows = [0] * len(batch["attention_mask"])
    return {**batch, **{name: batch[name][np.ix_(rows, columns)] for name in names}}


def _agree(found: Feeds, wanted: Feeds, dtype: str, mask: Array | None = None) -> bool:
    deviation = Deviation()
    deviation.add(found, wanted, mask)
    return not deviation.loss().judgement(dtype, tolerance(dtype, False)).fault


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


class ModelWorkload:
    """Each public method answers the request of its name."""

    def __init__(self, file: ModelFile) -> None:
        self._file, self._offers = file, Offers()
        self._inputs: Sequence[Input] = ()
        self._samples: Feeds = {}
        """Empty where all the inputs are drawn."""
        self._varying: Sequence[str] = ()
        """The inputs that an engine gets only as long as a batch's longest text."""
        self._originals: dict[str, Any] = {}
        self._answers: dict[tuple[str, str | None], _Answers] = {}
        self._deviations: list[Deviation] = []

    def _original(self, sibling: str | None = None) -> Any:
        """`sibling` is another ONNX file that takes the same inputs."""
        if (path := sibling or self._file.path) not in self._originals:
            if sibling or self._file.format == "onnx":
                from jido.backends.onnxruntime import OnnxOriginal

                self._originals[path] = OnnxOriginal(path)
            else:
                from jido.worker.torch_original import TorchOriginal

                self._originals[path] = TorchOriginal(self._file)
        return self._originals[path]

    def describe(self, onnx_path: str | None = None) -> Fields:
        """`answers` says whether this interpreter can compute its outputs."""
        if not (onnx_path or self._file.format == "onnx"):
            return {**self._original().describe(), "answers": True}
        from jido.backends import onnx_file

        described = onnx_file.describe(onnx_path or self._file.path)
        return {**described, "answers": find_spec("onnxruntime") is not None}

    def text(self, **order: Any) -> Fields:
        tokens, pad_id = preprocess.text(self._file, **order)
        return {"offer": self._offers.make(tokens), "pad_id": pad_id}

    def images(self, paths: list[str]) -> Fields:
        network = self._original().network if self._file.format == "timm" else None
        pixels = preprocess.images(self._file, paths, network)
        return {"offer": self._offers.make({"pixel_values": pixels})}

    def use_samples(
        self,
        name: str,
        inputs: Sequence[Input],
        examples: bool,
        files: Sequence[str],
        offer: Handle | None,
        varying: Sequence[str] = (),
    ) -> Fields:
        """Those of later requests: a Python file's `examples`, or the user's own."""
        self._inputs, self._varying = inputs, varying
        own = [taken(offer)] if offer else [feeds.read_arrays(Path(file)) for file in files]
        if own:
            self._samples = feeds.fitted(name, inputs, *own)
        else:
            self._samples = self._original().examples(_RANDOM_SAMPLES) if examples else {}
        mask = self._samples.get("attention_mask") if varying else None
        lengths = [] if mask is None else mask.sum(1).tolist()
        return {"dims": feeds.dims_of(inputs, self._samples), "lengths": lengths}

    def _count(self, point: Point) -> tuple[int, int]:
        """How many distinct samples there are to check, and how many a batch holds."""
        size = feeds.batch_size(self._inputs, point) or 1
        drawn = math.ceil(_RANDOM_SAMPLES / size) * size
        return feeds.count_of(self._inputs, self._samples) if self._samples else drawn, size

    def _batch(self, point: Point, number: int = 0) -> Feeds:
        return feeds.batch_of(self._inputs, point, self._samples, number)

    def batch(self, point: Point, number: int) -> Fields:
        return {"offer": self._offers.make(self._batch(point, number))}

    def _trimmed(self, point: Point, number: int) -> Feeds:
        return trimmed(self._batch(point, number), self._varying)

    def texts(self, point: Point) -> Fields:
        """The first batch, with the varying inputs of every batch stacked along a first axis."""
        count, size = self._count(point)
        own = [each for each in self._inputs if each["name"] in self._varying]
        samples = {name: x for name, x in self._samples.items() if name in self._varying}
        batches = [feeds.batch_of(own, point, samples, n) for n in range(math.ceil(count / size))]
        return {"offer": self._offers.make({**self._batch(point), **_stacked(batches)})}

    def token_axes(self, point: Point) -> Fields:
        """Each output's axes that follow the text's length. Its size alone cannot tell."""
        batch, names = self._batch(point), feeds.token_inputs(self._inputs)
        shorter, longer = (
            of_numbers(self._original().answer(_at_length(batch, names, length))[0])
            for length in (8, 9)
        )
        axes = {
            n: np.flatnonzero(np.not_equal(x.shape, longer[n].shape)) for n, x in shorter.items()
        }
        return {"axes": {name: each.tolist() for name, each in axes.items() if len(each)}}

    def answer(self, point: Point, whole: bool, limit_s: float, sibling: str | None) -> Fields:
        """The first batch or, if `whole`, as many as time and memory allow."""
        found, (count, size) = (
            self._answers.setdefault((str(point), sibling), _Answers()),
            self._count(point),
        )
        original, wanted = self._original(sibling), math.ceil(count / size) if whole else 1
        while len(found.outputs) < wanted and found.spent_s < limit_s:
            held = sum(getattr(x, "nbytes", 0) for each in found.outputs[:1] for x in each.values())
            if held * len(found.outputs) > _ANSWER_BYTES:
                break
            began_s = perf_counter()
            outputs, random = original.answer(self._trimmed(point, len(found.outputs)))
            found.spent_s += perf_counter() - began_s if found.outputs else 0.0
            found.outputs.append(of_numbers(outputs))
            found.random |= random
        return {"batches": len(found.outputs), "random": found.random}

    def stand_in(self, point: Point, offer: Handle) -> Fields:
        """Hold later engines against one's outputs, where the model itself gives none."""
        self._answers[str(point), None] = _Answers([taken(offer)])
        return {}

    def forget_answers(self, keep: Sequence[Point]) -> Fields:
        kept = list(map(str, keep))
        self._answers = {key: each for key, each in self._answers.items() if key[0] in kept}
        return {}

    def judge(
        self,
        point: Point,
        number: int,
        offer: Handle,
        against: Sequence[str | None],
        pooling: str | None,
        multi_label: bool,
    ) -> Fields:
        """Add an engine's outputs for that batch to its losses `against` each file's answers."""
        if number == 0:
            self._deviations = [Deviation(pooling, multi_label) for _ in against]
        (count, size), outputs = self._count(point), taken(offer)
        mask, batch = (
            padding_mask(self._trimmed(point, number)),
            feeds.batch_size(self._inputs, point),
        )
        for deviation, sibling in zip(self._deviations, against, strict=True):
            wanted = self._answers[str(point), sibling].outputs[number]
            deviation.add(outputs, wanted, mask, batch, min(size, count - number * size))
        return {"losses": [asdict(each.loss()) for each in self._deviations]}

    def behaviour(self, point: Point) -> Fields:
        return {"digest": self._original().behaviour(self._batch(point))}

    def loader_facts(self, point: Point) -> Fields:
        """Its outputs, the user's files that it reads, and whether its batch can be filled up."""
        batch, rows = self._batch(point), feeds.batched_inputs(self._inputs)
        outputs, random = self._original().answer(batch)
        outputs, size = of_numbers(outputs), self._count(point)[1]
        apart = bool(rows) and size > 1 and all(x.shape[:1] == (size,) for x in outputs.values())
        if apart and not random:  # The first sample's answer must not depend on the others.
            alone = {**batch, **{name: batch[name][[0] * size] for name in rows}}
            both = of_numbers(self._original().answer(alone)[0]), outputs
            found, wanted = ({name: x[:1] for name, x in each.items()} for each in both)
            apart = _agree(found, wanted, "fp32")
        return {"outputs": list(outputs), "samples_apart": apart, "files": files_read.all_read()}

    def holds_for_any_length(self, point: Point, path: str, dtype: str, longest: int) -> Fields:
        """Whether an export is right for a short text with padding, and for a long one."""
        from jido.backends.onnxruntime import OnnxOriginal

        names, export = feeds.token_inputs(self._inputs), OnnxOriginal(path)
        short, long = (
            _at_length(self._batch(point), names, n) for n in (8, min(longest, _LONGEST_CHECK))
        )
        short["attention_mask"][:, -2:] = 0
        answers = (
            (export.answer(x)[0], self._original().answer(x)[0], dtype, x["attention_mask"])
            for x in (short, long)
        )
        return {"holds": all(_agree(*each) for each in answers)}

    def copy_graph(self, path: str, to: str) -> Fields:
        from jido.backends import onnx_file

        return {"weights": onnx_file.copy_without_notes(path, to)}

    def export(self, point: Point, folder: str, dtype: str) -> Fields:
        return _made(lambda: self._original().export(Path(folder), dtype, self._batch(point)))

    def calibration(self, point: Point) -> Fields:
        """Batches to calibrate on, each input's stacked along a first axis."""
        count, size = self._count(point)
        # Every fourth of 256, so that most of the samples that are checked were not used here.
        numbers = range(0, math.ceil(count / size), math.ceil(count / _CALIBRATION_SAMPLES))
        batches = [self._batch(point, number) for number in numbers]
        return {"offer": self._offers.make(_stacked(batches))}

    def quantize(
        self, engine: str, onnx_path: str, folder: str, saturates: bool, offer: Handle | None
    ) -> Fields:
        stacked, module = taken(offer) if offer else {}, import_module(engine, "jido.backends")
        batches = [dict(zip(stacked, x, strict=True)) for x in zip(*stacked.values(), strict=True)]
        return _made(lambda: _quantized(module, Path(onnx_path), Path(folder), batches, saturates))
