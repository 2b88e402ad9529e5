import asyncio
import time
from email.utils import formatdate

import pytest

from shardrun.errors import DroppedError, ItemError, ServerError, ShardrunError, UnavailableError, UsageError
from shardrun.models.llm import client as client_module
from shardrun.models.llm.client import EngineClient
from shardrun.models.llm.replies import NoImagesError, RejectedRequestError
from tests.services.engine import HANG_UP, Reply, StandInEngine, answer, refusal


def post(address, key=""):
    async def call():
        client = EngineClient(address, key)
        try:
            return await client.post("chat/completions", b'{"input": "x"}')
        finally:
            await client.close()

    return asyncio.run(call())


def error_of(reply):
    with StandInEngine(lambda _: reply) as engine, pytest.raises(ShardrunError) as raised:
        post(engine.url)
    return raised.value


@pytest.mark.parametrize(
    ("reply", "kind", "words"),
    [
        (refusal(400, "the request exceeds the available context size"), ItemError, "too long"),
        (Reply(400, {"detail": "The prompt has 9000 tokens, but"}), ItemError, "too long"),
        (Reply(400, {"object": "error", "message": "exceeds the maximum allowed length"}), ItemError, "too long"),
        (Reply(413, "<html><h1>Too Large</h1></html>"), ItemError, "HTTP 413: Too Large."),
        (refusal(429, "Request too large for m: limit 10"), ItemError, "too long"),
        (Reply(400, {"error": "no good"}), RejectedRequestError, "HTTP 400: no good."),
        (Reply(500, "Internal Server Error"), ServerError, "HTTP 500: Internal"),
        (refusal(500, "Context size has been exceeded."), ServerError, "Context"),
        (Reply(200, "[1]"), ServerError, "not a JSON object"),
        (refusal(500, "image input is not supported"), NoImagesError, "takes no images"),
        (refusal(400, "Model only supports text input"), NoImagesError, "takes no images"),
        (refusal(402, "Too much in flight.", Retry_After="1"), UnavailableError, "busy"),
        (refusal(402, "No credit."), UsageError, "no quota"),
        (Reply(307, "", (("Location", "http://127.0.0.1:1/"),)), UsageError, "redirects to http://127.0.0.1:1/"),
        (Reply(502, ""), DroppedError, "HTTP 502"),
        (HANG_UP, DroppedError, "does not answer"),
    ],
)
def test_whose_fault_a_reply_is(reply, kind, words):
    error = error_of(reply)
    assert (type(error), words in str(error)) == (kind, True)


def test_retry_after_in_each_of_its_forms():
    def wait(**headers):
        return error_of(refusal(429, "Wait.", **headers)).retry_after

    assert (wait(Retry_After="3"), wait(retry_after_ms="250", Retry_After="3")) == (3, 0.25)
    assert (wait(), wait(Retry_After="soon"), wait(Retry_After="nan")) == (None, None, None)
    assert 900 < wait(Retry_After=formatdate(time.time() + 1000, usegmt=True)) <= 1000


def test_a_reply_past_the_limit_fails_and_leaves_room_for_the_next(monkeypatch):
    monkeypatch.setattr(client_module, "_MOST_BYTES", 1 << 20)

    async def calls(address):
        client = EngineClient(address, "")
        with pytest.raises(ServerError, match="over 1 MiB"):
            await client.post("chat/completions", b'{"input": 1100000}')
        replies = [await client.post("chat/completions", b'{"input": 900000}') for _ in range(2)]
        await client.close()
        return [len(reply.answers[0].text) for reply in replies]

    with StandInEngine(lambda asked: answer("a" * asked.body["input"])) as engine:
        assert asyncio.run(calls(engine.url)) == [900000] * 2


def test_one_closed_connection_is_no_outage():
    with StandInEngine(lambda _: HANG_UP if len(engine.asked) == 1 else None) as engine:
        assert post(engine.url).answers[0].text == "re: x"


@pytest.mark.parametrize(
    ("path", "asked"),
    [
        ("", "/v1/chat/completions"),
        ("/v1/", "/v1/chat/completions"),
        ("/v1/chat/completions", "/v1/chat/completions"),
        ("/openai/m?api-version=1", "/openai/m/chat/completions?api-version=1"),
    ],
)
def test_an_endpoint_as_people_type_it(path, asked, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")  # not for loopback
    monkeypatch.setenv("no_proxy", "")
    with StandInEngine() as engine:
        post(engine.url.removesuffix("/v1") + path)
    assert (engine.asked[0].path, "authorization" in engine.asked[0].headers) == (asked, False)


def test_a_password_in_the_address_is_sent_and_never_shown():
    with StandInEngine(lambda _: Reply(200, "no, pass-word")) as engine, pytest.raises(ServerError) as raised:
        post(engine.url.replace("//", "//me:pass-word@"), "a-key-too")
    assert engine.asked[0].headers["authorization"].startswith("Basic ")
    assert "pass-word" not in str(raised.value)
