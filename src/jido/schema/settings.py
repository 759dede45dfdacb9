"""What a run was asked to do, in full, so that it can be repeated or resumed."""

from typing import Literal

from pydantic import Field

from jido.schema.load import LoadSettings
from jido.schema.model import ModelSettings
from jido.schema.profile import ProfileSettings
from jido.schema.record import Record

Stat = Literal["median", "trimmed-mean"]
Graph = Literal["auto", "on", "off"]

LOCAL_ENV = "local"
"""What the interpreter that runs jido is called beside those of `--env`."""
USUAL_MODE = "usual"
"""Stands for each backend's own first mode."""
DEFAULT_THRESHOLD = 0.05
DEFAULT_TIMEOUT_S = 10.0


def with_xla(modes: list[str]) -> list[str]:
    """What `--xla` makes of the modes beside it."""
    return list(dict.fromkeys([*(modes or [USUAL_MODE]), "xla"]))


class UserFile(Record):
    path: str
    sha256: str


class OpFile(UserFile):
    name: str | None = None
    """That of its problem, if it is a PyTorch module in KernelBench's form."""
    in_folder: bool = False


class UserKernel(UserFile):
    name: str
    function: str
    backend: str
    op: str | None = None
    """The one problem that it solves. The solutions from one folder share their `name`."""
    backend_is_guessed: bool = Field(default=False, exclude=True)


class External(Record):
    name: str
    command: list[str]


class Selection(Record):
    """Every combination of these operations, shapes and swept values."""

    bench: list[str] = []
    shape: list[str] = []
    dtype: list[str] = []
    causal: bool = False
    backward: bool = False
    sweep: dict[str, list[int]] = {}
    count: float | None = None
    """How often a workload calls each of them."""


class Settings(Record):
    selections: list[Selection] = []
    backend: list[str] | None = None
    """None: all that are available."""
    kernel: list[UserKernel] = []
    external: list[External] = []
    mode: list[str] = []
    """Empty: each backend's usual one."""
    xla: bool = False
    """Only results from before 0.2.0 set it. `modes` allows for it."""
    device: list[str] = []
    """Kinds or ids. Empty: all that are found."""
    warm_cache: bool = False
    graph: Graph = "auto"
    no_power: bool = False
    op: list[OpFile] = []
    env: dict[str, str] = {}
    threads: int | None = None
    processes: int | None = None
    budget_s: float | None = None
    timeout_s: float = DEFAULT_TIMEOUT_S
    warmup: int | None = None
    iterations: int | None = None
    stat: Stat = "median"
    baseline: str | None = None
    threshold: float = DEFAULT_THRESHOLD
    check_only: bool = False
    model: ModelSettings | None = None
    profile: ProfileSettings | None = None
    load: LoadSettings | None = None

    @property
    def modes(self) -> list[str]:
        """The modes to measure, with the usual one spelt out."""
        return with_xla(self.mode) if self.xla else self.mode or [USUAL_MODE]

    @property
    def own_names(self) -> list[str]:
        """Of the user's kernels and programs."""
        names = [each.name for each in self.kernel] + [each.name for each in self.external]
        return list(dict.fromkeys(names))

    def puts_on_trial(self, backend: str) -> bool:
        """Beside a user's kernels, a built-in backend is context, and cannot fail a gate."""
        return bool(self.env) or not self.own_names or backend in self.own_names
