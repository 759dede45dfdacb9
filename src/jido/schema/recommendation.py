"""What `jido recommend` answers."""

from typing import Literal

from jido.schema.geometry import Geometry
from jido.schema.record import Notice, Record

Basis = Literal["estimate", "predicted", "measured"]
"""From the hardware alone; from measurements of something like it; or measured as asked."""
Where = Literal["gpu", "experts_on_cpu", "layers_on_cpu", "cpu"]


class Citation(Record):
    file: str | None
    run_id: str
    case_ids: list[str]


class Pick(Record):
    value: str | None
    """None where nothing can be recommended."""
    tied: list[str] = []
    """Those that were shown to be close to it."""
    inconclusive: list[str] = []
    """Those that were shown to be neither close to it nor slower."""
    basis: Basis = "estimate"
    reason: str
    relative_error: float | None = None
    """The largest measured for it, against float64."""
    citations: list[Citation] = []


class KernelPick(Pick):
    """The backend for one operation and dtype."""

    op: str
    dtype: str
    shape: str | None = None
    """None: over all measured shapes."""
    time_s: float | None = None
    lead: float | None = None
    """The time of the best backend that was shown to be slower, over its own."""


class ModelPick(Pick):
    """The engine for the forward pass of a model that was measured."""

    model: str
    dtype: str
    samples_per_s: float | None = None
    """At its best batch."""
    error: float | None = None
    """The largest measured for it, against the full-precision original."""


class Speed(Record):
    tokens_per_s: float
    """Generated over the whole batch, with the context full."""
    range: tuple[float, float] | None
    """An interval if it was measured, and otherwise a judgement."""
    prompt_tokens_per_s: float | None = None
    basis: Basis
    reason: str
    citations: list[Citation] = []


class Option(Record):
    """One way to run a model."""

    engine: str
    quantization: str
    quality: str | None = None
    kl_divergence: float | None = None
    """From an unquantised or 8-bit file, where `jido model --quality` has measured it."""
    weights_bytes: int
    kv_cache_bytes: int
    memory_bytes: int
    """Those two and the engine's own, over all devices."""
    memory_basis: Basis = "estimate"
    fits: bool
    failed: str | None = None
    """The status of a run of it here, where that is why it does not fit."""
    where: Where | None = None
    devices: list[str] = []
    layers_by_gpu: list[int] = []
    """How llama.cpp shares out the layers. The output layer counts as one."""
    cpu_expert_layers: int = 0
    host_bytes: int = 0
    """The part of `memory_bytes` that GPUs have no room for."""
    max_context: int | None = None
    """The longest that fits without offloading, at this batch."""
    speed: Speed | None = None


class ModelAdvice(Record):
    name: str
    geometry: Geometry
    context: int
    batch: int
    kv_bits: int
    free_bytes: dict[str, int]
    """What was taken to be free, by device."""
    options: list[Option]
    choice: Option | None
    reason: str
    check: str | None = None
    """A command that measures the choice."""
    load: str | None = None
    """A command that tests the choice's server, once that runs."""
    served: list[Pick] = []
    """What `jido load` has found of this model's servers here."""


class Launch(Record):
    arguments: list[str]
    """All but the model."""
    model: list[str] = []
    """The arguments that name it, where its file or name is known."""
    serving: list[str] = []
    """More arguments, that only its server takes."""
    variables: dict[str, str] = {}


class TorchSettings(Record):
    device: str
    dtype: str
    threads: int
    matmul_precision: str
    compile: bool


class OnnxRuntimeSettings(Record):
    providers: list[tuple[str, dict[str, str]]]
    intra_op_num_threads: int


class OpenVinoSettings(Record):
    device: str
    config: dict[str, str]


class EngineSettings(Record):
    """None for an engine that does not suit the machine, or cannot hold the model."""

    variables: dict[str, str]
    pytorch: TorchSettings
    onnxruntime: OnnxRuntimeSettings
    openvino: OpenVinoSettings | None
    llama_cpp: Launch | None
    vllm: Launch | None
    suite: str


class Recommendation(Record):
    format: Literal["jido-recommendation"] = "jido-recommendation"
    fingerprint: str
    device: str
    device_name: str | None
    backend: Pick
    install: str | None
    """The command, unless the backend is there already."""
    dtype: Pick
    threads: Pick
    attention: Pick
    kernels: list[KernelPick] = []
    measured_models: list[ModelPick] = []
    model: ModelAdvice | None = None
    settings: EngineSettings
    notices: list[Notice] = []
