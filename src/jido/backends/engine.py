"""What jido needs from a backend to run whole models. Its row names a module with an `Engine`.

A module whose row `calibrates` also has a `Quantizer`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from jido.backends.adapter import Launch, Target
from jido.dtypes import Array
from jido.timing.blocks import Timer

LIKELIEST = 5
PHASE_MARK, LAYER_MARK = "jido phase: ", "nn.Module: "
"""How a trace names a pass, and a layer. The second is PyTorch's own."""

Input = Mapping[str, Any]
"""`name`, `dtype` and `shape`, in which a dynamic dimension is its name.

Token ids may also have `below`, the size of the vocabulary, `last`, the token that ends a text, or
`fill`, the only one to use.
"""


Batches = Sequence[Mapping[str, Array]]


@dataclass(frozen=True)
class ModelFile:
    path: str
    format: str
    trust_remote_code: bool = False
    member: str | None = None
    """The class in a Python file."""
    pooled: bool = False
    """It is a sentence encoder."""
    arrays: Sequence[Input] = ()
    """The user's own, for a Python file without get_inputs()."""
    loss: str | None = None
    """What it is trained on, if it is: the `next_token`, or drawn `targets`."""


@dataclass(frozen=True)
class EngineOrder:
    file: ModelFile
    dtype: str
    target: Target
    most_tokens: int = 0
    """In one sequence."""
    most_sequences: int = 0
    encodes: bool = False
    """It generates from an encoder's output."""
    shared: bool = False
    """Several variants will take turns in this process."""
    tie_child: Callable[[], object] | None = None
    """The `preexec_fn` that ends a program together with this process."""
    optimizer: str = "adamw"


@dataclass(frozen=True)
class ModelVariant:
    """One way to run a model on an engine."""

    path: str
    dtype: str
    threads: int
    """For each stream."""
    streams: int = 1
    mode: str = "eager"
    """PyTorch's, from `MODEL_MODES`. One process can hold variants of several modes."""
    varying: Sequence[str] = ()
    """The inputs whose second axis changes from call to call."""

    def uses(self, technique: str) -> bool:
        return technique in self.mode.split("+")


@dataclass(frozen=True)
class Reply:
    """One pass of a language model: a prompt, which gives the first token, then further steps."""

    prompt_s: float
    step_s: float
    peak_bytes: int | None = None
    """On a CPU, None stands for the peak of this process and its children."""
    child_cpu_s: float = 0.0
    facts: Mapping[str, Any] = field(default_factory=dict)
    """Those that are known only once it has run."""


class Logits(NamedTuple):
    """By sequence, position and token."""

    found: Array
    right: Array
    """From one pass without a cache, in fp32 if the model can compute in that."""
    plain: Array | None = None
    """From that pass in the model's 16 bits, where `right` is from fp32."""


@dataclass(frozen=True)
class Decoder:
    """A language model with its prompts in place."""

    generate: Callable[[], Reply]
    """Greedy, and never ended early, so that every engine does the same work."""
    likeliest: Callable[[], list[list[int]]] | None = None
    """An untimed pass. For each token of the first sequence: the one chosen, then the next best."""
    logits: Callable[[], Logits] | None = None
    """An untimed pass over forced tokens. It raises `Unsupported` if there is no reference."""
    facts: Mapping[str, Any] = field(default_factory=dict)


class LanguageEngine(Protocol):
    facts: dict[str, Any]
    """`version`, and any of `compute_dtype`, `implementation` and `parameters`."""

    def decoder(self, variant: ModelVariant, prompts: Mapping[str, Array], steps: int) -> Decoder:
        """Several may be in use at once. Only PyTorch's can differ in dtype and mode."""


class Stream(Protocol):
    """One caller of a loaded model."""

    def enter(self) -> None:
        """Set up the thread that is about to make its calls."""

    def feed(self, feeds: Mapping[str, Array]) -> Launch:
        """The call to time. It returns when the outputs are ready."""

    def outputs(self) -> dict[str, Array]:
        """Of the latest call."""


class GraphEngine(Protocol):
    facts: dict[str, Any]

    def streams(
        self, variant: ModelVariant, feeds: Mapping[str, Array]
    ) -> tuple[Sequence[Stream], dict[str, Any]]:
        """For inputs of these shapes, with any of `compute_dtype`, `implementation`, `config`."""


class Quantizer(Protocol):
    file_name: str
    versions: Sequence[str]
    """Of all that it uses, for the cache."""

    def write(self, path: Path, to: Path, batches: Batches, saturates: bool) -> None:
        """Save an fp32 ONNX file in int8, or raise `Unsupported`.

        `saturates`: without VNNI, an x86 CPU's sums overflow unless the weights have 7 bits.
        """


def profiling_turns(pass_s: float) -> tuple[int, int]:
    """How many rounds to profile, and how many passes in each."""
    return 7 if pass_s < 1 else 3, min(max(round(0.15 / pass_s), 1), 5)


def in_turns(plain: Launch, profiled: Launch) -> dict[str, Any]:
    """For an engine whose profiler records every call. Gives the times of the plain ones."""
    timer, warm_up = Timer(plain, lambda result: result), 2
    for _ in range(warm_up):
        profiled()
        pass_s = timer.per_call_s(1)
    rounds, passes = profiling_turns(pass_s)
    rounds_s = []
    for _ in range(2 * rounds):
        rounds_s.append([timer.per_call_s(1) for _ in range(passes)])
        for _ in range(passes):
            profiled()
    return {"unprofiled": {"forward": rounds_s}, "warm_up": warm_up}
