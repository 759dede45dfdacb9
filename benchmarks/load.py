"""Hold `jido load` to its targets.

    python benchmarks/load.py [PART...] [--gguf FILE] [--guidellm PROGRAM]

capacity, guidellm, accuracy and client need a quiet machine with two cores. traps and alarms
tolerate some noise, and coverage and search are simulated.
"""

import argparse
import asyncio
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

import jido
from jido.report.documents.load import sentence
from jido.schema.load import LoadSettings
from jido.serving.address import read_address
from jido.serving.chat import Chat, ChatReply
from jido.serving.prompts import Prompts
from jido.serving.search import bracket
from tests.support import load_traps
from tests.support.chat_servers import chats_seen, llama_server, scripted, smol_q8
from tests.support.rigs import JIDO
from tests.support.simulated_chat import Batching

TRIALS = 10


def show(what, figure, target, met):
    print(f"{what}: {figure} (target: {target}) {'ok' if met else 'MISSED'}", flush=True)


def near(found, truth):
    return abs(found - truth) <= max(1, 0.1 * truth)


def capacity(given):
    """Short requests and four slots, so that a search takes seconds."""
    work = {"prompt_tokens": 20, "new_tokens": 4, "save": False}
    with llama_server(given.gguf(), slots=4) as url:
        pace = jido.load_test(url, concurrency=4, budget="15s", **work).load.points[0]
        # About the wait of the seventh user, whatever this machine's speed.
        work["max_ttft"] = round(5 / pace.requests_per_s, 3)
        found, long_runs = [], {}

        def holds(users):
            if users not in long_runs:
                run = jido.load_test(url, concurrency=users, budget="25s", **work)
                long_runs[users] = point = run.load.points[0]
                print(f"  long run at {users}: {point.met_share:.1%} of {point.requests} met")
            return long_runs[users].within_limits

        for trial in range(TRIALS):
            result = jido.load_test(url, **work)
            found.append(result.load.capacity.concurrency if result.load.capacity else 0)
            print(f"  {result.duration_s:4.0f} s  {sentence(result)}", flush=True)
            if trial == TRIALS // 2:  # In the middle, so that the machine's drift cancels.
                truth = max(round(median(found)), 1)
                while truth and not holds(truth):
                    truth -= 1
                while holds(truth + 1):
                    truth += 1
    right = sum(near(each, truth) for each in found)
    show(f"capacity within one user or 10% of {truth}", f"{right} of 10", "9 of 10", right >= 9)


def guidellm(given):
    """Whole commands, start-up included, with the same server, requests and limit."""
    import huggingface_hub

    tokenizer = huggingface_hub.snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.txt"]
    )
    with llama_server(model := given.gguf()) as url:
        ours = [*JIDO, "load", url, "--max-ttft=2s", "--prompt-tokens=48", "--new-tokens=16"]
        theirs = [
            *(given.guidellm, "run"),
            *("--backend", f"kind=openai_http,target={url},model={model.name}"),
            *("--tokenizer", f"kind=huggingface_auto,model={tokenizer}"),
            *("--data", "kind=synthetic_text,prompt_tokens=48,output_tokens=16"),
            *("--profile", "kind=goodput,initial_streams=1,max_streams=16,max_probes=6"),
            *("--metrics", '{"kind":"generative","slo":{"ttft_ms":2000}}'),
            *("--constraint", "kind=max_duration,seconds=20"),
            *("--output", "kind=json,path=guidellm.json"),
        ]
        offline = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}
        seconds = []
        for command in (ours, theirs):
            began = time.perf_counter()
            done = subprocess.run(
                command, cwd=given.folder, env=offline, capture_output=True, text=True, check=False
            )
            seconds.append(time.perf_counter() - began)
            lines = (done.stdout + done.stderr).splitlines()
            answer = lines[:2] if command is ours else [x for x in lines if "oodput search" in x]
            print(
                f"  {seconds[-1]:.0f} s:",
                *(lines[-9:] if done.returncode else answer),
                sep="\n    ",
            )
            done.check_returncode()
    ratio = seconds[0] / seconds[1]
    show("time to the answer, over GuideLLM's", f"{ratio:.2f}", "0.5", ratio <= 0.5)


async def _replies(url, count):
    prompts, replies = Prompts(LoadSettings(new_tokens=32)), []
    prompts.words = 60
    async with Chat(read_address(url, "")) as chat:
        for _ in range(count):
            replies.append(reply := ChatReply(prompts.ordinary(), time.perf_counter()))
            await chat.send(reply)
    return replies[1:]


def accuracy(given):
    with scripted(ttft_s=0.2, tpot_s=0.02) as url:
        options = {"concurrency": 8, "new_tokens": 32, "budget": "8s", "save": False}
        point = jido.load_test(url, **options).load.points[0]
    errors = {"TTFT": point.ttft_p50_s / 0.2 - 1, "TPOT": point.tpot_p50_s / 0.02 - 1}
    for name, error in errors.items():
        show(f"{name} against the script", f"{error:+.2%}", "2%", abs(error) <= 0.02)
    with llama_server(given.gguf()) as url:
        replies = asyncio.run(_replies(url, 9))
    # Its predicted_ms runs from the first token to the last, though it divides that by all of them.
    ratios = {
        "TTFT": [1e3 * (x.first - x.due) / x.timings["prompt_ms"] for x in replies],
        "TPOT": [1e3 * x.tpot_s * (x.tokens - 1) / x.timings["predicted_ms"] for x in replies],
    }
    for name, each in ratios.items():
        error = median(each) - 1
        show(f"{name} against llama-server's timings", f"{error:+.2%}", "5%", abs(error) <= 0.05)


