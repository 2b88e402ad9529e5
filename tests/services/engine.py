"""A stand-in for an OpenAI-compatible engine, on loopback. It needs only the standard library, and little CPU.

    python engine.py --port 8000 --slots 128 --seconds 0.2 --slow-one-in 20

It answers "re: PROMPT". Requests beyond its slots wait in a queue. GET /stats tells how full the slots have been.
In a test, `StandInEngine(script)` runs in a thread, and the script decides each reply.
"""

import argparse
import asyncio
import json
import math
import threading
import time
import zlib
from typing import NamedTuple


class Asked(NamedTuple):
    path: str
    headers: dict
    body: dict
    beside: int
    """How many others were in flight when it came."""

    @property
    def prompt(self):
        content = self.body["messages"][-1]["content"] if "messages" in self.body else self.body.get("input", "")
        return content if isinstance(content, str) else " ".join(part.get("text", "") for part in content).strip()

    @property
    def is_trial(self):
        return self.prompt == "Say OK."


class Reply(NamedTuple):
    status: int
    body: object
    headers: tuple = ()


HANG_UP = Reply(0, None)


def answer(text, finish_reason="stop", prompt_tokens=7, model="m", **message):
    choice = {"index": 0, "message": {"role": "assistant", "content": text, **message}, "finish_reason": finish_reason}
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": 3, "total_tokens": prompt_tokens + 3}
    fixed = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1}
    return Reply(200, fixed | {"model": model, "choices": [choice], "usage": usage})


def spelt(*steps):
    """An answer with `logprobs`. A step is a token, or a dict of tokens' probabilities, the written one first."""

    def entry(token, probability):
        return {"token": token, "bytes": list(token.encode()), "logprob": math.log(probability)}

    shown = [[entry(*each) for each in ({step: 1} if isinstance(step, str) else step).items()] for step in steps]
    reply = answer("".join(each[0]["token"] for each in shown))
    reply.body["choices"][0]["logprobs"] = {"content": [each[0] | {"top_logprobs": each} for each in shown]}
    return reply


def refusal(status, message, kind="error", **headers):
    pairs = tuple((name.replace("_", "-"), value) for name, value in headers.items())
    return Reply(status, {"error": {"message": message, "type": kind}}, pairs)


class StandInEngine:
    """`script` takes an `Asked`, and may be async. It returns a `Reply`, or None for the usual answer."""

    def __init__(self, script=None, slots=10**6, seconds=0.0, slow_one_in=0, models=(), keeps=True):
        self.script, self.slots, self.seconds, self.slow_one_in = script, slots, seconds, slow_one_in
        self.models, self.keeps = models, keeps
        self.owner = "someone"
        self.pages = {}
        """Further replies to GET, by path."""
        self.asked, self.in_flight, self.most_in_flight, self.port = [], 0, 0, 0
        self._free, self._writers = asyncio.Semaphore(slots), set()
        self._start_counting()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/v1"

    @property
    def prompts(self):
        return [each.prompt for each in self.asked if not each.is_trial]

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.come_back()
        return self

    def __exit__(self, *_):
        self.go_away()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def come_back(self):
        asyncio.run_coroutine_threadsafe(self.listen(self.port), self._loop).result()

    def go_away(self):
        """Stop listening, and drop every connection."""

        async def close():
            self._server.close()
            for writer in list(self._writers):
                writer.transport.abort()
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(close(), self._loop).result()

    async def listen(self, port, host="127.0.0.1", socket=None):
        if socket:
            self._server = await asyncio.start_unix_server(self._serve, socket, backlog=4096)
            return
        self._server = await asyncio.start_server(self._serve, host, port, backlog=4096)
        self.port = self._server.sockets[0].getsockname()[1]

    async def _serve(self, reader, writer):
        self._writers.add(writer)
        try:
            while True:
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").split("\r\n")
                method, path, _ = first.split(" ")
                headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines if line)}
                data = await reader.readexactly(int(headers.get("content-length", 0)))
                reply = self._get(path) if method == "GET" else await self._post(path, headers, json.loads(data))
                if reply is HANG_UP:
                    return
                body = (reply.body if isinstance(reply.body, str) else json.dumps(reply.body)).encode()
                more = "".join(f"{name}: {value}\r\n" for name, value in reply.headers)
                head = f"HTTP/1.1 {reply.status} X\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n"
                writer.write(f"{head}{more}\r\n".encode() + body)
                if headers.get("connection", "").lower() == "close":
                    return
        except (asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            pass
        finally:
            self._writers.discard(writer)
            writer.close()

    def _get(self, path):
        if path == "/stats":
            stats = self._stats()
            self._start_counting()
            return Reply(200, stats)
        if path == "/health":
            return Reply(200, {})
        if path == "/v1/models":
            return Reply(
                200, {"object": "list", "data": [{"id": name, "owned_by": self.owner} for name in self.models]}
            )
        return self.pages.get(path) or refusal(404, "There is no such route.")

    async def _post(self, path, headers, body):
        asked = Asked(path, headers, body, self.in_flight)
        if self.keeps:
            self.asked.append(asked)
        self.in_flight += 1
        self.most_in_flight, self._requests = max(self.most_in_flight, self.in_flight), self._requests + 1
        try:
            reply = self.script(asked) if self.script else None
            if reply := (await reply if asyncio.iscoroutine(reply) else reply):
                return reply
            if self.seconds:
                await self._work(asked.prompt)
            return answer(f"re: {asked.prompt}", model=body.get("model"))
        finally:
            self.in_flight -= 1

    async def _work(self, prompt):
        is_slow = self.slow_one_in and zlib.crc32(prompt.encode()) % self.slow_one_in == 0
        async with self._free:
            began = time.monotonic()
            await asyncio.sleep(self.seconds * (10 if is_slow else 1))
            self._spans.append((began, time.monotonic()))

    def _start_counting(self):
        self._spans, self._requests, self.most_in_flight = [], 0, 0

    def _stats(self):
        """`full` is from the first request's start to the last one's end, so it includes filling up and draining."""
        stats = {"requests": self._requests, "most_in_flight": self.most_in_flight}
        if self._spans:
            starts, ends = zip(*self._spans, strict=True)
            stats["full"] = (sum(ends) - sum(starts)) / self.slots / (max(ends) - min(starts))
        return stats


def main(script=None, arguments=None, pages=()):
    parser = argparse.ArgumentParser()
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--uds")
    parser.add_argument("--slots", type=int, default=10**6)
    parser.add_argument("--seconds", type=float, default=0.0)
    parser.add_argument("--slow-one-in", type=int, default=0)
    given, _ = parser.parse_known_args(arguments)

    async def serve():
        engine = StandInEngine(script, given.slots, given.seconds, given.slow_one_in, keeps=False)
        engine.pages.update(pages)
        await engine.listen(given.port, given.host, given.uds)
        print(f"Listening at {given.uds or engine.url}", flush=True)
        await asyncio.Event().wait()

    asyncio.run(serve())


if __name__ == "__main__":
    main()
