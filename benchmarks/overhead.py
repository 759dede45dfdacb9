"""jido's time over the best plain loop's, for each CPU backend, mode and operation.

    .venv/bin/python benchmarks/overhead.py [BACKEND[:MODE] ...]

Each figure is the median of alternating pairs of blocks, and should be at most 1.05. The whole
table takes about ten minutes. Run nothing else meanwhile.
"""

import argparse
import os
import signal
import statistics
import subprocess
import sys
from contextlib import contextmanager

import hand_loops

from jido.backends import BUILT_IN, NO_TELEMETRY, THREAD_VARIABLES
from jido.hardware.cpu import read_cpu
from jido.hardware.host import LiveHost
from jido.harness.implementation import Implementation
from jido.harness.pool import Pool
from jido.harness.process import Failure
from jido.harness.reference import Workload
from jido.harness.sampler import Sampler
from jido.ops import OPERATIONS, Problem
from jido.timing.blocks import Block
from jido.wire import Message
from jido.worker.buffers import HOST

LIMIT_S = 300
ROWS = [
    (backend.name, mode)
    for backend in BUILT_IN.values()
    if backend.adapter and "cpu" in backend.devices
    for mode in backend.modes
]


def jido_sampler(worker, workload):
    """Prepare, check and warm one case. All the worker's requests are here."""

    def ask(kind, **fields):
        return worker.ask(Message(kind, fields), LIMIT_S)

    def time_block(process, samples, calls, settle_s):
        fields = ask("time_block", samples=samples, calls=calls, settle_s=settle_s).fields
        return Block(fields["samples_s"], fields["waited_s"])

    ask("release")
    worker.ask(workload.preparing(), LIMIT_S)
    if fault := workload.judge(0, HOST, ask("call").fields["outputs"]).fault:
        raise SystemExit(f"{workload.problem.op.name} is wrong: {fault}")
    return Sampler(
        time_block, ask("warm_until_steady", limit_s=0.1).fields["per_call_s"], 1, LIMIT_S
    )


@contextmanager
def plain_loops(backend, mode, threads):
    """Yields a function that times a case. Between blocks the process is suspended, like jido's."""
    command = [sys.executable, hand_loops.__file__, backend, mode]
    variables = {
        **os.environ,
        **NO_TELEMETRY,
        **dict.fromkeys(THREAD_VARIABLES, str(threads)),
        "TF_CPP_MIN_LOG_LEVEL": "3",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(command, env=variables, **pipes) as process:

        def loop_s(op, shape):
            process.send_signal(signal.SIGCONT)
            print(op, shape, file=process.stdin)
            seconds = float(process.stdout.readline())
            process.send_signal(signal.SIGSTOP)
            return seconds

        try:
            yield loop_s
        finally:
            process.kill()


def cell(pool, worker, loop_s, op, shape, pairs):
    name, _, form = op.partition(":")
    dtype, backward = "int8" if form == "int8" else "fp32", form == "backward"
    problem = Problem(OPERATIONS[name], tuple(map(int, shape.split("x"))), dtype, {}, backward)
    workload = Workload(pool.references, problem)
    try:
        sampler = jido_sampler(worker, workload)
    except Failure as failure:
        if failure.status != "unsupported":
            raise
        return ""
    workload.release()
    times = [
        (loop_s(op, shape), statistics.median(sampler.take(number).samples_s))
        for number in range(pairs)
    ]
    ratio = statistics.median(ours / plain for plain, ours in times)
    return f"{ratio:.2f} ({statistics.median(plain for plain, _ in times) * 1e3:.2f} ms)"


def has(backend, op):
    if op.endswith(":backward"):
        return BUILT_IN[backend].differentiates
    return not (op.endswith(":int8") and backend == "llama.cpp")


def show(name, cells):
    print(f"{name:21}", *(f"{each:>16}" for each in cells), flush=True)


def main():
    cpu = read_cpu(LiveHost())
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", metavar="BACKEND[:MODE]")
    parser.add_argument("--ops", help="Some of them, with commas.")
    parser.add_argument("--pairs", type=int, default=21)
    parser.add_argument("--threads", type=int, default=cpu.usable_cores)
    asked = parser.parse_args()
    names = {row: {row[0], ":".join(row)} for row in ROWS}
    if unknown := set(asked.rows).difference(*names.values()):
        parser.error(f"{unknown.pop()} is not one of {', '.join(map(':'.join, ROWS))}")
    cases = [each for each in hand_loops.CASES if not asked.ops or each[0] in asked.ops.split(",")]
    show("ratio (plain loop)", (op for op, _ in cases))
    show("", (shape for _, shape in cases))
    for backend, mode in ROWS:
        if asked.rows and not names[backend, mode].intersection(asked.rows):
            continue
        with Pool(cpu, LIMIT_S) as pool, plain_loops(backend, mode, asked.threads) as loop_s:
            pool.use_threads(asked.threads)
            worker = pool.worker(Implementation(backend, backend, variant=mode))
            cells = [
                cell(pool, worker, loop_s, op, shape, asked.pairs) if has(backend, op) else ""
                for op, shape in cases
            ]
        show(f"{backend}:{mode}", cells)


if __name__ == "__main__":
    main()
