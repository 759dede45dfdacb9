"""Ten ways in which load tests go wrong, and wrong answers, each planted in a scripted server.

Each function raises AssertionError unless jido corrects or flags its trap. What they hold times to
is far from both the right value and the trap's, or is the server's own record.
"""

import os
import signal
import subprocess
import time
from statistics import median

import jido
from tests.support.chat_servers import chats_seen, scripted
from tests.support.rigs import JIDO

BRIEF = {"concurrency": 4, "new_tokens": 16, "prompt_tokens": 64, "budget": "2.5s", "save": False}


def run(options=None, **script):
    with scripted(**script) as url:
        load = jido.load_test(url, **BRIEF | (options or {})).load
        return load, chats_seen(url)


def codes(load):
    """But for the one that a busy machine rightly causes."""
    return {each.code for each in load.notices} - {"client_limited"}


def prefix_cache():
    with scripted(cache=True) as url:
        jido.load_test(url, **BRIEF | {"budget": "1.5s"})
        again = jido.load_test(url, **BRIEF | {"budget": "1.5s"}).load
    assert again.points[0].cached_tokens < 2
    assert codes(run(always_cached=0.9)[0]) == {"prefix_cache"}


def errors_inside_200():
    for fault, kind in {"error": "stream_error", "no_end": "cut_short"}.items():
        load, _ = run({"max_ttft": "30s"}, fault=fault, every=3, from_open=2)
        point = load.points[0]
        assert (load.capacity, set(point.failures)) == (None, {kind})
        assert 0.2 < point.failed / point.requests < 0.5
        assert "failed_requests" in codes(load)


def slow_client(folder):
    """Its process is stopped two thirds of the time."""
    with scripted() as url:
        command = [*JIDO, "load", url, "--concurrency=4", "--new-tokens=16", "--budget=5s", "-q"]
        with subprocess.Popen([*command, "-o", folder / "slow.json"]) as client:
            while client.poll() is None:
                time.sleep(0.1)
                if len(chats_seen(url)) > 12 and client.poll() is None:
                    os.kill(client.pid, signal.SIGSTOP)
                    time.sleep(0.3)
                    os.kill(client.pid, signal.SIGCONT)
    assert "client_limited" in {each.code for each in jido.load(folder / "slow.json").load.notices}


def reasoning():
    for name in ("reasoning", "reasoning_content"):
        load, _ = run({"budget": "4s"}, reasoning=name, tpot_s=0.02)
        # Were it missed, the first token would come after 180 ms.
        assert load.points[0].ttft_p50_s < 0.1
        assert 0.015 < load.points[0].tpot_p50_s < 0.025


def ramp_and_drain():
    load, _ = run({"concurrency": 16, "budget": "5s"}, ttft_s=0.1, tpot_s=0.03)
    point = load.points[0]
    steady = 16 * 16 / (point.ttft_p50_s + 15 * point.tpot_p50_s)
    assert 0.9 < point.tokens_per_s / steady < 1.05


def coordinated_omission():
    """A client that waited for each reply would see the stall once, and the queue never."""
    load, _ = run({"concurrency": None, "rate": 40, "budget": "5s"}, stall_s=1.5, slots=4)
    assert load.points[0].ttft_p99_s > 1.2
    load, _ = run({"concurrency": None, "rate": 60, "max_ttft": "60s", "budget": "5s"}, slots=1)
    assert (load.capacity, load.points[0].keeps_up) == (None, False)


def chunks_are_not_tokens():
    load, _ = run({"budget": "3s"}, ttft_s=0.1, bundle=2, first_bundle=8, tpot_s=0.02)
    point = load.points[0]
    assert point.new_tokens == 16
    assert point.ttft_p50_s >= 0.1  # The empty first chunk comes at once.
    # By chunks it would be 40 ms, and without regard to the first chunk 11 ms.
    assert 0.016 < point.tpot_p50_s < 0.025
    load, _ = run(usage=False)
    assert (load.points[0].tokens_per_s, load.points[0].tpot_p50_s) == (None, None)
    assert codes(load) == {"no_usage"}


def ignore_eos():
    load, _ = run(stops_at=9)
    assert (load.points[0].new_tokens, codes(load)) == (9, {"output_length"})
    load, seen = run({"budget": "4s"}, fault="harmony")
    assert not load.points[0].failed
    assert not load.server.fixes_lengths
    assert "ignore_eos" not in seen[-1]["body"]


def warm_up():
    load, seen = run({"concurrency": 8, "budget": "6s"}, cold_requests=4, cold_batches_s=0.6)
    point = load.points[0]
    counted = sorted(
        first
        for due, first in zip(point.log.due_s, point.log.first_s, strict=True)
        if due >= point.from_s and first
    )
    assert point.from_s > 0.25
    assert counted[int(0.95 * len(counted))] < 0.12  # A cold one takes 160 ms.
    load, seen = run({"concurrency": 8, "budget": "4s"}, tpot_s=0.02)
    ends = sorted(each["last"] for each in seen if "last" in each)[-17:-1]
    # Eight users who ended together would leave seven gaps in eight empty.
    assert median(b - a for a, b in zip(ends, ends[1:], strict=False)) > 0.015  # noqa: RUF007


def random_tokens():
    load, seen = run(bundle=4)
    assert codes(load) == {"bundled_tokens"}
    assert max(each["body"]["messages"][0]["content"].count(". The ") for each in seen) >= 3


def wrong_answers():
    load, _ = run({"concurrency": [1, 8], "budget": "5s"}, fault="garble", every=2, from_open=4)
    assert (load.answers, codes(load)) == ("wrong", {"wrong_answers"})
    assert load.capacity.concurrency == 1


TRAPS = [
    *(prefix_cache, errors_inside_200, slow_client, reasoning, ramp_and_drain),
    *(coordinated_omission, chunks_are_not_tokens, ignore_eos, warm_up, random_tokens),
    wrong_answers,
]


def spring(trap, folder):
    trap(*[folder] * trap.__code__.co_argcount)
