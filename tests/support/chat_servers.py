"""Start a scripted chat server, or the real llama-server, on loopback."""

import json
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.rigs import needs

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url):
    with _DIRECT.open(url, timeout=30) as response:
        return json.load(response)


def chats_seen(url):
    return [each for each in fetch(f"{url}/seen") if "body" in each]


@contextmanager
def scripted(**script):
    """Yields its URL. The keywords are the fields of `scripted_chat.Script`."""
    program = [sys.executable, "-I", Path(__file__).with_name("scripted_chat.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*program, json.dumps(script)], **pipes) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        return listening.getsockname()[1]


def smol_q8(folder):
    """SmolLM2 with 135M parameters, in Q8_0."""
    from tests.support import tiny_models

    if not (path := folder / "smol-q8_0.gguf").exists():
        full = tiny_models.write_real_gguf(folder / "smol-f16.gguf")
        subprocess.run(
            [needs("llama-quantize"), full, path, "Q8_0"], check=True, capture_output=True
        )
        full.unlink()
    return path


@contextmanager
def llama_server(model, slots=8):
    """Yields its URL. It has one thread, and 512 tokens of context for each slot."""
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [needs("llama-server"), "--model", model, "--host", "127.0.0.1", "--port", port]
    command += ["--parallel", slots, "--ctx-size", 512 * slots, "--threads", 1]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), **quiet) as process:
        try:
            deadline = time.monotonic() + 120
            while process.poll() is None and time.monotonic() < deadline:
                with suppress(OSError):
                    fetch(f"{url}/health")
                    break
                time.sleep(0.1)
            else:
                raise RuntimeError("llama-server did not start")
            yield url
        finally:
            process.kill()
