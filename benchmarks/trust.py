"""How far jido's numbers can be trusted, beside other timers in the same run.

    .venv/bin/python benchmarks/trust.py [TEST ...]
    .venv/bin/python benchmarks/trust.py stored A.json B.json ...

With no names it runs every test, which takes about an hour. Run nothing else meanwhile.
The variable TRIALS lowers the 50 trials of `itself` and `planted`.
Given saved runs of the same code, `stored` compares those, and measures nothing.
"""

import itertools
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections import Counter, defaultdict
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import peers
from scipy.stats import ttest_ind
from speed import FIVE, watched

import jido
from jido.analysis.stats import summarize

KERNELS = Path(__file__).with_name("paired_kernels.py")
MATMUL = {"shape": "512x512x512", "dtype": "fp32", "backend": "none", "save": False}
TRIALS = int(os.environ.get("TRIALS", "50"))
# The slower a timer, the fewer its trials: every n-th of jido's.
PEER_EVERY = {"100 + 100": 2, "torch.utils.benchmark": 10, "pyperf": 10}


def share(flags):
    flags = list(flags)
    return f"{sum(flags)} of {len(flags)}"


def flagged(case):
    return any(warning.code in ("contended", "drift") for warning in case.warnings)


def harness():
    """What jido adds to a call of about a microsecond, beyond timeit."""
    values = list(range(200))

    def call():
        return sum(values)

    pairs = [
        (
            statistics.median(timeit.repeat(call, number=1000, repeat=200)) / 1000,
            jido.measure(call, budget=0.2),
        )
        for _ in range(15)
    ]
    extra = statistics.median(case.timing.median_s - plain for plain, case in pairs)
    call_s = statistics.median(plain for plain, _ in pairs)
    print(f"  timeit {call_s * 1e6:.2f} us; jido adds {extra * 1e6:.3f} us")


def _paired_trials(second):
    """Per timer: each trial's ratio, whether its interval covered 1, and its verdict."""
    found = defaultdict(list)
    for trial in range(TRIALS):
        result = jido.run(kernel=[f"a={KERNELS}:plain", f"b={KERNELS}:{second}"], **MATMUL)
        speedup = result.results[1].speedup
        found["jido"].append(
            (1 / speedup.ratio, speedup.ci95[0] <= 1 <= speedup.ci95[1], speedup.verdict)
        )
        for timer in (timer for timer, every in PEER_EVERY.items() if trial % every == 0):
            (a, a_values), (b, b_values) = peers.ask(timer, "plain"), peers.ask(timer, second)
            # The peers get jido's rule: significant, here by a t-test, and beyond 5%.
            covers = ttest_ind(a_values, b_values, equal_var=False).pvalue > 0.05
            changed = not covers and abs(math.log(b / a)) > math.log(1.05)
            found[timer].append(
                (b / a, covers, ("slower" if b > a else "faster") if changed else "")
            )
    return found


def itself():
    """One kernel against itself."""
    for timer, trials in _paired_trials("plain").items():
        print(
            f"  {timer:22} within 3%: {share(abs(r - 1) <= 0.03 for r, _, _ in trials)};"
            f" covers 1: {share(c for _, c, _ in trials)};"
            f" false verdicts: {share(v in ('faster', 'slower') for _, _, v in trials)}"
        )


def planted():
    """A planted slowdown of 10%."""
    for timer, trials in _paired_trials("slower_by_10").items():
        print(f"  {timer:22} caught: {share(v == 'slower' for _, _, v in trials)}")


@contextmanager
def _neighbour(rest_s):
    script = (
        "import random, time\n"
        "while True:\n"
        f"    time.sleep({rest_s} * random.uniform(0.5, 1.5))\n"
        "    end = time.monotonic() + random.uniform(0.7, 1.3)\n"
        "    while time.monotonic() < end: pass\n"
    )
    with subprocess.Popen([sys.executable, "-c", script]) as process:
        try:
            time.sleep(rest_s)
            yield
        finally:
            process.kill()


def _one_figure(timer):
    if timer != "jido":
        return peers.ask(timer, "plain")[0], False
    (case,) = jido.run(kernel=f"{KERNELS}:plain", **MATMUL).results
    return case.timing.median_s, flagged(case)


def bursts():
    """A neighbour that burns a core for about a second, then rests as long."""
    quiet_s, busy = defaultdict(list), defaultdict(list)
    for trial in range(20):
        for timer, every in {"jido": 1, **PEER_EVERY}.items():
            if trial % min(every, 5) == 0:
                quiet_s[timer].append(_one_figure(timer)[0])
                with _neighbour(rest_s=1):
                    busy[timer].append(_one_figure(timer))
    for timer, trials in busy.items():
        truth = statistics.median(quiet_s[timer])
        good = share(abs(value / truth - 1) <= 0.1 or flag for value, flag in trials)
        control = share(abs(value / truth - 1) <= 0.1 for value in quiet_s[timer])
        print(
            f"  {timer:22} within 10% or flagged: {good}; flagged: {share(f for _, f in trials)};"
            f" within 10% with no neighbour: {control}"
        )


def constant():
    """A neighbour that never stops."""
    with _neighbour(rest_s=0):
        cases = [case for _ in range(3) for case in jido.run(**{**MATMUL, "backend": None}).results]
    print(f"  flagged: {share(map(flagged, cases))}")


