"""Only an answer is a result: the handler, in process, against the replies that engines give."""

import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardrun.errors import (
    BadAnswerError,
    DroppedError,
    ItemError,
    ServerError,
    ShardrunError,
    UnavailableError,
    UsageError,
)
from shardrun.models.llm.client import EngineClient
from shardrun.models.llm.handler import LlmHandler
from shardrun.models.llm.options import LlmOptions
from shardrun.models.llm.replies import CHAT, COMPLETIONS, EMBEDDINGS, RESPONSES, RejectedRequestError, read_reply
from shardrun.models.llm.requests import RequestMaker
from tests.services.engine import Reply, StandInEngine, answer, refusal

ROUTES = (CHAT, COMPLETIONS, EMBEDDINGS, RESPONSES)
SCHEMA = {"type": "object", "properties": {"x": {"type": "integer"}}}


def read(route, body, status=200):
    reply = read_reply(route, status, {}, json.dumps(body).encode(), str)
    for each in reply.answers:
        each.check()
    return reply.answers[0]


def response(*output, status="completed", **more):
    return {"status": status, "error": None, "output": list(output), **more}


def message(text):
    return {"type": "message", "content": [{"type": "output_text", "text": text}]}


def batch_row(route, **body):
    return {"custom_id": "a", "url": f"/v1/{route}", "body": body}


