"""`jido.run`."""

from collections.abc import Callable, Sequence
from typing import Any

from jido.config.declaration import with_keywords
from jido.config.options import RunOptions
from jido.errors import GateError
from jido.harness.files import PathLike
from jido.harness.session import Progress, execute
from jido.kernels.objects import as_files
from jido.kernels.run import make_job
from jido.schema.result import Result


@with_keywords(RunOptions)
def run(
    *,
    inputs: Sequence[Any] | Callable[[], Sequence[Any]] | None = None,
    output: PathLike | None = None,
    resume: PathLike | None = None,
    save: bool = True,
    on_progress: Callable[[Progress], None] = lambda progress: None,
    **options: Any,
) -> Result:
    """Benchmark, as `jido run` does with the flags of the same names, and return the result.

    `kernel` also takes functions, and `op` an `Operation`, or a function or PyTorch module with
    example `inputs`. They run in workers like any other.

    The result is saved at `result.path` unless `save` is false. A case that fails is a row of the
    result; a request that cannot be run raises `JidoError`, and a gate that fails `GateError`.
    """
    job = make_job(as_files(options, inputs), resume)
    strict = bool(options.get("fail_on_inconclusive"))
    if gated := strict or options.get("fail_on_slower"):
        job.check_gate()
    result = execute(job, output, on_progress, save)
    if gated and (faults := job.gate_faults(strict)):
        raise GateError(faults, result)
    return result
