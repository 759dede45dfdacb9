"""Run a profile's heaviest rows as ordinary cases, and write them all as a suite."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from jido.analysis.comparison.ranking import Row
from jido.analysis.derive.profile import add_replay_times
from jido.analysis.grouping import grouped
from jido.config.seal import is_unedited, sealed
from jido.config.suite import suite_text
from jido.errors import JidoError, UsageError, failing_to
from jido.harness.session import PathLike
from jido.report.units import plain, share
from jido.schema import store
from jido.schema.profile import ModelProfile, Operator
from jido.schema.result import Result
from jido.schema.settings import Selection

_COVERED, _LEAST_SHARE, _MOST_ROWS = 0.9, 0.005, 24


def heaviest(profile: ModelProfile) -> list[Operator]:
    """Those that jido can replay, of the rows that make up most of each phase's operators."""
    chosen = []
    for rows in grouped(profile.operators, lambda row: row.phase).values():
        kernels = [row for row in rows if row.is_kernel]
        total_s, seen_s, own = sum(row.time_s for row in kernels), 0.0, []
        for row in kernels:
            if seen_s >= _COVERED * total_s or row.time_s < _LEAST_SHARE * total_s:
                break
            seen_s += row.time_s
            own += [row] if row.replayable else []
        chosen += own[:_MOST_ROWS]
    return chosen


def selection(row: Operator, dtypes: Sequence[str]) -> Selection:
    sweep = {name: [int(value or 0)] for name, value in row.params.items() if name != "backward"}
    backward = bool(row.params.get("backward"))
    return Selection(
        bench=[row.op], shape=[row.shape or ""], dtype=list(dtypes), sweep=sweep, backward=backward
    )


def add_replays(result: Result, wanted: Sequence[Operator], otherwise: str | None = None) -> None:
    """Give each row its cases, or the reason why it has none. `otherwise` is one for them all."""
    for operator, own in add_replay_times(result):
        operator.not_replayed = (
            None if operator.replays else _why_not(operator, own, wanted, otherwise)
        )


def _why_not(
    operator: Operator, own: Sequence[Row], wanted: Sequence[Operator], otherwise: str | None
) -> str:
    if not operator.is_kernel:
        return "it is no kernel"
    if not operator.replayable:
        return "jido has no such operation"
    if otherwise or not any(each is operator for each in wanted):
        return otherwise or "it is a small part of the time"
    return next((row.case.reason for row in own if row.case.reason), "no backend ran it natively")


def check_suite_path(given: PathLike) -> Path:
    """Only an unedited suite of `jido profile` may be replaced."""
    path = Path(given).expanduser()
    with failing_to(f"write {path}", UsageError):
        if store.holds_something(path) and not is_unedited(path, "profile"):
            raise UsageError(
                f"{path} exists, and may hold your own work. Move it, or give --write another name."
            )
        path.resolve().parent.stat()
    return path.resolve()


def _tables(rows: Sequence[Operator]) -> Iterator[dict[str, object]]:
    # A forward and a backward pass may call the same product.
    for row, *same in grouped(rows, lambda row: row.key[1:]).values():
        own, calls = selection(row, [row.dtype or "fp32"]), sum(x.calls for x in (row, *same))
        table = {"bench": row.op, "shape": row.shape, "dtype": row.dtype, "count": calls}
        yield {
            **table,
            **{key: getattr(own, key) for key in ("sweep", "backward") if getattr(own, key)},
        }


def write_suite(profile: ModelProfile, path: Path) -> None:
    rows = [row for row in profile.operators if row.replayable]
    if not rows:
        raise JidoError(f"{path.name} was not written: none of the operators is one of jido's.")
    covered = share(sum(row.share for row in rows))
    phases = " and ".join(each.name for each in profile.phases)
    head = f"# Written by jido profile, for one pass of {plain(profile.model)} ({plain(phases)}).\n"
    head += f"# These cases were {covered} of its time. Run them with jido run --suite.\n"
    check_suite_path(path)  # Again, since it may have been edited during the run.
    store.replace_file(path, [sealed(head + suite_text({}, list(_tables(rows))), "profile")])
