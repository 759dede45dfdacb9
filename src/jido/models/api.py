"""`jido.model` and `jido.tune`."""

from collections.abc import Callable, Sequence
from typing import Any

from jido.config.declaration import with_keywords
from jido.harness.files import PathLike
from jido.harness.session import Progress, execute
from jido.models.job import make_job
from jido.models.options import ModelOptions, TuneOptions
from jido.models.tuning import write as writing
from jido.models.tuning.job import TuneJob
from jido.schema.result import Result


@with_keywords(ModelOptions)
def model(
    models: PathLike | Sequence[PathLike] | None = None,
    *,
    output: PathLike | None = None,
    resume: PathLike | None = None,
    save: bool = True,
    on_progress: Callable[[Progress], None] = lambda progress: None,
    **options: Any,
) -> Result:
    """Measure models, as `jido model` does with the flags of the same names.

    The result is saved at `result.path` unless `save` is false. A case that fails is a row of the
    result, and a request that cannot be run raises `JidoError`.
    """
    job = make_job({**options, "models": models}, resume)
    result = execute(job, output, on_progress, save)
    job.require_a_measurement()
    return result


@with_keywords(TuneOptions)
def tune(
    model: PathLike,
    *,
    output: PathLike | None = None,
    save: bool = True,
    on_progress: Callable[[Progress], None] = lambda progress: None,
    **options: Any,
) -> Result:
    """Search, as `jido tune` does. `max_p99` is in seconds, or text such as "50ms".

    The answer is `result.tuning`, whose `choice` is None if no setup meets the limits.
    """
    write = options.get("write")
    folder = None if write is None else writing.check_folder(write)
    job = make_job({**options, "models": model}, tuning=True)
    assert isinstance(job, TuneJob)
    result = execute(job, output, on_progress, save)
    job.require_a_measurement()
    if folder and job.chosen:
        writing.write(job, folder)
    return result
