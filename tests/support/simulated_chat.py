"""A batching server in simulated time, to try the search and the intervals thousands of times.

Like llama-server, each step takes in the new prompts and makes one token for every other request.
Its speed wanders slowly, so requests that are near in time are alike.
"""

import math
import random
from collections import deque
from dataclasses import dataclass

from jido.analysis.derive.load import derive_point
from jido.schema.load import LoadPoint, RequestLog
from jido.serving import search


@dataclass(frozen=True)
class Batching:
    slots: int = 8
    prefill_s: float = 0.25
    step_s: float = 0.015
    each_s: float = 0.008
    tokens: int = 16
    noise: float = 0.1
    memory_s: float = 3.0
    """How long a slow spell lasts."""
    errors: float = 0.0

    def moments(self, seed, users=None, rate=None):
        """Yields the time after each step, the end of the warm-up, and all requests so far."""
        chance, now, drift, warm_at = random.Random(seed), 0.0, 0.0, None
        drift = chance.gauss(0, self.noise)
        rows, running, next_due = [], [], 0.0
        lengths = [math.ceil(self.tokens * (n + 1) / users) for n in range(users or 0)]
        waiting = deque(firsts := [{"due": 0.0, "left": each} for each in lengths])

        def ask(due):
            rows.append({"due": due, "left": self.tokens})
            waiting.append(rows[-1])

        while True:
            if rate and not (waiting or running):
                now = max(now, next_due)
            while rate and next_due <= now:
                ask(next_due)
                next_due += chance.expovariate(rate)
            new = [waiting.popleft() for _ in range(min(self.slots - len(running), len(waiting)))]
            took = self.step_s + self.each_s * len(running) + self.prefill_s * len(new)
            now += took * math.exp(drift)
            kept = math.exp(-took / self.memory_s)
            drift = kept * drift + chance.gauss(0, self.noise * math.sqrt(1 - kept**2))
            for row in (running := running + new):
                row.setdefault("first", now)
                row["left"] -= 1
                if not row["left"]:
                    row["end"], row["fails"] = now, chance.random() < self.errors
                    if users:
                        ask(now)
            running = [row for row in running if row["left"]]
            if warm_at is None and all("first" in each for each in firsts) and now > 5 * bool(rate):
                warm_at = now
            yield now, warm_at, rows

    def point(self, now, warm_at, rows, **level):
        def since_due(name, otherwise=None):
            return [row[name] - row["due"] if name in row else otherwise for row in rows]

        ends = [row.get("end", now) - row["due"] for row in rows]
        outcomes = {None: "open", False: "ok", True: "stream_error"}
        log = RequestLog.model_construct(
            due_s=[row["due"] for row in rows],
            first_s=since_due("first"),
            last_s=ends,
            end_s=ends,
            outcome=[outcomes[row.get("fails")] for row in rows],
            **dict.fromkeys(("chunks", "tokens", "prompt_tokens"), [self.tokens] * len(rows)),
            **dict.fromkeys(("first_tokens", "cached_tokens"), [1] * len(rows)),
        )
        return LoadPoint(**level, from_s=warm_at, to_s=now, log=log)

    def hold(self, asked, seconds, seed, users=None, rate=None):
        for now, warm_at, rows in self.moments(seed, users, rate):
            if warm_at and now - warm_at >= seconds:
                point = self.point(now, warm_at, rows, concurrency=users, rate=rate)
                derive_point(point, asked)
                return point
        raise AssertionError

    def search(self, asked, seed):
        """The points that the real search would hold, and the time that it would take."""
        points, spent_s = [], 0.0
        while (users := search.next_users(points, asked)) is not None:
            others, ended = [each for each in points if each.concurrency != users], 0
            for now, warm_at, rows in self.moments(f"{seed} {spent_s}", users):
                if warm_at and len(rows) > 1.05 * ended:
                    ended, point = len(rows), self.point(now, warm_at, rows, concurrency=users)
                    if search.is_enough(point, others, asked, len(others) < len(points)):
                        break
            points, spent_s = [*others, point], spent_s + now
        return sorted(points, key=lambda each: each.level), spent_s

    def long_run_capacity(self, asked, most, seconds=1500):
        within = (n for n in range(most, 0, -1) if self.hold(asked, seconds, 0, n).within_limits)
        return next(within, 0)
