"""Time several streams of calls at once, as a server with that many workers makes them."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

from jido.timing.blocks import Block, collector_paused, waited_s


class Streams:
    """Each keeps one thread, since an engine's own threads belong to the one that calls it."""

    def __init__(self, enters: Sequence[Callable[[], object]]) -> None:
        self._threads = [ThreadPoolExecutor(1, initializer=enter) for enter in enters]

    def close(self) -> None:
        for thread in self._threads:
            thread.shutdown()

    def time_block(
        self, launches: Sequence[Callable[[], object]], samples: int, settle_s: float
    ) -> Block:
        """`samples` calls of each stream, timed only while all the streams are busy.

        A sample runs from the end of one call to the end of the next, so it includes any wait for
        the interpreter, and the streams' throughput follows from the samples' mean.
        """
        settled: set[int] = set()
        finished: set[int] = set()
        failed, everyone = threading.Event(), len(launches)

        def run(number: int) -> list[float]:
            launch, taken = launches[number], list[float]()
            try:
                began_s = last_s = perf_counter()
                while len(finished) < everyone and not failed.is_set():
                    counts = number in settled and len(started) == everyone
                    started.add(number)
                    launch()
                    now_s = perf_counter()
                    if counts and len(taken) < samples:
                        taken.append(now_s - last_s)
                    if now_s - began_s >= settle_s:
                        settled.add(number)
                    if len(taken) == samples:
                        finished.add(number)
                    last_s = now_s
            except BaseException:
                failed.set()
                raise
            return taken

        started: set[int] = set()
        with collector_paused():
            before = waited_s()
            running = [thread.submit(run, n) for n, thread in enumerate(self._threads)]
            samples_s = [sample for each in running for sample in each.result()]
            after = waited_s()
        return Block(samples_s, None if before is None or after is None else max(after - before, 0))