def results(engine, *rows, **options):
    """Send the rows at once. Return each one's result, or its error."""

    async def run():
        client = EngineClient(engine.url, "")
        handler = LlmHandler(LlmOptions("m", options), client, None)
        found = await asyncio.gather(*(handler.predict(handler.load(row)) for row in rows), return_exceptions=True)
        await handler.close()
        return found

    return asyncio.run(run())


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ({"error": {"code": 429, "message": "x"}}, UnavailableError),
        ({"error": {"code": "429", "message": "x"}, "choices": [{"message": {"content": ""}}]}, UnavailableError),
        ({"choices": [{"message": {"content": "half"}, "error": {"code": 502, "message": "x"}}]}, DroppedError),
        ({"object": "error", "code": 400, "message": "x"}, RejectedRequestError),
        ({"error": {"type": "insufficient_quota"}}, UsageError),
        ({"error": "x"}, ServerError),
        (response(status="failed", error={"code": "rate_limit_exceeded", "message": "x"}), UnavailableError),
        (response(status="failed", error={"code": "server_error", "message": "x"}), ServerError),
        (response(message("half"), status="cancelled"), ServerError),
        ({"choices": [{}], "data": []}, ServerError),
        ({"choices": [{"finish_reason": "abort", "text": "half"}], "data": [{"embedding": [1, None]}]}, ServerError),
        ({"data": [{"embedding": [float("nan")]}]}, ServerError),
        ({}, ServerError),
    ],
)
def test_a_200_without_an_answer_counts_as_its_status_would_on_every_route(route, body, kind):
    with pytest.raises(ShardrunError) as raised:
        read(route, body)
    assert type(raised.value) is kind


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        (CHAT, answer(None).body, "empty"),
        (CHAT, answer(" \n").body, "empty"),
        (CHAT, answer(None, "length", reasoning="Let me").body, "before it began"),
        (CHAT, answer("<think>Let me", "length").body, "before it began"),
        (CHAT, answer([{"type": "thinking", "thinking": "Hm"}]).body, "empty"),
        (CHAT, {"choices": [{"finish_reason": "content_filter: RECITATION"}]}, "RECITATION"),
        (CHAT, answer(None, refusal="No.").body, "declined"),
        (CHAT, {"choices": [*answer("a").body["choices"], *answer("").body["choices"]]}, "empty"),
        (COMPLETIONS, {"choices": [{"text": "", "finish_reason": "stop"}]}, "empty"),
        (RESPONSES, response(), "empty"),
        (RESPONSES, response({"type": "web_search_call"}, message("")), "empty"),
        (RESPONSES, response({"type": "reasoning"}, status="incomplete"), "before it began"),
        (RESPONSES, response({"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}), "declined"),
        (
            RESPONSES,
            response(message("a"), status="incomplete", incomplete_details={"reason": "content_filter"}),
            "decl",
        ),
    ],
)
def test_an_empty_or_blocked_answer_is_the_items_error(route, body, words):
    with pytest.raises(BadAnswerError, match=words):
        read(route, body)


PARTS = [
    {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
    *({"type": "text", "text": t} for t in "39"),
]


@pytest.mark.parametrize(
    ("route", "body", "expected"),
    [
        (CHAT, answer(PARTS).body, ("39", "Hm.", False)),
        (CHAT, answer("<think>\nHm.\n</think>\n\n39").body, ("39", "Hm.", False)),
        (CHAT, answer("Hm.\n</think>\n\n39").body, ("39", "Hm.", False)),
        (CHAT, answer("3", "MAX_TOKENS").body, ("3", "", True)),
        (CHAT, answer("3", "end_turn").body, ("3", "", False)),
        (
            CHAT,
            {"choices": [answer("\n", "length").body["choices"][0] | {"logprobs": {"content": [{}]}}]},
            ("\n", "", True),
        ),
        (CHAT, answer("Write <think> and </think>.").body, ("Write <think> and </think>.", "", False)),
        (CHAT, answer("3", "length").body | {"error": None}, ("3", "", True)),
        (CHAT, answer(None, "tool_calls", tool_calls=[{"id": "1"}]).body, ("", "", False)),
        (COMPLETIONS, {"choices": [{"text": "", "logprobs": {"tokens": ["a"]}}]}, ("", "", False)),
        (RESPONSES, response({"type": "reasoning"}, message("3"), status="incomplete"), ("3", "", True)),
        (RESPONSES, response({"type": "function_call"}), ("", "", False)),
        (EMBEDDINGS, {"data": [{"embedding": [0.0]}, {"embedding": "AAAA"}]}, ("", "", False)),
    ],
)
def test_an_answer_is_read_in_each_of_its_forms(route, body, expected):
    found = read(route, body)
    assert (found.text, found.reasoning, found.is_cut_off) == expected


def test_a_gateways_error_gives_its_providers_cause():
    error = {"code": 400, "message": "Provider returned error", "metadata": {"raw": "the picture is over 5 MB"}}
    with pytest.raises(RejectedRequestError, match="over 5 MB"):
        read(CHAT, {"error": error}, 400)


KEYS = "error choices message content text type output status data embedding code finish_reason usage thinking"
VALUES = st.sampled_from([None, 0, 429, True, "", "a", "text", "message", "completed", "length"])
ODD = st.recursive(VALUES, lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(KEYS.split()), inner))


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.sampled_from(ROUTES), st.sampled_from(["error", "choices", "output", "data"]), st.lists(ODD, max_size=2))
def test_any_reply_gives_an_answer_or_an_error_of_ours(route, key, value):
    try:
        found = read(route, {key: value})
    except ShardrunError:
        return
    assert found.text.strip() or not found.needs_text


def test_the_limit_and_strict_are_put_as_the_engine_takes_them():
    def script(asked):
        if "max_tokens" in asked.body:
            return refusal(400, "'max_tokens' is not supported with this model. Use 'max_completion_tokens'.")
        if asked.body["response_format"]["json_schema"].get("strict"):
            return refusal(400, "Invalid schema: additionalProperties must be false.")
        return answer(json.dumps({"x": asked.body["max_completion_tokens"]}))

    with StandInEngine(script) as engine:
        found = results(engine, *"abcdefgh", max_tokens=99, schema=json.dumps(SCHEMA))
    assert [each["json"] for each in found] == [{"x": 99}] * 8
    assert engine.asked[0].body["response_format"]["json_schema"]["strict"] is True


def test_a_rows_own_words_change_nothing_for_the_others():
    with StandInEngine(lambda asked: refusal(400, asked.prompt) if "_" in asked.prompt else None) as engine:
        (error,) = results(engine, "max_completion_tokens", max_tokens=9)
    assert (type(error), [each.body["max_tokens"] for each in engine.asked]) == (RejectedRequestError, [9, 9])


