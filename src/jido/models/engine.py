"""One model on one engine: how its workers start, and what its cases are called."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass

from jido.backends import BACKENDS, Backend
from jido.hardware.pinning import ON_LOOPBACK
from jido.harness.cases import Observed, ask_within_timeout
from jido.harness.group import Outcome, WorkerSpec, or_raise, target_on
from jido.harness.implementation import Implementation
from jido.harness.process import Failure, Worker
from jido.models.inputs import OwnInputs
from jido.models.sources import Source
from jido.schema.machine import Cpu
from jido.schema.model import ModelSettings
from jido.schema.result import Case
from jido.schema.settings import Settings
from jido.wire import Message

# vLLM and TensorRT compile for minutes, and a large model comes from a slow disk.
LOAD_LIMIT_S = 1800.0

LOCAL_ONLY = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # Else it opens a socket to a public address, to learn its own.
    **ON_LOOPBACK,
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
_ON_CPU = {
    "DS_ACCELERATOR": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_KVCACHE_SPACE": "1",
}

_MOST_COMPILERS = 8
_PACKAGES = {"PIL": "pillow"}

Params = Mapping[str, int]


class Absent(Failure):
    """That interpreter does not have the engine."""

    @classmethod
    def of(cls, module: str) -> "Absent":
        return cls("skipped", f"it needs a package: pip install {_PACKAGES.get(module, module)}")


@dataclass(frozen=True, eq=False)
class ModelEngine:
    source: Source
    who: Implementation
    dtype: str
    settings: Settings
    cpu: Cpu
    asked_threads: int | None = None
    generates: bool = False
    """It is timed as it generates text, and not by one forward pass."""
    most_tokens: int = 0
    most_sequences: int = 0
    """What a language engine must make room for."""
    own_inputs: OwnInputs | None = None
    shared: bool = False
    """Its worker will hold several variants."""

    @property
    def backend(self) -> Backend:
        return BACKENDS[self.who.backend]

    @property
    def threads(self) -> int:
        return self.asked_threads or self.cpu.usable_cores

    @property
    def options(self) -> ModelSettings:
        assert self.settings.model
        return self.settings.model

    def launch(self, number: int) -> WorkerSpec:
        who, placement = self.who, self.who.placement
        target = target_on(placement, self.cpu, self.threads, who.backend_mode)
        order = {
            "file": self.source.file(self.options.trust_remote_code, self.own_inputs),
            "dtype": self.dtype,
            "target": {**asdict(target), "provider": who.provider, "flush_bytes": 0},
            "most_tokens": self.most_tokens,
            "most_sequences": self.most_sequences,
            "encodes": not self.source.is_causal,
            "shared": self.shared,
        }
        module = self.backend.generator if self.generates else self.backend.engine
        variables = {**LOCAL_ONLY, **(placement.variables if placement.device else _ON_CPU)}
        if placement.device:  # A whole model has hundreds of kernels, and the cores are idle.
            variables["TORCHINDUCTOR_COMPILE_THREADS"] = str(min(self.threads, _MOST_COMPILERS))
        opening = Message("open", {"engine": module, "order": order})
        return WorkerSpec(
            who.python, "models", placement, self.threads, variables, opening, _accept, LOAD_LIMIT_S
        )

    def ask(self, worker: Worker, request: Message) -> Message:
        return ask_within_timeout(worker, request, self.settings.timeout_s)

    def named_case(self, op: str, params: Params) -> Case:
        who, name = self.who, self.source.facts.name
        sizes = ",".join(f"{key}={value}" for key, value in params.items())
        asked = [f"threads={self.asked_threads}"] if self.asked_threads else []
        parts = [f"{op}.v1", name, sizes, *asked, self.dtype, who.label, who.placement.id]
        provider = {"provider": who.provider} if who.provider else {}
        # Eager generation has no mode, as in the results from before there were others.
        usual = who.backend_mode if len(self.backend.modes) > 1 and not self.generates else None
        return Case(
            case_id="/".join(filter(None, parts)),
            op=op,
            shape=None,
            params={**params, "model": name, **provider},
            dtype=self.dtype,
            backend=who.backend,
            mode=who.variant or usual,
            device=who.placement.id,
            threads=None if who.placement.device else self.threads,
            env=who.env,
            status="ok",
        )

    def note_facts(self, found: Observed, facts: Mapping[str, str]) -> None:
        """What the engine says of the model, or of one call. The later word counts."""
        found.implementation = facts.get("implementation", found.implementation)
        # Quantised kernels mix several types, and do not say which.
        if not (self.source.facts.quantization or self.dtype == "int8"):
            found.compute_dtype = facts.get("compute_dtype", found.compute_dtype)


def _accept(worker: Worker, opened: Outcome) -> None:
    facts = or_raise(opened).fields
    if module := facts.get("absent"):
        raise Absent.of(module)
    for pid in facts["children"]:
        worker.adopt(pid)
