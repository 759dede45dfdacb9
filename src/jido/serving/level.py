"""Hold a server at one level of load until enough is known, and record every request."""

import asyncio
import math
import random
from collections.abc import Callable, Coroutine
from itertools import count
from statistics import median
from time import perf_counter, thread_time
from typing import Any

import numpy as np

from jido.schema.load import MAX_REQUESTS, MAX_USERS, LoadPoint, LoadSettings, RequestLog
from jido.serving.chat import Chat, ChatReply
from jido.serving.idle import LEAST_PATIENCE_S, IdlePace
from jido.serving.prompts import Ask, Prompts

Enough = Callable[[LoadPoint], bool]

_TICK_S, _LOOK_S = 0.005, 0.05
_LEAST_WARM_UP_S = 0.25
_START_GAP_S = 0.001
_LONGEST_PAUSE_S = 1.0
_PROBE_EVERY = 5
_LEAST_BARE_PROBES, _BARE_PROBE_SHARE = 2, 0.1
_MOST_UNREACHABLE = 3
_COLD = 1.5


class LevelRun:
    """Users or arrivals, a watch on the requests under way, and a watch on this process itself.

    Nothing is drained. The load is full until the end, and what is then under way is cancelled.
    """

    def __init__(
        self,
        point: LoadPoint,
        chat: Chat,
        prompts: Prompts,
        asked: LoadSettings,
        pace: IdlePace,
        probing: bool,
        timeout_s: float,
    ) -> None:
        self.point, self._chat, self._prompts, self._asked = point, chat, prompts, asked
        self._pace, self._probing, self._timeout_s = pace, probing, timeout_s
        self.missed_probes: list[Ask] = []
        self.longest_s = pace.longest_s
        self._ended: list[tuple[Any, ...]] = []
        self._open: dict[ChatReply, asyncio.Future[None]] = {}
        self._tasks: set[asyncio.Future[None]] = set()
        self._firsts: list[ChatReply] = []
        self._numbers, self._lags_s = count(), list[float]()
        self._began = self._heard = self._overtaken = 0.0
        self._from: float | None = None
        self._is_timed = False
        self._unreachable, self._fault = 0, list[BaseException]()

    async def run(self, enough: Enough | None, deadline: float, probing_ends: float) -> None:
        async with self._chat:
            self._began = self._heard = perf_counter()
            self._start(self._watch_lag())
            for number in range(self.point.concurrency or 0):
                self._start(self._user(number))
            if self.point.rate:
                self._start(self._arrivals(self.point.rate))
            try:
                await self._supervise(enough, deadline)
                room = self._pace.probe_tokens
                if self._probing and room and self._may_be_the_answer(deadline):
                    await self._probe_afterwards(room, probing_ends)
            finally:
                for task in (tasks := [*self._tasks, *self._open.values()]):
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    def _start(self, work: Coroutine[Any, Any, Any]) -> None:
        self._tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self._finished)

    def _finished(self, task: "asyncio.Future[None]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._fault.append(error)

    async def _user(self, number: int) -> None:
        """The first requests start in turn and differ in length, so that they end evenly apart.

        In a server that batches, users who once end together stay together.
        """
        users, pace = self.point.concurrency or 1, self._pace
        spread_s = max(pace.ttft_s, pace.latency_s / 2, users * _START_GAP_S)
        await asyncio.sleep(spread_s * number / users)
        by_length = (pace.latency_s - spread_s) / max(pace.latency_s - pace.ttft_s, 1e-9)
        share = 1 - max(by_length, 0) * (1 - (number + 1) / users)
        first = self._prompts.ordinary(math.ceil(self._asked.new_tokens * share))
        self._firsts.append(reply := ChatReply(first, perf_counter()))
        await self._send(reply, recorded=False)
        while True:
            await self._send(ChatReply(self._next(), perf_counter()))

    async def _arrivals(self, rate: float) -> None:
        """Each is timed from when it was due, however late it could be sent."""
        due = self._began
        while True:
            await asyncio.sleep(due - perf_counter())
            self._start(self._send(ChatReply(self._next(), due)))
            due += random.expovariate(rate)

    def _next(self) -> Ask:
        if room := self._pace.probe_tokens:
            probing = sum(not x.ask.typical for x in self._open) if self._is_timed else math.inf
            probes = 2 * probing <= len(self._open)
        else:
            probes = self._probing and next(self._numbers) % _PROBE_EVERY == 1
        return self._prompts.probe(room) if probes else self._prompts.ordinary()

    def _may_be_the_answer(self, deadline: float) -> bool:
        """A search with limits comes back to a level that it only glanced at, if it needs it."""
        if self._unreachable:
            return False
        if not (self._asked.searches and self._asked.has_limits):
            return True
        is_last_visit = self.point.decided or perf_counter() >= deadline
        return is_last_visit and self.point.within_limits is not False

    async def _probe_afterwards(self, room: int, until: float) -> None:
        """Bare probes are not the work that was asked for, so they would change the figures.

        They take the place of up to half of the requests once the timing has ended.
        """
        self._is_timed, length = True, max(room / self._asked.new_tokens, 1)
        until = min(until, perf_counter() + max(4 * length * self.longest_s, LEAST_PATIENCE_S))
        wanted = max(_LEAST_BARE_PROBES, _BARE_PROBE_SHARE * len(self._ended))
        while self.point.probes < wanted and perf_counter() < until:
            await asyncio.sleep(_LOOK_S)

    async def _send(self, reply: ChatReply, recorded: bool = True) -> None:
        self._open[reply] = sending = asyncio.ensure_future(self._chat.send(reply))
        await asyncio.wait([sending])
        del self._open[reply]
        if not sending.cancelled():
            sending.result()
        self._unreachable = (self._unreachable + 1) * (reply.outcome == "unreachable")
        if reply.outcome == "ok":
            self._heard = reply.end or self._heard
            self.longest_s = max(self.longest_s, self._heard - reply.due)
            self._overtaken = max(self._overtaken, reply.due)
            if reply.ask.code:
                self.point.probes += 1
                self.missed_probes += [] if reply.is_right else [reply.ask]
        # A user who is refused at once would else ask thousands of times for each real request.
        pause_s = 0.0
        if reply.outcome != "ok" and self.point.concurrency:
            spent_s = perf_counter() - reply.due
            pause_s = max(min(self._pace.latency_s, _LONGEST_PAUSE_S) - spent_s, 0)
        if recorded:
            self._ended.append(self._row(reply, perf_counter() + pause_s))
        if pause_s:
            await asyncio.sleep(pause_s)

    def _row(self, reply: ChatReply, end: float) -> tuple[Any, ...]:
        """In the order of `RequestLog`."""
        times = (at and round(max(at - reply.due, 0), 6) for at in (reply.first, reply.last, end))
        counts = reply.tokens, reply.first_tokens, reply.prompt_tokens, reply.cached_tokens
        return round(reply.due - self._began, 6), *times, reply.outcome, reply.chunks, *counts

    async def _watch_lag(self) -> None:
        while True:
            wanted = perf_counter() + _TICK_S
            await asyncio.sleep(_TICK_S)
            if self._from is not None:
                self._lags_s.append(max(perf_counter() - wanted, 0))

    async def _supervise(self, enough: Enough | None, deadline: float) -> None:
        cpu_s, looked_at, looked_s, done = thread_time(), 0, 0.0, False
        while True:
            await asyncio.sleep(_LOOK_S)
            if self._fault:
                raise self._fault[0]
            now = perf_counter()
            suspects = self._give_up_on_hung(now)
            if self._from is None and self._is_warm(now, deadline):
                self._from, cpu_s = now, thread_time()
            gone = self._unreachable >= max(_MOST_UNREACHABLE, self.point.concurrency or 0)
            full = len(self._open) > MAX_USERS or len(self._ended) >= MAX_REQUESTS
            if now >= deadline or gone or full or (done and not suspects):
                break
            # Looking takes time from the streams, so it gets rarer as the requests add up.
            grown = len(self._ended) > 1.1 * looked_at
            if enough and self._from and (grown or now - looked_s > max(1, looked_at / 500)):
                looked_at, looked_s = len(self._ended), now
                self._record(now)
                done = done or enough(self.point)
                if done and not suspects:
                    break
        for reply in suspects:
            reply.fail("unfinished")
        busy = (
            (thread_time() - cpu_s) / (now - self._from) if self._from and now > self._from else 0
        )
        self._record(now)
        self.point.client_cpu_share = round(busy, 3)
        if self._lags_s:  # By time, since one long stall is one sample but delays many chunks.
            lags_s = np.sort(self._lags_s)
            time_s = np.cumsum(lags_s + _TICK_S)
            lag_s = lags_s[np.searchsorted(time_s, 0.99 * time_s[-1])]
            self.point.client_lag_p99_s = round(float(lag_s), 6)

    def _is_warm(self, now: float, deadline: float) -> bool:
        """Every user's first request has been taken in, or arrivals have had time to pile up."""
        if self.point.rate:
            oldest_s = now - min((each.due for each in self._open), default=now)
            wanted_s = 2 * max(self.longest_s, oldest_s, _LEAST_WARM_UP_S)
            return now - self._began >= min(wanted_s, (deadline - self._began) / 3)
        if len(self._firsts) < (self.point.concurrency or 0):
            return False
        waiting = any(each.first is None and each.outcome == "open" for each in self._firsts)
        return not waiting and now - self._began >= _LEAST_WARM_UP_S

    def _give_up_on_hung(self, now: float) -> list[ChatReply]:
        """Returns those that may be hung, which the level waits for.

        A request is hung if far later ones have come and gone, or if the server has sent nothing
        for longer than it would need to serve all that are open one after the other.
        """
        self._heard = max([self._heard, *(each.last or 0 for each in self._open)])
        serial_s = max(len(self._open) * self._pace.longest_s, self.longest_s)
        patience_s = max(2 * serial_s, LEAST_PATIENCE_S)
        passed = self._overtaken - max(4 * self.longest_s, 1)
        suspects = []
        for reply, sending in self._open.items():
            if reply.outcome != "open":
                continue
            silent = now - max(self._heard, reply.due) > patience_s
            if silent or reply.due < passed or now - reply.due > self._timeout_s:
                reply.fail("unfinished")
                sending.cancel()
            elif reply.due < self._overtaken - max(2 * self.longest_s, 0.25):
                suspects.append(reply)
        return suspects

    def _record(self, now: float) -> None:
        firsts = set(self._firsts)
        under_way = (x for x in self._open if x not in firsts)
        rows = sorted([*self._ended, *(self._row(x, now) for x in under_way)], key=lambda r: r[0])
        columns = zip(RequestLog.model_fields, map(list, zip(*rows, strict=True)), strict=False)
        self.point.log = RequestLog.model_construct(None, **dict(columns))
        self.point.to_s = round(now - self._began, 6)
        from_s = round((self._from or now) - self._began, 6)
        self.point.from_s = _past_the_cold(rows, from_s)


def _past_the_cold(rows: list[tuple[Any, ...]], from_s: float) -> float:
    """A server may be slow at a new load, while it compiles for that batch. That is warm-up too.

    Up to half of the requests go, if they lead and are far slower than nearly all later ones.
    """
    times = [
        (due, end) for due, _, _, end, outcome, *_ in rows if outcome == "ok" and due >= from_s
    ]
    if len(times) < 8:
        return from_s
    later = sorted(end for _, end in times[len(times) // 2 :])
    usual_s = later[int(0.9 * len(later))]
    step = max(len(times) // 16, 1)
    for at in range(0, len(times) // 2, step):
        if median(end for _, end in times[at : at + step]) <= _COLD * usual_s:
            break
        from_s = times[at + step][0]
    return from_s
