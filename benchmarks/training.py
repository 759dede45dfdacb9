"""`jido model --train` against a plain training loop, on DistilBERT and SmolLM2.

    .venv/bin/python benchmarks/training.py [--device cuda:0] [--threads N] [--turns N]

Each loop runs before and after jido, in a process of its own. Run nothing else meanwhile.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from statistics import median

# A name, a batch and a length.
MODELS = (
    ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", 4, 128),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", 1, 128),
)
STEPS = 5


def plain_loop(name, batch, length, device, dtype, threads):
    """As a user would write it: the model's own loss, and a real learning rate."""
    import torch
    import transformers

    torch.set_num_threads(threads or torch.get_num_threads())
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
    model, place = kind.from_pretrained(name, dtype=torch.float32), torch.device(device).type
    model.to(device).train()
    ids = torch.randint(1, model.config.vocab_size, (batch, length), device=device)
    given = {"labels": torch.randint(2, (batch,), device=device)}
    if model.can_generate():
        given = {"labels": ids, "use_cache": False}
    optimizer, times_s = torch.optim.AdamW(model.parameters(), 1e-5, fused=True), []
    narrow = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(dtype)
    for _ in range(2 + STEPS):
        began_s = time.perf_counter()
        optimizer.zero_grad()
        with torch.autocast(place, narrow, enabled=bool(narrow)):
            loss = model(ids, attention_mask=torch.ones_like(ids), **given).loss
        loss.backward()
        optimizer.step()
        getattr(torch, place).synchronize()
        times_s.append(time.perf_counter() - began_s)
    on_host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak = on_host if place == "cpu" else torch.cuda.max_memory_allocated(device)
    return times_s[2:], peak


def in_a_process(*arguments):
    command = [sys.executable, __file__, "--loop", json.dumps(arguments)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def compare(name, batch, length, device, threads, turns):
    import jido

    dtype = "fp32" if device == "cpu" else "bf16"
    options = {"batch": batch, "prompt_tokens": length, "device": device, "dtype": dtype}
    options |= {"mode": "eager", "threads": threads, "repeats": STEPS, "save": False}
    loops, cases = [in_a_process(name, batch, length, device, dtype, threads)], []
    for _ in range(turns):
        cases += jido.model(name, train=True, **options).results
        loops.append(in_a_process(name, batch, length, device, dtype, threads))
    if failed := [case.reason for case in cases if not case.timing]:
        sys.exit(f"{name}: {failed[0]}")
    ours_s = median(case.timing.median_s for case in cases)
    theirs_s = median(each for times_s, _ in loops for each in times_s)
    yield "time, s", ours_s, theirs_s, 0.05
    ours = median(case.peak_memory_bytes for case in cases)
    yield "memory, MiB", ours / 2**20, median(peak for _, peak in loops) / 2**20, 0.10


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--turns", type=int, default=1)
    parser.add_argument("--loop", type=json.loads, help=argparse.SUPPRESS)
    asked = parser.parse_args()
    if asked.loop:
        print(json.dumps(plain_loop(*asked.loop)))
        return 0
    missed = 0
    for model in MODELS:
        for what, ours, theirs, most in compare(*model, asked.device, asked.threads, asked.turns):
            off = ours / theirs - 1
            missed += abs(off) > most
            figures = f"jido {ours:.4g}, plain loop {theirs:.4g}, {off:+.1%}"
            verdict = "MISSED" if abs(off) > most else "ok"
            print(
                f"{model[0]}, {what}: {figures} (target: within {most:.0%}) {verdict}", flush=True
            )
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