@cache
def _default_runs():
    return [jido.run(backend=FIVE, save=False) for _ in range(3)]


def quiet():
    """Rows flagged contended or drift in three default runs."""
    for backend in FIVE.split(","):
        cases = [
            c for run in _default_runs() for c in run.results if c.timing and c.backend == backend
        ]
        print(f"  {backend:12} flagged: {share(map(flagged, cases))}")


def _with_slower(run, backend):
    """A copy in which that backend's samples took 15% longer."""
    run = run.model_copy(deep=True)
    for case in (c for c in run.results if c.timing and c.backend == backend):
        for entry in case.timing.rounds:
            entry.samples_s = [1.15 * sample for sample in entry.samples_s]
        kept = {"method", "interleaved", "calls_per_sample", "yardstick_gflops", "span_s"}
        case.timing = summarize(case.timing.rounds, **case.timing.model_dump(include=kept))
    return run


def _native(a, b):
    emulated = {case.case_id for case in a.results if case.emulated}
    return [case for case in jido.compare(a, b).cases if case.case_id not in emulated]


def _saved_runs(runs):
    pairs = list(itertools.permutations(runs, 2))
    backends = {case.backend for case in runs[0].results}
    cases = [case for pair in itertools.combinations(runs, 2) for case in _native(*pair)]
    slowed = [
        case
        for (a, b), backend in itertools.product(pairs, backends)
        for case in _native(a, _with_slower(b, backend))
        if case.backend == backend
    ]
    timed = [case for run in runs for case in run.results if case.timing and not case.emulated]
    print(
        f"  native cases flagged: {share(map(flagged, timed))};"
        f" unchanged: {dict(Counter(case.verdict for case in cases))};"
        f" median change: {statistics.median(abs(math.log(c.ratio)) for c in cases):.1%};"
        f" covers 1: {share(c.ci95[0] <= 1 <= c.ci95[1] for c in cases if c.ci95)};"
        f" false verdicts: {share(c.verdict in ('faster', 'slower') for c in cases)};"
        f" planted and caught: {share(case.verdict == 'slower' for case in slowed)}"
    )
    for why, count in Counter(case.why for case in slowed if case.why).most_common():
        print(f"    missed {count}: {why}")


def stored(*paths):
    """Saved runs of the same code, and the same with a planted slowdown of 15%."""
    _saved_runs(list(map(jido.load, paths)) or _default_runs())
    if paths:
        return
    verdicts = defaultdict(Counter)
    for _ in range(8):
        runs = []
        for factor in ("1", "1", "1.15"):
            os.environ["PLANTED_FACTOR"] = factor
            shapes = "256x256x256,512x512x512,1024x1024x1024"
            runs.append(jido.run(kernel=f"{KERNELS}:planted", **{**MATMUL, "shape": shapes}))
        for name, run in (("one kernel, unchanged", runs[1]), ("one kernel, 15% slower", runs[2])):
            verdicts[name].update(case.verdict for case in jido.compare(runs[0], run).cases)
    for name, counts in verdicts.items():
        print(f"  {name}: {dict(counts)}")


def fixed():
    """The default run against --warmup 100 --iterations 100."""
    defaults = _default_runs()[-2:]
    fixeds = [jido.run(backend=FIVE, save=False, warmup=100, iterations=100) for _ in range(2)]
    ratios = [
        {c.case_id: c.speedup.ratio for c in run.results if c.speedup and c.backend != "pytorch"}
        for run in (*defaults, *fixeds)
    ]
    common = set.intersection(*map(set, ratios))
    for name, runs, (a, b) in (("default", defaults, ratios[:2]), ("fixed", fixeds, ratios[2:])):
        changes = np.percentile([abs(math.log(a[key] / b[key])) for key in common], [50, 90])
        timed = [sum(bool(case.timing) for case in run.results) for run in runs]
        print(
            f"  {name:8} {[round(run.duration_s) for run in runs]} s for {timed} cases; change in"
            f" {len(common)} ratios between two runs: median {changes[0]:.1%}, p90 {changes[1]:.1%}"
        )


def sweep():
    """2,000 small cases against 200."""
    with tempfile.TemporaryDirectory() as folder:
        for rule, last in itertools.product(([], ["--iterations=24"]), (200, 2000)):
            options = ["--shape=8x8x8", f"--sweep=m=1..{last}+1", "--dtype=fp32", "--backend=numpy"]
            options += [*rule, "--quiet", "-o", f"{folder}/a.json"]
            seconds, peak = watched("run", *options, children=False)
            print(f"  {last:5} cases {rule or ''}: {seconds:.0f} s, parent {peak / 1e6:.0f} MB")


TESTS = (harness, itself, planted, bursts, constant, quiet, stored, fixed, sweep)

if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    by_name = {test.__name__: test for test in TESTS}
    files = [word for word in sys.argv[1:] if word not in by_name]
    if files and ("stored" not in sys.argv or len(files) < 2):
        sys.exit(f"Name tests ({', '.join(by_name)}), or give stored two or more saved runs.")
    for test in [by_name[name] for name in sys.argv[1:] if name in by_name] or TESTS:
        print(f"{test.__name__}: {test.__doc__}")
        test(*(files if test is stored else ()))
