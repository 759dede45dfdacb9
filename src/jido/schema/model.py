"""What `jido model` adds to a result. Its measurements are the result's ordinary cases."""

from typing import Literal

from jido.schema.geometry import Geometry
from jido.schema.record import Record

ModelFormat = Literal["gguf", "transformers", "onnx", "timm", "module"]
InputKind = Literal["random", "arrays", "text", "images"]


class TuneSettings(Record):
    max_p99_s: float | None = None
    max_ttft_s: float | None = None
    max_tpot_s: float | None = None
    max_error: float | None = None
    min_agreement: float | None = None
    streams: list[int] = []
    max_memory_bytes: int | None = None


class ModelSettings(Record):
    models: list[str]
    """As they were typed."""
    dtype: list[str] = []
    prompt_tokens: list[int] = []
    batch: list[int] = []
    new_tokens: int | None = None
    dims: dict[str, list[int]] = {}
    repeats: int | None = None
    trust_remote_code: bool = False
    threads: list[int] = []
    """Where several counts were asked for. A single one is the run's `threads`."""
    inputs: list[str] = []
    quality: str | None = None
    """The file of text for perplexity."""
    train: bool = False
    optimizer: Literal["adamw", "sgd"] | None = None
    tune: TuneSettings | None = None


class ModelFacts(Record):
    name: str
    """What its cases have as `params.model`."""
    format: ModelFormat
    size_bytes: int
    """Of its files."""
    parameters: int | None = None
    quantization: str | None = None
    geometry: Geometry | None = None
    task: str | None = None
    """The class that PyTorch runs, such as BertForSequenceClassification."""
    inputs_sha256: str | None = None
    """Of the user's own data, where there was any."""
    digest: str | None = None
    """Changes whenever the model does, so that a resumed run cannot mix two."""


class Quality(Record):
    """A variant's answers beside those of the full-precision original."""

    against: str
    inputs: InputKind
    samples: int
    """How many were compared. For perplexity, tokens."""
    cosine: float | None = None
    """The mean over the samples' embeddings."""
    top1_agreement: float | None = None
    """The share of likeliest classes or tokens that are the original's, or nearly tie with it."""
    order_agreement: float | None = None
    """For a model that gives each sample one score, the share of pairs in the original's order."""
    unmeasured_error: float | None = None
    """The worst error of the outputs that neither an agreement nor an excellent cosine covers."""
    perplexity: float | None = None
    kl_divergence: float | None = None
    """The mean over tokens, in nats."""

    @property
    def agreement(self) -> float | None:
        """The worse of the two."""
        both = (self.top1_agreement, self.order_agreement)
        return min((each for each in both if each is not None), default=None)
