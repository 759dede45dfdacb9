"""The options of `jido run`, and the settings that they make."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import BeforeValidator, model_validator

from jido.backends import BACKEND_SPELLINGS, DEVICES, MODES, PROVIDERS, RUNNABLE
from jido.config import user_files, values
from jido.config.declaration import (
    Duration,
    Items,
    Options,
    Switch,
    Words,
    many,
    option,
    read_by,
    switch,
)
from jido.config.shape_list import is_shape_list, read_shape_list
from jido.config.suite import SELECTION_KEYS, read_suite
from jido.config.sweep import parse_sweeps
from jido.config.values import backend_name, choose, whole, words
from jido.errors import UsageError
from jido.ops import DEFAULT_OPERATIONS, OPERATIONS, Operation
from jido.schema.result import label
from jido.schema.settings import (
    DEFAULT_THRESHOLD,
    LOCAL_ENV,
    USUAL_MODE,
    Graph,
    OpFile,
    Selection,
    Settings,
    Stat,
    with_xla,
)

MAX_THREADS = 4096
_OP_SPELLINGS = {
    "gemm": "matmul",
    "sdpa": "attention",
    "conv": "conv2d",
    "layer_norm": "layernorm",
    "rms_norm": "rmsnorm",
    "cross-entropy": "cross_entropy",
    "crossentropy": "cross_entropy",
}
_DEVICES = ("cpu", "gpu", *DEVICES[1:])
_DEVICE_SPELLINGS = {"mps": "metal", "hip": "rocm"}
_ON_OFF = {"true": "on", "false": "off"}
_STAT_SPELLINGS = {"trimmed_mean": "trimmed-mean"}
_DEVICE_SWITCHES = ("cpu", "cuda", "metal")
_NOT_IN_SUITES = ("suite", "external", "env", "fail_on_slower", "fail_on_inconclusive")


def device_names(value: Any) -> list[str]:
    return list(dict.fromkeys(map(_device, words(value, "--device"))))


def _device(word: str) -> str:
    kind, colon, index = word.partition(":")
    kind = choose("device", kind, _DEVICES, _DEVICE_SPELLINGS)
    if not colon or kind == "cpu":
        return kind
    return f"{kind}:{whole(index, f'the number in --device {kind}:N', 0, 1023)}"


def _count(value: Any) -> float:
    return values.number(value, "count", 0, values.MAX_COUNT)


Devices = Annotated[list[str], BeforeValidator(device_names)]


class GateOptions(Options):
    threshold: Annotated[float, read_by(values.share, 10)] = option(
        "SHARE", "The least change that matters, as 5% or 0.05. Default: 5%.", DEFAULT_THRESHOLD
    )
    fail_on_slower: Switch = switch("Exit with 3 if a case is slower, or has lost its result.")
    fail_on_inconclusive: Switch = switch("Also exit with 3 if a comparison is inconclusive.")


class RunOptions(GateOptions):
    bench: Words = many(
        "OPS",
        f"The operations: {', '.join(OPERATIONS)}, or all. Default: those of the first four that "
        "your shapes fit.",
    )
    shape: Items = many(
        "SHAPES",
        "The sizes, such as MxKxN for matmul, BxHxSxD for attention, NxCxHxWxKxR for conv2d and "
        "BxIxHxO for mlp, or a CSV file of shapes. Default: three standard ones, and two large "
        "ones on an accelerator.",
    )
    dtype: Annotated[list[str], BeforeValidator(values.dtype_names)] = many(
        "DTYPES",
        "Any of fp32, fp16, bf16, int8 (for matmul and conv2d), and on a GPU tf32, fp8_e4m3 and "
        "fp8_e5m2. Default: fp32,fp16,bf16.",
    )
    backend: Words = many(
        "NAMES",
        "numpy, pytorch, onnxruntime, openvino, jax, tensorflow, triton, tensorrt, llama.cpp, or "
        "none. Default: all found.",
    )
    device: Devices = many(
        "DEVICES",
        "A kind (cpu, gpu, cuda, rocm, xpu, npu or metal), or an id from jido info, such as "
        "cuda:1. Default: all found.",
    )
    cpu: Switch = switch("Measure the CPU.")
    cuda: Switch = switch("Measure the NVIDIA GPUs.")
    metal: Switch = switch("Measure the Apple GPU.")
    mode: Annotated[list[str], read_by(values.some_of, "mode", (*MODES, USUAL_MODE), {})] = many(
        "MODES",
        "eager or compiled, which PyTorch, JAX and TensorFlow all have; xla for what XLA "
        "compiles; or usual (the default) for each backend's usual one.",
    )
    xla: Switch = switch("Add the variants that XLA compiles to the other modes.")
    threads: Annotated[int | None, read_by(whole, 1, MAX_THREADS)] = option(
        "N", "The threads for each backend. Default: all usable cores."
    )
    causal: Switch = switch("Give attention a causal mask.")
    backward: Switch = switch(
        "Time the backward pass alone, and check every gradient. --sweep backward=0,1 takes both "
        "passes."
    )
    sweep: Any = many(
        "AXIS=VALUES",
        "Vary one axis. m=256..4096 doubles, m=256..1024+256 steps, and batch=1,8,32 lists the "
        "values.",
    )
    count: Annotated[float | None, BeforeValidator(_count)] = None
    """Only a suite can give it."""
    suite: Any = option("FILE", "Read options and groups of cases from a TOML file.")
    kernel: Items = many(
        "SPEC", "Also check and time your own function, given as [NAME=]FILE.py:FUNC[@BACKEND]."
    )
    external: Items = many("[NAME=]COMMAND", "Also check and time a program in another language.")
    op: Items = many(
        "PATH", "Measure your own operation, a PyTorch module, or a folder of modules."
    )
    env: Any = many("NAME=PYTHON", "Also use the backends of another interpreter.")
    baseline: Annotated[str | None, BeforeValidator(str)] = option(
        "NAME", "What speed-ups are measured against. Default: pytorch, or else the first backend."
    )
    stat: Annotated[Stat | None, read_by(values.one_of, get_args(Stat), _STAT_SPELLINGS)] = option(
        "NAME", "The statistic to show and compare: median (the default) or trimmed-mean."
    )
    budget: Duration | None = option(
        "TIME", "A limit for the whole run. Cases that have not begun by then are skipped."
    )
    timeout: Duration | None = option(
        "TIME",
        "A limit for one case's timed calls, and for any one call. Compiling has 300 s of its "
        "own. Default: 10 s.",
    )
    warmup: Annotated[int | None, read_by(whole, 0, 10_000_000)] = option(
        "N", "A fixed number of warm-up calls in each process."
    )
    iterations: Annotated[int | None, read_by(whole, 1, 1_000_000)] = option(
        "N", "A fixed number of timed calls."
    )
    processes: Annotated[int | None, read_by(whole, 1, 32)] = option(
        "N",
        "The worker processes for each backend. Default: 2, or 4 for up to three backends on a "
        "CPU.",
    )
    warm_cache: Switch = switch("Do not empty a GPU's cache before each call.")
    graph: Annotated[Graph | None, read_by(values.one_of, get_args(Graph), _ON_OFF)] = option(
        "WHEN", "Time GPU calls as graph replays, by events: on, off, or auto where CUPTI fails."
    )
    no_power: Switch = switch("Skip the pass that reads a GPU's power and sustained rate.")
    check_only: Switch = switch("Check the answers without timing.")

    @model_validator(mode="after")
    def _spell_out_switches(self) -> "RunOptions":
        switched = [kind for kind in _DEVICE_SWITCHES if getattr(self, kind)]
        self.device = device_names([*switched, *self.device])
        if self.xla:
            self.mode, self.xla = with_xla(self.mode), False
        return self


def make_settings(options: Mapping[str, Any]) -> Settings:
    """Options that are None, False or empty count as not given. The rest override a suite's."""
    flags = {name: value for name, value in options.items() if _is_given(value)}
    keys = [name for name in RunOptions.model_fields if name not in _NOT_IN_SUITES]
    suite = read_suite(Path(flags["suite"]), keys) if "suite" in flags else {}
    tables = suite.pop("cases", None) or [{}]
    if flags.keys() & (devices := {"device", *_DEVICE_SWITCHES}):
        suite = {key: value for key, value in suite.items() if key not in devices}
    given = RunOptions.read(suite | flags)

    ops = user_files.parse_op_files(given.op)
    kernels = user_files.parse_kernels(given.kernel, ops, _kernels_backend(given, ops))
    settings = given.stored_as(
        Settings, op=ops, kernel=kernels, external=None, env=None, backend=None
    )
    settings.external = user_files.parse_externals(given.external, settings.own_names)
    settings.env = user_files.parse_envs(given.env, settings.own_names)
    if "backend" in given.model_fields_set:
        settings.backend = _backends(given.backend, settings.own_names)
    if given.baseline is not None:
        settings.baseline = _baseline(given.baseline, settings)
    own_ops = {name: op for name, (op, _) in user_files.load_operations(ops).items()}
    modules = [file.name for file in ops if file.name]
    for table in tables:
        asked = {key: (suite | table | flags).get(key) for key in SELECTION_KEYS}
        settings.selections += _selections(RunOptions.read(asked), own_ops, modules)
    return settings


