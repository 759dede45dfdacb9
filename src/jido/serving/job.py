"""Plan and carry out `jido load`."""

import asyncio
import gc
import logging
import sys
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, TypeVar

from jido.analysis.derive.load import derive_point
from jido.config.declaration import with_keywords
from jido.errors import JidoError, UsageError
from jido.hardware.scan import scan
from jido.harness.session import PathLike, Progress, Session, execute, open_result
from jido.schema.load import MAX_LEVELS, MAX_USERS, LoadPoint, LoadSettings, LoadTest
from jido.schema.machine import Scan
from jido.schema.result import Result
from jido.schema.settings import Settings
from jido.serving import search
from jido.serving.address import Address, read_address
from jido.serving.chat import Chat
from jido.serving.expectation import expectation
from jido.serving.idle import IdlePace, IdleServer
from jido.serving.level import Enough, LevelRun
from jido.serving.options import DEFAULT_TIMEOUT_S, LoadOptions
from jido.serving.prompts import Prompts, read_prompts

Answer = TypeVar("Answer")

_SEARCH_S, _SEARCH_LATENCIES = 300.0, 100
_LEVEL_S, _LEVEL_LATENCIES = 60.0, 25
_SCOUTING_SHARE = 0.7
"""Of a search's budget. The rest is kept for making sure of the best level so far."""
_GRACE_S = 10.0
"""Past the budget, for the few requests that tell whether the server is alive and right."""
_REDRAW_S = 1.0
_OTHER_FILES = 256

log = logging.getLogger("jido")


class ServerLost(JidoError):
    """The server stopped answering. The result has the points that were finished."""


class LoadJob:
    def __init__(self, result: Result, address: Address, prompts: Prompts, found: Scan) -> None:
        assert result.settings.load
        self.result, self._asked, self._found = result, result.settings.load, found
        self._chat, self._prompts = Chat(address), prompts
        self._timeout_s = result.settings.timeout_s
        self._idle = IdleServer(self._chat, self._asked, prompts, self._timeout_s)

    def measure(self, session: Session) -> None:
        self._session, began = session, perf_counter()
        budget_s, asked = self.result.settings.budget_s, self._asked
        self._idle.first_answer_by = began + max(budget_s, _GRACE_S) if budget_s else float("inf")
        session.announce("asking the idle server", lambda: budget_s or _SEARCH_S)
        self._examine()
        latency_s, levels = self._pace.latency_s, len(asked.concurrency or asked.rate)
        usual_s = levels * max(_LEVEL_S, _LEVEL_LATENCIES * latency_s)
        usual_s = usual_s or max(_SEARCH_S, _SEARCH_LATENCIES * latency_s)
        # The load keeps half of the budget, however long a slow server took to be examined.
        whole_s, now = budget_s or usual_s, perf_counter()
        self._deadline = max(began + whole_s, now + whole_s / 2)
        self._idle.deadline = self._deadline + _GRACE_S
        session.announce("starting", lambda: max(self._deadline - perf_counter(), 0))
        session.begin()
        if asked.searches:
            self._search(now + _SCOUTING_SHARE * (self._deadline - now))
        else:
            self._fixed_levels(spends=budget_s is not None)

    def _examine(self) -> None:
        self._pace: IdlePace
        server, self._pace = self._wait_for(self._idle.examine())
        if earlier := self.result.load:
            if earlier.server.model != server.model:
                raise JidoError(f"the server now has {server.model}. Start a new run.")
            earlier.server.passes_probes &= server.passes_probes
        context = self._idle.prompt_tokens + self._asked.new_tokens // 2
        expected = expectation(self._asked, server, self._idle.served, context, self._found)
        self._load = self.result.load = earlier or LoadTest(server=server, expected=expected)

    def _fixed_levels(self, spends: bool) -> None:
        asked, done = self._asked, {point.level for point in self._load.points}
        points = [LoadPoint(concurrency=n) for n in asked.concurrency]
        points += [LoadPoint(rate=rate) for rate in asked.rate]
        left = [point for point in points if point.level not in done]
        enough = partial(search.is_enough, others=[], asked=asked, must_be_sure=True)
        for number, point in enumerate(left):
            share_s = (self._deadline - perf_counter()) / (len(left) - number)
            self._hold(point, None if spends else enough, perf_counter() + share_s)

    def _search(self, scouting_ends: float) -> None:
        asked, load = self._asked, self._load
        for _ in range(MAX_LEVELS):
            users, until = search.next_users(load.points, asked), self._deadline
            low = search.bracket(load.points)[0]
            if low and not low.decided and asked.has_limits and users != low.concurrency:
                if perf_counter() < scouting_ends:
                    until = scouting_ends
                else:
                    users = low.concurrency
            if users is None or perf_counter() >= self._deadline:
                return
            others = [point for point in load.points if point.concurrency != users]
            again = len(others) < len(load.points)
            enough = partial(search.is_enough, others=others, asked=asked, must_be_sure=again)
            self._hold(LoadPoint(concurrency=users), enough, until)

    def _hold(self, point: LoadPoint, enough: Enough | None, until: float) -> None:
        load, idle = self._load, self._idle
        self._session.announce(point.name)
        _allow_connections(point.concurrency)
        probing = load.server.passes_probes
        level = LevelRun(
            point, self._chat, self._prompts, self._asked, self._pace, probing, self._timeout_s
        )
        self._wait_for(level.run(enough, until, self._deadline + _GRACE_S / 2))
        if failure := self._wait_for(idle.settle(2 * level.longest_s)):
            raise ServerLost(f"the server was lost at {point.name}: {idle.explain(failure)}")
        if level.missed_probes:
            self._wait_for(asyncio.sleep(min(level.longest_s, _GRACE_S / 2)))
            point.wrong, point.excused = self._wait_for(idle.recheck(level.missed_probes))
        derive_point(point, self._asked)
        if earlier := next((each for each in load.points if each.level == point.level), None):
            # A second visit that the budget cut short must not replace a better one.
            kept, other = (point, earlier)[:: 1 if point.requests >= earlier.requests else -1]
            kept, other = (point, earlier) if point.decided else (kept, other)
            kept.probes += other.probes
            kept.wrong, kept.excused = kept.wrong + other.wrong, kept.excused + other.excused
            load.points = [each for each in load.points if each is not earlier]
            point = kept
        load.points.append(point)
        self._session.save()

    def _wait_for(self, work: Coroutine[Any, Any, Answer]) -> Answer:
        """In a thread, since a notebook's own has a loop already. This one draws the progress."""
        loop = asyncio.new_event_loop()
        task = loop.create_task(work)
        gc.freeze()  # A full collection would stall every stream.
        try:
            with ThreadPoolExecutor(1) as pool:
                running = pool.submit(loop.run_until_complete, task)
                try:
                    while wait([running], _REDRAW_S).not_done:
                        self._session.tick()
                finally:
                    loop.call_soon_threadsafe(task.cancel)
            return running.result()
        finally:
            gc.unfreeze()
            loop.close()

    def require_a_measurement(self) -> None:
        points = self.result.load.points if self.result.load else []
        if all(point.within_limits is None for point in points):
            raise JidoError(
                "too few requests finished within the budget to judge any level. Raise --budget, "
                "or lower --new-tokens."
            )


