"""`jido.profile`."""

from collections.abc import Callable
from typing import Any

from jido.config.declaration import with_keywords
from jido.harness.files import PathLike
from jido.harness.session import Progress, execute
from jido.models.options import ProfileOptions
from jido.profiling.job import make_job
from jido.profiling.replay import check_suite_path, write_suite
from jido.schema.result import Result


@with_keywords(ProfileOptions)
def profile(
    model: PathLike,
    *,
    output: PathLike | None = None,
    save: bool = True,
    on_progress: Callable[[Progress], None] = lambda progress: None,
    **options: Any,
) -> Result:
    """Profile a model or read a trace, as `jido profile` does. The rows are in `result.profile`."""
    write = options.get("write")
    suite = None if write is None else check_suite_path(write)
    result = execute(make_job({**options, "models": model}), output, on_progress, save)
    if suite and result.profile:
        write_suite(result.profile, suite)
    return result