def _is_given(value: Any) -> bool:
    return bool(value) if isinstance(value, bool | list | tuple) else value is not None


def _kernels_backend(given: RunOptions, ops: Sequence[OpFile]) -> str | None:
    """For the kernels that name none, where NumPy cannot be meant."""
    if any(file.name for file in ops):
        return "pytorch"
    if not any(_passes(given)):
        return None
    named = [word for word in given.backend if word.lower() != "none"]
    return named[0] if len(named) == 1 else "pytorch"


def _backends(typed: Sequence[str], own_names: Sequence[str]) -> list[str]:
    own = {"none", *map(str.lower, own_names)}
    names = [backend_name(word) for word in typed if word.lower() not in own]
    if not names and not own_names:
        raise UsageError("--backend none leaves nothing to run. Add a --kernel.")
    return list(dict.fromkeys(names))


def _baseline(word: str, settings: Settings) -> str:
    envs = [LOCAL_ENV, *settings.env] if settings.env else []
    name, _, env = word.partition("@")
    if not env and name.lower() in map(str.lower, envs):
        return choose("environment", name, envs, {})
    backends = settings.backend if settings.backend is not None else RUNNABLE
    modes = [mode for mode in settings.modes if mode != USUAL_MODE]
    in_modes = [label(backend, None, mode) for backend in backends for mode in modes]
    has_modules = any(file.name for file in settings.op)
    if "pytorch" in backends and USUAL_MODE in settings.modes and has_modules:
        in_modes.append("pytorch:compiled")
    choices = list(dict.fromkeys([*backends, *in_modes, *settings.own_names]))
    if ":" in name and "onnxruntime" in backends:
        providers = (provider for each in PROVIDERS.values() for provider in each)
        choices += [label("onnxruntime", None, None, provider) for provider in providers]
    name = choose("baseline", name, choices if env else [*choices, *envs], BACKEND_SPELLINGS)
    env = choose("environment", env, envs or [LOCAL_ENV], {}) if env else LOCAL_ENV
    if env == LOCAL_ENV:
        return name
    return f"{name}@{env}"


