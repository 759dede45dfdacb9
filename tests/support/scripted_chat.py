"""An OpenAI-compatible server whose times and faults follow a script. It runs as its own process.

Its chunks and errors have the forms that llama-server sends. A word is a token. GET /seen lists
the requests that it has had, with the times at which it really wrote their chunks.
"""

import asyncio
import json
import logging
import os
import random
import re
import resource
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from time import perf_counter

TEMPLATE_TOKENS = 10


@dataclass
class Script:
    ttft_s: float = 0.02
    tpot_s: float = 0.002
    slots: int = 10_000
    jitter: float = 0.0
    """Each request's times are scaled by up to this share either way."""
    serial_prefill: bool = False
    cache: bool = False
    """It skips the part of a prompt that it has seen."""
    always_cached: float = 0.0
    cold_requests: int = 0
    cold_batches_s: float = 0.0
    """For how long it is slow once it first has several requests at once."""
    reasoning: str = ""
    """The field in which the first half of each reply comes."""
    bundle: int = 1
    first_bundle: int = 0
    usage: bool = True
    stops_at: int = 0
    """It ignores ignore_eos, and ends after this many tokens."""
    refuses: list = field(default_factory=list)
    fault: str = ""
    every: int = 1
    from_open: int = 0
    """The fault strikes every so often, once this many requests are open."""
    key: str = ""
    models: list = field(default_factory=lambda: ["scripted"])
    owner: str = "tests"
    context: int = 10**9
    repeats_codes: float = 1.0
    location: str = ""
    stall_s: float = 0.0
    """It stops for this long, one second after its twelfth request."""
    ticks: bool = False
    """One loop writes the middle of every reply, so that a core can send 30,000 tokens a second."""
    port: int = 0


def event(body):
    return b"data: " + json.dumps(body).encode() + b"\n\n"


def delta(finish_reason=None, **fields):
    choice = {"finish_reason": finish_reason, "index": 0, "delta": fields}
    names = {"id": "chatcmpl-QUSpgbfI0OIhrVTiNarDJabXoSk8gv7k", "model": "scripted"}
    return event({"choices": [choice], "created": 1, **names, "object": "chat.completion.chunk"})


