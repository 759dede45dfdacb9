"""What casts doubt on a load test. No message quotes the server, a prompt or an address."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from jido.analysis import load_requests as figures
from jido.schema.load import LoadPoint, LoadSettings, LoadTest, RequestLog
from jido.schema.record import Notice
from jido.wording import some

FAILURES = {
    "unreachable": "could not connect",
    "unauthorized": "had its key refused (HTTP 401 or 403)",
    "not_found": "got HTTP 404",
    "redirected": "got a redirect",
    "rate_limited": "got HTTP 429, too many requests",
    "context": "did not fit in the model's context",
    "rejected": "got an HTTP error 4xx",
    "server_error": "got an HTTP error 5xx",
    "stream_error": "got an error inside HTTP 200",
    "cut_short": "ended without a finish reason",
    "empty": "had no output",
    "malformed": "got no stream of chat chunks",
    "too_large": "got a reply beyond the limit on its size",
    "unfinished": "never finished",
}

_TEMPLATE_TOKENS, _CACHED_SHARE = 32, 0.25
"""A chat template's opening is the same for every prompt, and is cached in real use too."""
_LENGTH_SLACK = 0.1
_BUNDLED = 1.25
_LEAST_TPOT_S = 2e-5
_BEYOND_LIMIT = 1.1


def notices(load: LoadTest, asked: LoadSettings) -> Iterator[Notice]:
    found = (
        *_of_answers(load),
        *_of_points(load),
        *_of_tokens(load, asked),
        *_of_machine(load),
    )
    return (Notice(code=code, message=message) for code, message in found)


def _at(points: Sequence[LoadPoint]) -> str:
    if len(points) == 1:
        return points[0].name
    unit = "users" if points[0].concurrency else "requests a second"
    return f"{some((f'{point.level:,g}' for point in points), 5)} {unit}"


def _of_answers(load: LoadTest) -> Iterator[tuple[str, str]]:
    if bad := [point for point in load.points if point.wrong]:
        wrong, probes = sum(each.wrong for each in bad), sum(each.probes for each in bad)
        seen = f"At {_at(bad)}, {wrong:,} of {probes:,} probes that the idle server gets right "
        if load.answers == "wrong":
            advice = "The server corrupts answers under load, so those levels do not count."
            yield "wrong_answers", f"{seen}went wrong. {advice}"
        else:
            advice = "Batching can do that to a weak model. Repeat it with a larger --budget."
            yield "suspect_answers", f"{seen}went wrong. {advice}"
    elif load.answers == "unchecked":
        why = "too few probes were answered under that load"
        why = why if load.server.passes_probes else "the idle model did not repeat a code"
        yield "unchecked", f"The answers are unchecked, since {why}."


def _of_points(load: LoadTest) -> Iterator[tuple[str, str]]:
    if failing := [point for point in load.points if point.failed]:
        kinds = sum((Counter(point.failures) for point in failing), Counter[str]())
        said = "; ".join(f"{count:,} {FAILURES[kind]}" for kind, count in kinds.most_common())
        of = f"{kinds.total():,} of {sum(point.requests for point in failing):,}"
        yield (
            "failed_requests",
            f"At {_at(failing)}, {of} requests failed: {said}. They count against the limits, and "
            "the times describe only the others.",
        )
    if behind := [point for point in load.points if not point.keeps_up]:
        yield (
            "backlog",
            f"At {_at(behind)} the server fell ever further behind, so a longer run would show "
            "longer times.",
        )
    if limited := [point for point in load.points if point.client_limited]:
        lag_ms = 1e3 * max(point.client_lag_p99_s for point in limited)
        busy = min(max(point.client_cpu_share for point in limited), 1)
        yield (
            "client_limited",
            f"At {_at(limited)} the client was a limit: it ran up to {lag_ms:,.0f} ms late, and "
            f"used {busy:.0%} of a core. The server may be faster. Give jido a core of its own.",
        )
    top = load.capacity.level if load.capacity else 0
    if lower := [p for p in load.points if p.within_limits is False and p.level < top]:
        yield (
            "uneven",
            f"The limits were missed at {_at(lower)}, but held at a higher load.",
        )
    if short := [point for point in load.points if point.within_limits is None]:
        yield "budget", f"At {_at(short)} too few requests finished to judge. Raise --budget."


