"""A GGUF file on llama.cpp, through its own llama-bench, or llama-batched-bench for a batch."""

import ctypes
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

from jido.backends.adapter import NoDevice, ProgramError, Unsupported
from jido.backends.engine import Decoder, EngineOrder, ModelVariant, Reply
from jido.dtypes import Array

_FEATURES = (
    *("sse3", "avx", "avx2", "fma", "f16c", "avx_vnni", "avx512", "avx512_vnni", "avx512_bf16"),
    *("amx_int8", "neon", "dotprod", "matmul_int8", "sve"),
)
_CHUNK_TOKENS, _MOST_CHUNKS = 512, 20
_TRIES = 5
_ROW = r"\{.*\}"
_AGAINST_BASE = {
    "perplexity": r"Mean PPL\(Q\) *: *([\d.]+)",
    "kl_divergence": r"Mean +KLD: *(-?[\d.]+)",
    "top1_agreement": r"Same top p: *([\d.]+)",
}
_DEVICE_BUFFER = re.compile(r"(\S+) +(?:model|KV|RS|compute|output) buffer size = +([\d.]+) MiB")


@dataclass(frozen=True)
class _Ran:
    row: dict[str, Any]
    printed: str
    log: str
    """All that it wrote."""
    peak_bytes: int | None
    cpu_s: float