def framed(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


FILLER = framed(delta(content=" word"))


class Scripted:
    def __init__(self, script):
        self.script, self.seen, self.open, self.strikes = script, [], 0, 0
        self.slots, self.prefill = asyncio.Semaphore(script.slots), asyncio.Lock()
        self.batched_at, self.stalled_until = None, 0.0
        self.wheel, self.turn = [{} for _ in range(round(script.tpot_s * 1e3) or 1)], 0

    async def tick(self):
        """Each millisecond, a token for the streams whose turn it is."""
        began = perf_counter()
        while True:
            self.turn += 1
            await asyncio.sleep(began + self.turn / 1e3 - perf_counter())
            for done, stream in list((streams := self.wheel[self.turn % len(self.wheel)]).items()):
                if stream[1] and not stream[0].is_closing():
                    stream[0].write(FILLER)
                    stream[1] -= 1
                else:
                    del streams[done]
                    done.set_result(None)

    async def serve(self, reader, writer):
        with suppress(OSError, asyncio.IncompleteReadError):
            while not writer.is_closing():
                head = (await reader.readuntil(b"\r\n\r\n")).decode()
                length = re.search(r"(?i)content-length: (\d+)", head)
                body = await reader.readexactly(int(length[1])) if length else b""
                await self.route(head, body, reader, writer)
        writer.close()

    def whole(self, writer, status, body, more=""):
        data = json.dumps(body).encode()
        head = f"HTTP/1.1 {status} X\r\nContent-Type: application/json\r\n{more}"
        writer.write(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)

    def refuse(self, writer, status, message):
        self.whole(writer, status, {"error": {"code": status, "message": message}})

    async def route(self, head, body, reader, writer):
        script, path = self.script, head.split()[1]
        key = (re.search(r"(?i)authorization: Bearer (.*)\r", head) or [None, None])[1]
        if path == "/seen":
            return self.whole(writer, 200, self.seen)
        self.seen.append(record := {"path": path, "key": key, "at": perf_counter()})
        if script.location:
            return self.whole(writer, 307, {}, f"Location: {script.location}\r\n")
        if script.key and key != script.key:
            return self.refuse(writer, 401, f"Invalid API Key {key}")
        if path == "/v1/models":
            listed = [{"id": name, "owned_by": script.owner} for name in script.models]
            return self.whole(writer, 200, {"data": listed})
        if path != "/v1/chat/completions":
            return self.refuse(writer, 404, "File Not Found")
        record["body"] = request = json.loads(body)
        if request["model"] not in script.models:
            return self.refuse(writer, 404, f"The model `{request['model']}` does not exist.")
        if unknown := set(script.refuses) & set(request):
            return self.refuse(writer, 400, f"Unrecognized request argument: {min(unknown)}")
        self.open += 1
        try:
            return await self.chat(request, record, reader, writer)
        finally:
            self.open -= 1

    def fault_for(self, request):
        script = self.script
        if self.open < script.from_open:
            return ""
        if script.fault == "harmony" and not request.get("ignore_eos"):
            return ""
        self.strikes += 1
        if script.fault == "harmony":
            return "error" if self.strikes % 3 else ""
        return script.fault if self.strikes % script.every == 0 else ""

    def cached(self, words):
        if not self.script.cache:
            return int(self.script.always_cached * len(words))
        earlier = (each["words"] for each in self.seen if "words" in each)
        alike = (takewhile(bool, map(str.__eq__, words, each)) for each in earlier)
        return max(map(sum, alike), default=0)

    def slowness(self):
        script, now = self.script, perf_counter()
        if self.open > 1 and self.batched_at is None:
            self.batched_at = now
        cold = len(self.seen) <= script.cold_requests + 1 and script.cold_requests
        cold = cold or (self.batched_at and now < self.batched_at + script.cold_batches_s)
        if script.stall_s and len(self.seen) == 12:
            self.stalled_until = now + 1 + script.stall_s
        return (8 if cold else 1) * (1 + script.jitter * random.uniform(-1, 1))

    async def until(self, moment):
        if self.stalled_until - self.script.stall_s < moment < self.stalled_until:
            moment = self.stalled_until
        await asyncio.sleep(moment - perf_counter())

    async def chat(self, request, record, reader, writer):
        script, fault = self.script, self.fault_for(request)
        prompt = " ".join(each["content"] for each in request["messages"])
        words = prompt.split()
        if len(words) > script.context or fault == "context":
            return self.refuse(writer, 400, f"request exceeds the available context size: {prompt}")
        if fault.isdigit():
            return self.refuse(writer, int(fault), "No.")
        if fault == "die":
            os._exit(1)
        if fault == "page":
            return self.whole(writer, 200, {"choices": [{"message": {"content": "Hello"}}]})
        cached, scale = self.cached(words), self.slowness()
        record["words"] = words if script.cache else []
        head = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked"
        writer.write(f"{head}\r\n\r\n".encode() + framed(delta(role="assistant", content="")))
        if fault == "hang":
            while not reader.at_eof():
                writer.write(framed(b": still here\n\n"))
                await asyncio.sleep(0.05)
            return writer.close()
        wanted = request.get("max_tokens") or request["max_completion_tokens"]
        tokens = min(wanted, script.stops_at or wanted)
        async with self.slots:
            if reader.at_eof():
                return writer.close()
            async with self.prefill if script.serial_prefill else asyncio.Lock():
                unseen = 1 - cached / len(words)
                await self.until(perf_counter() + script.ttft_s * scale * unseen)
            if not await self.stream(prompt, tokens, scale, fault, record, reader, writer):
                return writer.close()
        usage = {
            "completion_tokens": tokens,
            "prompt_tokens": len(words) + TEMPLATE_TOKENS,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        end = delta("length") + (event({"choices": [], "usage": usage}) if script.usage else b"")
        if fault == "error":
            end = event({"error": {"code": 500, "message": f"The engine died on: {prompt}"}})
        end = b"" if fault == "no_end" else end
        return writer.write(framed(end + b"data: [DONE]\n\n") + b"0\r\n\r\n")

    async def stream(self, prompt, tokens, scale, fault, record, reader, writer):
        script, began, sent = self.script, perf_counter(), 0
        code = re.match(r"(\d+) is the code", prompt)
        # By the code, so that a model that is weak is so whenever it is asked.
        knows = code and int(code[1]) % 100 < 100 * script.repeats_codes and fault != "garble"
        first = min(script.first_bundle or script.bundle, tokens)
        while sent < tokens:
            size = min(script.bundle if sent else first, tokens - sent)
            await self.until(began + (sent + size - first) * script.tpot_s * scale)
            if reader.at_eof() or (fault == "drop" and sent):
                return False
            name = script.reasoning if script.reasoning and sent < tokens // 2 else "content"
            text = " word" * size
            sent += size
            if fault == "flood":
                writer.write(framed(b"data: " + b"x" * (4 << 20)))
            elif knows and sent == tokens:
                writer.write(framed(delta(content=f"{text[5:]}{code[1]}")))
            else:
                writer.write(
                    FILLER if size == 1 and name == "content" else framed(delta(**{name: text}))
                )
            record.setdefault("first", perf_counter())
            if script.ticks and sent < tokens - 1:
                done = asyncio.get_running_loop().create_future()
                random.choice(self.wheel)[done] = [writer.transport, tokens - 1 - sent]
                await done
                sent = tokens - 1
        record["last"], record["tokens"] = perf_counter(), tokens
        return True


async def main(script):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 8192), most))
    logging.disable()  # asyncio warns of each write to a client that has gone.
    scripted = Scripted(script)
    server = await asyncio.start_server(scripted.serve, "127.0.0.1", script.port, backlog=4096)
    scripted.ticking = script.ticks and asyncio.ensure_future(scripted.tick())
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)  # It ends with whoever started it.
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(main(Script(**json.loads(sys.argv[1]))))
