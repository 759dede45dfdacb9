"""What `jido load` was asked, what it recorded of each request, and what follows from that."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

from jido.schema.record import Notice, Record

MAX_USERS = 4096
MAX_LEVELS = 64
MAX_REQUESTS = 100_000
"""At one level."""

Outcome = Literal[
    "ok",
    "open",
    "unreachable",
    "unauthorized",
    "not_found",
    "redirected",
    "rate_limited",
    "context",
    "rejected",
    "server_error",
    "stream_error",
    "cut_short",
    "empty",
    "malformed",
    "too_large",
    "unfinished",
]
"""An `open` request was still under way when its level ended. All that follow are failures."""
ServingEngine = Literal["llama.cpp", "vllm", "sglang", "ollama"]
Footing = Literal["established", "at_least", "provisional"]
Answers = Literal["right", "suspect", "wrong", "unchecked"]

Moment = Annotated[float, Field(ge=0, le=1e8)]
Tally = Annotated[int, Field(ge=0, le=1 << 31)]
Rate = Annotated[float, Field(ge=1e-9, le=1e12)]
Span = tuple[float, float]


class LoadSettings(Record):
    url: str = ""
    model: str | None = None
    max_ttft_s: Rate | None = None
    max_tpot_s: Rate | None = None
    concurrency: list[int] = []
    rate: list[float] = []
    prompt_tokens: int | None = None
    """None with the user's own prompts."""
    prefix_tokens: int = 0
    new_tokens: int = 128
    inputs: str | None = None
    inputs_sha256: str | None = None
    verbatim: bool = False

    @property
    def has_limits(self) -> bool:
        return bool(self.max_ttft_s or self.max_tpot_s)

    @property
    def searches(self) -> bool:
        return not (self.concurrency or self.rate)

    @property
    def workload(self) -> str:
        """Two results compare only where this is the same."""
        own = f"the prompts {(self.inputs_sha256 or '')[:8]}{' verbatim' * self.verbatim}"
        shared = f" ({self.prefix_tokens} shared)" if self.prefix_tokens else ""
        prompts = own if self.inputs else f"{self.prompt_tokens} prompt tokens{shared}"
        return f"{prompts}, {self.new_tokens} new tokens"


class RequestLog(Record):
    """One entry of each list for each request, in the order in which they were due."""

    due_s: Annotated[list[Moment], Field(max_length=2 * MAX_REQUESTS)] = []
    """From the start of the level. The other times run from this one."""
    first_s: list[Moment | None] = []
    last_s: list[Moment | None] = []
    """Of the first and the last chunk that had any output."""
    end_s: list[Moment] = []
    """For a failure, this includes its client's pause before the next request."""
    outcome: list[Outcome] = []
    chunks: list[Tally] = []
    tokens: list[Tally | None] = []
    first_tokens: list[Tally] = []
    """How many of the tokens had come with the first chunk."""
    prompt_tokens: list[Tally | None] = []
    cached_tokens: list[Tally | None] = []

    @model_validator(mode="after")
    def _has_whole_rows(self) -> "RequestLog":
        if len({len(getattr(self, name)) for name in RequestLog.model_fields}) > 1:
            raise ValueError("its lists must have one length")
        return self


class LoadPoint(Record):
    """One level of load: a number of users who each ask again at once, or a Poisson rate."""

    concurrency: Annotated[int, Field(ge=1, le=MAX_USERS)] | None = None
    rate: Rate | None = None
    from_s: Moment = 0
    to_s: Moment = 0
    """The time that counts. What was due earlier is warm-up."""
    probes: Tally = 0
    wrong: Tally = 0
    """Probes that went wrong here, and right when the idle server was asked again."""
    excused: Tally = 0
    """Probes that the idle server got wrong too."""
    client_lag_p99_s: Moment = 0
    client_cpu_share: Moment = 0
    log: RequestLog | None = Field(default=None, repr=False)

    requests: int = 0
    failed: int = 0
    failures: dict[str, int] = {}
    requests_per_s: float | None = None
    tokens_per_s: float | None = None
    ttft_p50_s: float | None = None
    ttft_p99_s: float | None = None
    tpot_p50_s: float | None = None
    tpot_p99_s: float | None = None
    met_share: float | None = None
    """Of all requests, failures included, those that met every limit."""
    ci95: dict[str, Span] = {}
    """By the name of the figure, for those that have enough requests for one."""
    prompt_tokens: float | None = None
    cached_tokens: float | None = None
    new_tokens: float | None = None
    """These three are means of what the server reported."""
    keeps_up: bool = True
    """False where a rate's queue kept growing."""
    client_limited: bool = False
    within_limits: bool | None = None
    """None where too few requests finished to say."""
    decided: bool = False
    """More requests are unlikely to change `within_limits`."""

    @property
    def is_failing(self) -> bool:
        """More of its requests failed than may miss the limits."""
        return self.failed > 0.05 * self.requests

    @property
    def level(self) -> float:
        return self.concurrency or self.rate or 0

    @property
    def name(self) -> str:
        noun = "user" if self.concurrency else "request"
        return f"{self.level:,g} {noun}{'s' * (self.level != 1)}{' a second' * bool(self.rate)}"


class ServerFacts(Record):
    host: str
    is_local: bool
    """It runs on the machine that the result describes. Otherwise that is only the client's."""
    model: str | None = None
    engine: ServingEngine | None = None
    fixes_lengths: bool = True
    """It was sent `ignore_eos`."""
    passes_probes: bool = False
    idle_ttft_s: Moment | None = None
    idle_tpot_s: Moment | None = None


class SpeedExpectation(Record):
    """What `jido recommend` expects of one user's generation on this machine."""

    model: str
    outline: list[int]
    engine: str
    quantization: str
    context: Annotated[int, Field(ge=1, le=1 << 31)]
    devices: list[str]
    tokens_per_s: Rate
    range: tuple[Rate, Rate]
    limit_tokens_per_s: Rate | None = None
    """The memory's bandwidth over the bytes that a step reads. None where that is unknown."""


class LoadTest(Record):
    capacity: LoadPoint | None = None
    """The highest point within the limits. For a search without any, `saturation`."""
    footing: Footing | None = None
    """`at_least`: no level just above it was shown to fail. `provisional`: nor it to hold."""
    saturation: LoadPoint | None = None
    """The lowest point with 90% of the best throughput, once a higher one has gained no more."""
    answers: Answers = "unchecked"
    points: Annotated[list[LoadPoint], Field(max_length=2 * MAX_LEVELS)] = []
    notices: list[Notice] = []
    server: ServerFacts
    expected: SpeedExpectation | None = None