def _selections(
    asked: RunOptions, own_ops: Mapping[str, Operation], modules: Sequence[str]
) -> list[Selection]:
    # A user's operation replaces whatever has its name: a built-in one, or the word "all".
    known, names = {**OPERATIONS, **own_ops}, list[str]()
    everything = list(dict.fromkeys([*known, *modules]))
    for word in asked.bench:
        name = choose("operation", word, ["all", *everything], _OP_SPELLINGS)
        names += [name] if name in everything else everything
    sweep, swept_dtypes = parse_sweeps(asked.sweep)
    sweep.pop("backward", None)
    files, shapes = _shapes(asked.shape)
    common = asked.stored_as(
        Selection,
        bench=list(dict.fromkeys(names)),
        shape=shapes,
        dtype=list(dict.fromkeys([*asked.dtype, *swept_dtypes])),
        sweep=sweep,
    )
    selections = [common] if common.shape or not files else []
    named = {name: known[name] for name in common.bench if name in known}
    for file in files:
        for row in read_shape_list(
            file, named or {**DEFAULT_OPERATIONS, **own_ops}, named or known
        ):
            row.count = common.count if row.count is None else row.count
            row.bench = row.bench or common.bench
            row.dtype = row.dtype or common.dtype
            row.causal, row.sweep = common.causal, {**sweep, **row.sweep}
            selections.append(row)
    passes = _passes(asked)
    return [each.model_copy(update={"backward": back}) for back in passes for each in selections]


def _passes(asked: RunOptions) -> list[bool]:
    """Whether each is the backward one."""
    return list(map(bool, parse_sweeps(asked.sweep)[0].get("backward", [asked.backward])))


def _shapes(items: Sequence[Any]) -> tuple[list[Path], list[str]]:
    files, shapes = [], []
    if items and all(isinstance(item, int) for item in items):
        items = [tuple(items)]
    for item in items:
        if isinstance(item, tuple | list):
            shapes.append("x".join(map(str, item)))
        elif is_shape_list(str(item)):
            files.append(Path(item))
        else:
            shapes += words(item, "--shape")
    return files, shapes