def test_the_options_have_each_routes_own_names():
    options = {"max_tokens": 20, "system": "Be brief.", "schema": json.dumps(SCHEMA)}
    maker = RequestMaker(LlmOptions("m", options))

    def sent(route, **body):
        return json.loads(maker.for_item(batch_row(route, **body)).body)

    assert sent(RESPONSES, input="a", instructions="In French.", text={"verbosity": "low"}, background=True) == {
        "model": "m",
        "input": "a",
        "max_output_tokens": 20,
        "instructions": "Be brief.\n\nIn French.",
        "text": {
            "verbosity": "low",
            "format": {"type": "json_schema", "name": "answer", "schema": SCHEMA, "strict": True},
        },
    }
    assert sent(EMBEDDINGS, input="a") == {"model": "m", "input": "a"}
    assert "max_tokens" not in sent(CHAT, messages=[], max_completion_tokens=5)
    with pytest.raises(ItemError, match="-o system cannot be added"):
        sent(COMPLETIONS, prompt="a")


def test_an_answer_from_responses_is_held_to_the_schema():
    with StandInEngine(lambda asked: Reply(200, response(message(asked.prompt)))) as engine:
        rows = (batch_row(RESPONSES, input=text) for text in ('{"x": 1}', '{"x": "one"}'))
        good, bad = results(engine, *rows, schema=json.dumps(SCHEMA))
    assert (good["json"], type(bad)) == ({"x": 1}, BadAnswerError)


def test_a_call_of_a_tool_is_not_held_to_the_schema():
    with StandInEngine(lambda _: Reply(200, response({"type": "function_call"}))) as engine:
        (found,) = results(engine, batch_row(RESPONSES, input="a"), schema=json.dumps(SCHEMA))
    assert found["response"]["output"] == [{"type": "function_call"}]


def test_each_text_needs_its_vector():
    with StandInEngine(lambda _: Reply(200, {"data": [{"embedding": [1.0]}]})) as engine:
        found = results(engine, *(batch_row(EMBEDDINGS, input=texts) for texts in ("a", [1, 2], ["a"], ["a", "b"])))
    assert list(map(type, found)) == [dict, dict, dict, ServerError]


def test_an_image_in_a_batch_row_costs_only_that_row():
    with StandInEngine(lambda _: refusal(400, "m is not a multimodal model")) as engine:
        (error,) = results(engine, batch_row(CHAT, messages=[{"role": "user", "content": []}]))
    assert type(error) is ItemError


@pytest.mark.parametrize(("host", "is_it"), [("openrouter.ai", True), ("eu.openrouter.ai", True), ("127.0.0.1", False)])
def test_openrouter_is_told_to_keep_prompts_whole(host, is_it):
    body = json.loads(RequestMaker(LlmOptions("m", {}), f"https://{host}/api/v1").for_item("a").body)
    assert (body.get("transforms") == [], "plugins" in body) == (is_it, is_it)


@pytest.mark.parametrize("cuts_to", [100, 52])
def test_a_prompt_that_ollama_cut_is_the_rows_error(cuts_to):
    def script(asked):
        lengths = [len(each["content"].split()) for each in asked.body["messages"]]
        while len(lengths) > 1 and sum(lengths) > 100:
            del lengths[0]
        return answer("ok", prompt_tokens=sum(lengths) if sum(lengths) <= 100 else cuts_to)

    def chat(*lengths):
        return batch_row(CHAT, messages=[{"role": "user", "content": "a " * length} for length in lengths])

    whole, cut = [chat(5), chat(52), chat(90), chat(5, 5, 5)], [chat(101), chat(5000), chat(99), chat(99, 5, 5)]
    with StandInEngine(script) as engine:
        engine.pages["/api/ps"] = Reply(200, {"models": [{"name": "m:latest", "context_length": 100}]})
        found = results(engine, *whole, *cut)
    assert [each["text"] for each in found[:4]] == ["ok"] * 4
    assert all("OLLAMA_CONTEXT_LENGTH" in str(each) for each in found[4:])
    assert engine.prompts.count("a " * 5) == 5  # only the chats of several turns were asked twice
