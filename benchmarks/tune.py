"""`jido tune` against its whole grid and a plain loop, and `jido model` against other timers.

    .venv/bin/python benchmarks/tune.py grid MODEL LIMIT [--batch 1,2,4] [--inputs PATH]
    .venv/bin/python benchmarks/tune.py lengths [--backend NAMES] [--search-padded yes]
    .venv/bin/python benchmarks/tune.py peers FOLDER_OF_A_MODEL_WRITTEN_BY_GRID
    .venv/bin/python benchmarks/tune.py llama FILE.gguf

`grid` takes about ten minutes, and `lengths` two. Run nothing else meanwhile.
"""

import argparse
import json
import os
import random
import re
import runpy
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import numpy as np

import jido
from jido.backends import NO_TELEMETRY
from jido.harness.group import WorkerGroup
from jido.harness.placement import CPU
from jido.harness.session import Session
from jido.models.engine import ModelEngine
from jido.models.job import make_job
from jido.models.measurer import scheduler_for
from jido.models.tuning.prober import EngineProber

TRIALS, PAIRS = 10, 5
RERANKER, SHORTEST, LONGEST = "cross-encoder/ms-marco-MiniLM-L6-v2", 30, 320
LOOP_S = 6.0
SCRATCH = tempfile.TemporaryDirectory(prefix="jido-")


def empty_caches():
    """Else the grid would get the exports and compiled code that the search had paid for."""
    for name in ("JIDO_HOME", "TORCHINDUCTOR_CACHE_DIR"):
        os.environ[name] = tempfile.mkdtemp(dir=SCRATCH.name)


def whole_grid(options, choice):
    """Its time, and the choice's share of the best, in a last race of the leaders."""
    empty_caches()
    began = time.perf_counter()
    job = make_job(options, tuning=True)
    session, limit_s = Session(job, None, lambda _: None), job.result.settings.model.tune.max_p99_s
    workers = WorkerGroup(job.result.machine.cpu, ModelEngine.launch)
    with workers, scheduler_for(CPU, workers, job.original, session) as scheduler:
        tools = session, workers, scheduler, job.original, job.space, job.engine
        prober, rates, exact = EngineProber(*tools, job.is_exact_enough), {}, {}
        for setup in job.space:
            probed = prober.probe([setup], 3).get(setup)
            if probed and setup.family not in exact:
                exact[setup.family] = prober.check(setup)
            prober.keep_only([])
            if probed and exact[setup.family] and median(probed.rounds_s) <= limit_s:
                rates[setup] = setup.batch * setup.streams / median(probed.rounds_s)
        grid_s = time.perf_counter() - began
        chosen = next(x for x, case in prober.cases.items() if case.case_id == choice.case_id)
        leaders = list(dict.fromkeys([chosen, *sorted(rates, key=rates.get)[-5:]]))
        race = prober.probe(leaders, 30)
        rates = {x: x.batch * x.streams / median(race[x].rounds_s) for x in race}
        for setup, rate in rates.items():
            print(f"  {prober.cases[setup].case_id}: {rate:.1f}/s, p99 {p99(prober, setup):.4f} s")
        best = max(rate for x, rate in rates.items() if x == chosen or p99(prober, x) <= limit_s)
    return len(list(job.space)), grid_s, rates[chosen] / best


def p99(prober, setup):
    return prober.cases[setup].timing.p99_s


def ones(inputs):
    return {name: np.ones(shape, dtype) for name, (shape, dtype) in inputs.items()}