class Engine:
    def __init__(self, order: EngineOrder) -> None:
        program = shutil.which("llama-bench")
        if program is None:
            raise NoDevice("llama-bench is not on the PATH")
        self._program, self._on_cpu = Path(program).resolve(), order.target.device == "cpu"
        self._tie_child = order.tie_child
        file = self._without_commas(Path(order.file.path))
        self._options = ["-m", file, "-t", str(order.target.threads)]
        self._options += ["-ngl", "0" if self._on_cpu else "999"]
        usage = subprocess.run([program, "--help"], capture_output=True, check=False).stdout
        if b"--n-depth" not in usage:
            raise Unsupported("this llama-bench cannot generate after a prompt; update llama.cpp")
        if self._on_cpu and b"--device" in usage:
            self._options += ["-dev", "none"]  # Else a GPU still takes the large products.
        first = self._bench("-p", 1, "-n", 0)
        gpus = first.row.get("gpu_info")
        if not self._on_cpu and (not gpus or "," in gpus or not self._device_bytes(first.log)):
            raise NoDevice(
                f"this build of llama.cpp cannot use that GPU alone; it finds {gpus or 'none'}"
            )
        self.facts: dict[str, Any] = {
            "version": f"b{first.row['build_number']} ({first.row['build_commit']})",
            "implementation": f"llama-bench, {first.row.get('backends', 'CPU')}",
            "parameters": first.row["model_n_params"],
            "cpu_features": self._cpu_features(first.log),
        }

    def _without_commas(self, path: Path) -> str:
        """llama-bench reads one as a list of files. A split model's parts must stay together."""
        if "," not in str(path):
            return str(path)
        self._links = TemporaryDirectory(prefix="jido-")
        for part in path.parent.iterdir():
            with suppress(FileExistsError):
                Path(self._links.name, part.name.replace(",", "%2C")).symlink_to(part)
        return str(Path(self._links.name, path.name.replace(",", "%2C")))

    def _cpu_features(self, log: str) -> list[str] | None:
        """Asked of the library itself, since llama-bench prints none. A static build has none."""
        folders = (self._program.parent, self._program.parent.parent / "lib")
        beside = [str(file) for folder in folders for file in sorted(folder.glob("*ggml-cpu.*"))]
        for path in re.findall(r"loaded CPU backend from (.+)", log) or beside:
            with suppress(OSError):
                library = ctypes.CDLL(path.strip())
                asks = {name: getattr(library, f"ggml_cpu_has_{name}", None) for name in _FEATURES}
                if any(asks.values()):
                    return [name for name, ask in asks.items() if ask and ask()]
        return None

    def decoder(self, variant: ModelVariant, prompts: Mapping[str, Array], steps: int) -> Decoder:
        """It draws its own random tokens, and shows none of its output."""
        batch, length = prompts["input_ids"].shape
        return Decoder(partial(self._generate, batch, length, steps))

    def _generate(self, batch: int, length: int, steps: int) -> Reply:
        if batch == 1:
            runs = [
                self._bench("-p", length, "-n", 0),
                self._bench("-p", 0, "-n", steps, "-d", length),
            ]
            done = runs[0].row["n_prompt"], runs[1].row["n_gen"]
            prompt_s, steps_s = (run.row["avg_ns"] / 1e9 for run in runs)
        else:
            runs = [self._batched(length, steps, batch)]
            row = runs[0].row
            done, prompt_s, steps_s = (row["pp"], row["tg"]), row["t_pp"], row["t_tg"]
        if done != (length, steps):
            raise ProgramError(f"llama.cpp ran {done} tokens, not {(length, steps)}")
        peaks = [run.peak_bytes if self._on_cpu else self._device_bytes(run.log) for run in runs]
        return Reply(
            prompt_s,
            steps_s / steps,
            max(filter(None, peaks), default=None),
            child_cpu_s=sum(run.cpu_s for run in runs),
            facts={"implementation": "llama-batched-bench"} if batch > 1 else {},
        )

    def perplexity(self, folder: str, context: int | None, save: bool) -> dict[str, Any]:
        """Of the folder's text. Given an earlier file's `context`, against that file's logits."""
        program, logits = Path(shutil.which("llama-perplexity") or ""), Path(folder, "logits")
        if context:
            test = ["-c", context, "-b", context, "--kl-divergence-base", logits, "--kl-divergence"]
            log = self._output(program, test, r"Same top p:.*\n").log
            figures = {name: re.search(pattern, log) for name, pattern in _AGAINST_BASE.items()}
            if not all(figures.values()):
                raise ProgramError(f"llama-perplexity gave no divergence: {_cause(log)}")
            said = {name: float(found[1]) for name, found in figures.items() if found}
            said["top1_agreement"] /= 100
            return {**said, "kl_divergence": max(said["kl_divergence"], 0.0)}

        def scored(context: int) -> str:
            test = ["-f", Path(folder, "text"), "--no-escape", "-c", context, "-b", context]
            saving = ["--kl-divergence-base", logits] if save else []
            test += ["--chunks", _MOST_CHUNKS, *saving]
            end = r"(Final estimate|tokenizes to only).*\n"
            return self._output(program, test, end, check=False).log

        log = scored(context := _CHUNK_TOKENS)
        if short := re.search(r"tokenizes to only (\d+) tokens", log):  # It wants two chunks.
            log = scored(context := int(short[1]) // 32 * 16 or 16)
        final = re.search(r"Final estimate: PPL = ([\d.]+)", log)
        chunks = re.search(r"over (\d+) chunks", log)
        if not (final and chunks):
            raise ProgramError(f"llama-perplexity gave no figure: {_cause(log)}")
        # The first half of each chunk is only context.
        tokens = int(chunks[1]) * (context - context // 2 - 1)
        return {"perplexity": float(final[1]), "context": context, "tokens": tokens}

    @staticmethod
    def _device_bytes(log: str) -> int:
        buffers = _DEVICE_BUFFER.findall(log)
        on_device = (size for name, size in buffers if not re.search("CPU|Host|BLAS", name))
        return round(sum(map(float, on_device)) * 2**20)

    def _bench(self, *test: object) -> _Ran:
        fused = [] if self._on_cpu else ["-fa", 1]
        return self._run(self._program, [*test, *fused, "-r", 1, "-o", "jsonl"])

    def _batched(self, length: int, steps: int, batch: int) -> _Ran:
        program = shutil.which("llama-batched-bench", path=self._program.parent)
        if program is None:
            raise Unsupported("a batch needs llama-batched-bench, beside llama-bench")
        # Each sequence gets an equal share of the context, in blocks of 256.
        context = batch * -(-(length + steps) // 256) * 256
        test = ["-c", context, "-npp", length, "-ntg", steps, "-npl", batch]
        return self._run(Path(program), [*test, "--output-format", "jsonl"])

    def _run(self, program: Path, test: Sequence[object]) -> _Ran:
        ran = self._output(program, ["-v", *test], _ROW)
        if not (rows := re.findall(_ROW, ran.printed)):
            raise ProgramError(f"{program.name} failed: {_cause(ran.log)}")
        return replace(ran, row=json.loads(rows[-1]))

    def _output(
        self, program: Path, test: Sequence[object], end: str, check: bool = True, tried: int = 1
    ) -> _Ran:
        """Again if `end` is missing: on a busy core, it can exit before its log is written."""
        with TemporaryFile() as stdout, TemporaryFile() as stderr:
            command = [str(program), *self._options, *map(str, test)]
            tie = self._tie_child
            process = subprocess.Popen(command, stdout=stdout, stderr=stderr, preexec_fn=tie)  # noqa: PLW1509
            peak_bytes, cpu_s = _wait(process)
            stdout.seek(0)
            stderr.seek(0)
            printed, log = (file.read().decode("utf-8", "replace") for file in (stdout, stderr))
        if process.returncode and re.search("out of memory|failed to allocate", log):
            raise MemoryError(_cause(log))
        if process.returncode and check:
            cause = _cause(log) or f"exit status {process.returncode}"
            raise ProgramError(f"{program.name} failed: {cause}")
        if not (process.returncode or re.search(end, printed + log)) and tried < _TRIES:
            return self._output(program, test, end, check, tried + 1)
        return _Ran({}, printed, printed + log, peak_bytes, cpu_s)


def _cause(log: str) -> str:
    lines = log.strip().splitlines() or [""]
    faults = (line for line in lines if re.search("error|fail|ASSERT|need at least", line))
    return next(faults, lines[-1]).strip()[:300]


def _wait(process: "subprocess.Popen[bytes]") -> tuple[int | None, float]:
    """Its peak memory and CPU time."""
    if sys.platform == "win32":
        process.wait()
        return None, 0.0
    _, status, used = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return used.ru_maxrss * (1 if sys.platform == "darwin" else 1024), used.ru_utime + used.ru_stime