def _allow_connections(users: int | None) -> None:
    """Each is an open file. Running out of those would read as the server's failure."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = (users or MAX_USERS) + _OTHER_FILES
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard % (1 << 63)), hard))
        if users and resource.getrlimit(resource.RLIMIT_NOFILE)[0] < users + _OTHER_FILES // 8:
            raise JidoError(f"{users:,} users need more open files than {hard:,}. Raise ulimit -n.")


def make_job(
    url: str | None, given: Mapping[str, Any], key: str | None, resume: PathLike | None = None
) -> LoadJob:
    options = LoadOptions.read(given)
    if resume is not None and (url or options != LoadOptions.read({})):
        raise UsageError("--resume uses the run's own settings. Leave the others out.")
    if resume is None and not url:
        raise UsageError("give the server's URL, such as http://127.0.0.1:8000.")
    settings = Settings(
        load=options.settings(read_address(url, key).base) if url else LoadSettings(),
        budget_s=options.budget,
        timeout_s=options.timeout or DEFAULT_TIMEOUT_S,
    )
    found = scan()
    result = open_result("load", settings, found, resume)
    asked = result.settings.load or LoadSettings()
    address = read_address(asked.url, key)
    own, digest = read_prompts(Path(asked.inputs)) if asked.inputs else ([], None)
    if resume is not None and digest != asked.inputs_sha256:
        raise JidoError("the prompts have changed since this run began. Start a new run.")
    asked.inputs_sha256 = digest
    if address.exposes_key:
        log.warning("the key goes to %s unencrypted. Prefer https.", address.name)
    return LoadJob(result, address, Prompts(asked, own), found)


@with_keywords(LoadOptions)
def load_test(
    url: str | None = None,
    *,
    server_key: str | None = None,
    output: PathLike | None = None,
    resume: PathLike | None = None,
    save: bool = True,
    on_progress: Callable[[Progress], None] = lambda progress: None,
    **options: Any,
) -> Result:
    """Put a server under load, as `jido load` does. Limits are in seconds, or text such as "50ms".

    The answer is `result.load`, whose `capacity` is None if no level meets the limits.
    """
    job = make_job(url, options, server_key, resume)
    result = execute(job, output, on_progress, save)
    job.require_a_measurement()
    return result