def _of_tokens(load: LoadTest, asked: LoadSettings) -> Iterator[tuple[str, str]]:
    logs = [figures.read_log(point.log or RequestLog()) for point in load.points]
    done = [each[each.ok] for each in logs]
    if not any(map(len, done)):
        return
    tokens, chunks, prompt, cached, tpot_s = (
        np.concatenate([getattr(each, name) for each in done])
        for name in ("tokens", "chunks", "prompt_tokens", "cached_tokens", "tpot_s")
    )
    if unknown := int(np.isnan(tokens).sum()):
        yield (
            "no_usage",
            f"The server reported no usage for {unknown:,} of {len(tokens):,} replies. Their "
            "tokens and time per token are unknown, since chunks are not tokens.",
        )
    new, given, reused = map(figures.mean, (tokens, prompt, cached))
    off = abs(tokens - asked.new_tokens) > max(1, _LENGTH_SLACK * asked.new_tokens)
    if new is not None and off.mean() > figures.MAY_MISS:
        cause = "does not heed" if load.server.fixes_lengths else "fails with"
        yield (
            "output_length",
            f"The replies had {new:,.0f} tokens on average, where {asked.new_tokens:,} were asked "
            f"for. The server {cause} ignore_eos, or its context is too short for them.",
        )
    wanted = asked.prompt_tokens
    if given and wanted and abs(given - wanted) > max(4, _LENGTH_SLACK * wanted):
        cause = "Its chat template may be longer than that." if given > wanted else ""
        yield (
            "prompt_length",
            f"The server counted {given:,.0f} tokens in a prompt, where {wanted:,} were asked "
            f"for. {cause or 'It may cut long prompts short.'}",
        )
    unasked = (reused or 0) - asked.prefix_tokens
    if reused and given and unasked > max(_TEMPLATE_TOKENS, _CACHED_SHARE * given):
        yield (
            "prefix_cache",
            f"The server took {reused:,.0f} of a prompt's {given:,.0f} tokens from its cache. "
            "Prompts that it has not seen will wait longer for their first token.",
        )
    at_once = ((chunks == 1) & (tokens > 1)) | (tpot_s < _LEAST_TPOT_S)
    if at_once.mean() > 0.5:
        yield (
            "not_streamed",
            "Each reply arrived all at once, so the first token's time is the whole reply's. A "
            "proxy may be buffering the stream.",
        )
    elif new and (bundle := new / max(chunks.mean(), 1)) > _BUNDLED and not asked.inputs:
        yield (
            "bundled_tokens",
            f"A chunk held {bundle:.1f} tokens on average, as with speculative decoding, whose "
            "gain depends on the text. Give your own prompts with --inputs.",
        )


def one_user_tokens_per_s(load: LoadTest) -> float | None:
    """From the point of one user if there is one, and else from the idle server's few requests."""
    alone = (point.tpot_p50_s for point in load.points if point.concurrency == 1)
    tpot_s = next(alone, None) or load.server.idle_tpot_s
    return 1 / tpot_s if tpot_s and tpot_s >= _LEAST_TPOT_S else None


def _of_machine(load: LoadTest) -> Iterator[tuple[str, str]]:
    if not load.server.is_local:
        yield (
            "other_host",
            "The server is on another host. The times include the network, and say nothing of the "
            "machine that sent the requests.",
        )
    elif (expected := load.expected) and (rate := one_user_tokens_per_s(load)):
        seen, limit = f"One user got {rate:.3g} tokens/s", expected.limit_tokens_per_s
        if limit and rate > _BEYOND_LIMIT * limit:
            yield (
                "above_ceiling",
                f"{seen}, and the memory allows {limit:.3g}. The server speculates, runs "
                "elsewhere, or has a smaller model than --model names.",
            )
        elif rate < expected.range[0]:
            yield (
                "below_estimate",
                f"{seen}, where at least {expected.range[0]:.3g} were expected. Check the server's "
                "build, threads and offloading against jido recommend.",
            )