def written_loop(folder, saved_batches=None):
    """Run in a process of its own. As in `tune`, calls count only while every stream is busy."""
    sys.modules["openvino_telemetry"] = None
    code = runpy.run_path(f"{folder}/load.py")
    batches = [ones(code["INPUTS"])]
    if saved_batches:
        batches = json.loads(Path(saved_batches).read_text())
        batches = [{name: np.array(x) for name, x in each.items()} for each in batches]
    streams, calls = code["load"](), []
    warm = threading.Barrier(len(streams))
    done = set()

    def loop(number, run):
        for inputs in batches if saved_batches else batches * 5:
            run(inputs)
        warm.wait()
        end = time.perf_counter() + LOOP_S
        while len(done) < len(streams):
            for inputs in batches[number:] + batches[:number]:
                began = time.perf_counter()
                run(inputs)
                if number not in done:
                    calls.append(time.perf_counter() - began)
                elif len(done) == len(streams):
                    return
            if time.perf_counter() > end:
                done.add(number)

    threads = [threading.Thread(target=loop, args=each) for each in enumerate(streams)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    samples = len(streams) * len(next(iter(batches[0].values())))
    print(json.dumps([samples / np.mean(calls), np.percentile(calls, 99)]))


def passages(tokenizer, count=96):
    """Headings and paragraphs of the Python Language Reference, which comes with Python."""
    found = {
        " ".join(paragraph.split()): f"What is {text.splitlines()[0]}?"
        for text in topics.values()
        for paragraph in text.split("\n\n")
        if paragraph[:1].isalpha()
    }
    pairs = [(query, passage) for passage, query in found.items()]
    sizes = {pair: len(tokenizer(*pair)["input_ids"]) for pair in pairs}
    pairs = sorted((x for x in pairs if SHORTEST <= sizes[x] <= LONGEST), key=sizes.get)
    pairs = [pairs[round(at)] for at in np.linspace(0, len(pairs) - 1, count)]
    random.Random(0).shuffle(pairs)
    return pairs


def lengths(arguments):
    """A reranker at its texts' own lengths, against padding them all to the longest."""
    from transformers import AutoTokenizer

    tokenizer, folder = AutoTokenizer.from_pretrained(RERANKER), Path(SCRATCH.name)
    pairs = passages(tokenizer)
    lines = (json.dumps({"text": query, "text_pair": passage}) for query, passage in pairs)
    (folder / "pairs.jsonl").write_text("\n".join(lines))
    options = {"inputs": folder / "pairs.jsonl", "dtype": "fp32", "save": False}
    engines = {"backend": arguments.backend or "onnxruntime,openvino", "mode": "eager"}
    result = jido.tune(RERANKER, write=folder / "tuned", **engines, **options)
    choice = result.tuning.choice
    (sizes,) = (case.params for case in result.results if case.case_id == choice.case_id)
    print(f"{choice.case_id}: {choice.samples_per_s:.1f}/s, p99 {choice.p99_s:.4f} s", flush=True)

    def looped(name, **padding):
        whole = range(0, len(pairs) - choice.batch + 1, choice.batch)
        texts = (map(list, zip(*pairs[at : at + choice.batch], strict=True)) for at in whole)
        batches = [dict(tokenizer(*each, **padding)) for each in texts]
        (folder / name).write_text(json.dumps(batches[: None if name == "own" else 2]))
        command = sys.executable, __file__, "loop", folder / "tuned", "--batches", folder / name
        return json.loads(output(*command))[0]

    own = looped("own", padding=True)
    print(f"the written loader over tune's figure: {own / choice.samples_per_s:.2f} (0.9 to 1.1)")
    padded = looped("padded", padding="max_length", max_length=sizes["max_tokens"])
    print(f"its own lengths over padding, in the written loader: {own / padded:.2f} (2.5)")
    if arguments.search_padded:
        best = jido.tune(RERANKER, prompt_tokens=sizes["max_tokens"], **engines, **options)
        gain = choice.samples_per_s / best.tuning.choice.samples_per_s
        print(f"the choice over that of a search with padding: {gain:.2f} (2.5)")


def output(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    return done.stdout


def grid(arguments):
    options = {"max_p99": arguments.limit, "batch": arguments.batch, "inputs": arguments.inputs}
    empty_caches()
    folder, began = tempfile.mkdtemp(prefix="tuned-"), time.perf_counter()
    tuning = jido.tune(arguments.model, write=folder, save=False, **options).tuning
    tune_s, choice = time.perf_counter() - began, tuning.choice
    print(f"{choice.case_id}: {choice.samples_per_s:.1f}/s, p99 {choice.p99_s:.4f} s, in {folder}")
    loops = [json.loads(output(sys.executable, __file__, "loop", folder)) for _ in range(TRIALS)]
    shares = sorted(rate / choice.samples_per_s for rate, _ in loops)
    held = sum(tail <= tuning.max_p99_s for _, tail in loops)
    print(f"written: {median(shares):.2f} of that ({shares[0]:.2f} to {shares[-1]:.2f}), ", end="")
    print(f"the limit held in {held} of {TRIALS}", flush=True)
    count, grid_s, share = whole_grid({"models": arguments.model, **options}, choice)
    print(f"{len(tuning.candidates)} of {count} setups, {tune_s:.0f} s of {grid_s:.0f} s, ", end="")
    print(f"{share:.3f} of the best")


ORT_LOOP = """
import json, sys, time, statistics, numpy as np, onnxruntime as ort
options = ort.SessionOptions()
options.intra_op_num_threads = int(sys.argv[2])
session = ort.InferenceSession(sys.argv[1], options)
inputs = {n: np.ones(shape, dtype) for n, (shape, dtype) in json.loads(sys.argv[3]).items()}
call = lambda: session.run(None, inputs)
"""
TORCH_LOOP = """
import json, sys, time, statistics, torch, transformers
torch.set_num_threads(int(sys.argv[2]))
torch.inference_mode().__enter__()
model = transformers.AutoModel.from_pretrained(sys.argv[1])
shapes = json.loads(sys.argv[3]).items()
inputs = {n: torch.ones(shape, dtype=getattr(torch, dtype)) for n, (shape, dtype) in shapes}
call = lambda: model(**inputs)
"""
TIMED = """
taken, end = [], time.perf_counter() + 3
while (began := time.perf_counter()) < end or len(taken) < 20:
    call()
    taken.append(time.perf_counter() - began)
print(statistics.median(taken[5:]))
"""


def in_pairs(name, ours, theirs):
    ratios = sorted(ours() / theirs() for _ in range(PAIRS))
    print(
        f"jido over {name}: {median(ratios):.3f} ({ratios[0]:.2f} to {ratios[-1]:.2f})", flush=True
    )


def peers(arguments):
    file, threads = Path(arguments.folder, "model.onnx"), jido.scan().machine.cpu.usable_cores
    written = runpy.run_path(f"{arguments.folder}/load.py")["INPUTS"]
    inputs = {name: ([1, *shape[1:]], dtype) for name, (shape, dtype) in written.items()}
    length = inputs["input_ids"][0][1] if "input_ids" in inputs else None
    dim = {"sequence_length": length} if length else None

    def ours(model, backend, **more):
        result = jido.model(model, backend=backend, dim=dim, save=False, **more)
        return result.results[0].timing.median_s

    def loop(code, model):
        return float(output(sys.executable, "-c", code + TIMED, model, threads, json.dumps(inputs)))

    def benchmark_app():
        shapes = ",".join(f"{name}{shape}".replace(" ", "") for name, (shape, _) in inputs.items())
        program = Path(sys.executable).with_name("benchmark_app")
        options = ["-hint", "latency", "-api", "sync", "-infer_precision", "f32", "-t", "3"]
        said = output(program, "-m", file, "-shape", shapes, *options)
        return float(re.search(r"Median:\s+([\d.]+) ms", said)[1]) / 1e3

    in_pairs("benchmark_app", lambda: ours(file, "openvino"), benchmark_app)
    in_pairs(
        "an ONNX Runtime loop", lambda: ours(file, "onnxruntime"), lambda: loop(ORT_LOOP, file)
    )
    if name := arguments.original:
        in_pairs(
            "a PyTorch loop",
            lambda: ours(name, "pytorch", mode="eager"),
            lambda: loop(TORCH_LOOP, name),
        )


def llama(arguments):
    threads = jido.scan().machine.cpu.usable_cores

    def ours():
        options = {"prompt_tokens": 32, "new_tokens": 32, "repeats": 3, "save": False}
        return jido.model(arguments.file, **options).results[1].timing.median_s

    def theirs():
        test = ["-p", "0", "-n", "32", "-d", "32", "-r", "3", "-o", "json"]
        (row,) = json.loads(output("llama-bench", "-m", arguments.file, "-t", threads, *test))
        return median(row["samples_ns"]) / 32e9

    in_pairs("llama-bench", ours, theirs)


if __name__ == "__main__":
    os.environ.update(NO_TELEMETRY)
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for name, run, words in (
        ("grid", grid, ("model", "limit", "--batch", "--inputs")),
        ("peers", peers, ("folder", "--original")),
        ("llama", llama, ("file",)),
        ("lengths", lengths, ("--backend", "--search-padded")),
        ("loop", lambda given: written_loop(given.folder, given.batches), ("folder", "--batches")),
    ):
        command = commands.add_parser(name)
        command.set_defaults(run=run)
        for word in words:
            command.add_argument(word)
    given = parser.parse_args()
    given.run(given)