def traps(given):
    caught = 0
    for trap in load_traps.TRAPS:
        try:
            load_traps.spring(trap, given.folder)
            caught += 1
        except AssertionError:
            print(f"  missed: {trap.__name__}")
    every = len(load_traps.TRAPS)
    show("traps corrected or flagged", f"{caught} of {every}", "all", caught == every)


def alarms(given):
    raised = 0
    for number in range(20):
        level = [{"concurrency": 1 + number}, {"concurrency": None, "rate": 20 + number}]
        load, _ = load_traps.run(level[number % 2] | {"max_ttft": "2s"}, jitter=0.3, cache=True)
        raised += bool(load.notices or load.answers != "right" or not load.capacity)
        for notice in load.notices:
            print(f"  {notice.message}")
    show("false alarms in 20 clean runs", raised, 0, not raised)


def client(given):
    """The lag is how late the client's loop runs, and so how late it can time a chunk."""
    with scripted(ttft_s=0.03, tpot_s=0.03, ticks=True) as url:
        options = {"concurrency": 1000, "new_tokens": 128, "budget": "20s", "save": False}
        point = jido.load_test(url, **options).load.points[0]
        seen = [each for each in chats_seen(url) if each.get("tokens") == 128]
    rate = point.tokens_per_s
    show("tokens a second, in 1,000 streams", f"{rate:,.0f}", "30,000", rate >= 30_000)
    print(f"  the client used {point.client_cpu_share:.0%} of a core")
    theirs = [each["first"] - each["at"] for each in seen[-point.requests :]]
    added = {
        "the client's lag at p99": point.client_lag_p99_s,
        "TTFT at p99, over the server's own": point.ttft_p99_s - np.percentile(theirs, 99),
    }
    for name, seconds in added.items():
        show(name, f"{1e3 * seconds:.1f} ms", "under 5 ms", seconds < 0.005)


def coverage(given):
    asked, repeats = LoadSettings(max_ttft_s=0.9), 200
    servers = {
        "6 users": (Batching(), {"users": 6}, 120),
        "12 users, queueing": (Batching(), {"users": 12}, 120),
        "8 users, slow spells": (Batching(noise=0.25, memory_s=8), {"users": 8}, 120),
        "Poisson at half load": (Batching(), {"rate": 1.3}, 120),
        "Poisson at 75% load": (Batching(), {"rate": 1.9}, 240),
    }
    for name, (server, level, seconds) in servers.items():
        truth = server.hold(asked, 40_000, "long", **level)
        points = [server.hold(asked, seconds, seed, **level) for seed in range(repeats)]
        for figure in ("tokens_per_s", "ttft_p50_s", "tpot_p50_s", "met_share"):
            spans = [each.ci95[figure] for each in points if figure in each.ci95]
            if spans:
                share = np.mean([low <= getattr(truth, figure) <= high for low, high in spans])
                show(f"{name}, {figure}", f"{share:.0%} of {len(spans)}", "90%", share >= 0.9)


def search(given):
    """The first server has the pace of the one that GuideLLM is timed on."""
    fast = {"prefill_s": 0.01, "step_s": 0.01, "each_s": 0.0003, "tokens": 32}
    servers = {
        "8 slots, TTFT 2 s": (Batching(), LoadSettings(max_ttft_s=2), 16),
        "8 slots, restless": (Batching(noise=0.25), LoadSettings(max_ttft_s=2), 16),
        "64 slots, TPOT 30 ms": (Batching(slots=64, **fast), LoadSettings(max_tpot_s=0.03), 40),
        "32 slots, TTFT 0.5 s": (Batching(slots=32, **fast), LoadSettings(max_ttft_s=0.5), 50),
    }
    for name, (server, asked, most) in servers.items():
        truth = server.long_run_capacity(asked, most, 600)
        searches = [server.search(asked, seed) for seed in range(50)]
        right = np.mean([near(bracket(points)[0].level, truth) for points, _ in searches])
        figure = f"{right:.0%} of 50, in {median(s for _, s in searches):.0f} simulated seconds"
        show(f"{name}, capacity near {truth}", figure, "90%", right >= 0.9)


PARTS = {x.__name__: x for x in (capacity, guidellm, accuracy, client, traps, alarms)}
PARTS |= {"coverage": coverage, "search": search}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--gguf", type=Path, help="SmolLM2-135M in Q8_0. Default: make one.")
    parser.add_argument("--guidellm", default="guidellm", help="Its program.")
    given = parser.parse_args()
    with TemporaryDirectory() as folder:
        given.folder, model = Path(folder), given.gguf
        given.gguf = lambda: model or smol_q8(given.folder)
        for name in given.parts or PARTS:
            PARTS[name](given)


if __name__ == "__main__":
    main()
