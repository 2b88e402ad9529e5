import pytest

from shardrun.errors import UsageError
from shardrun.models.llm.requests import as_bytes
from shardrun.models.llm.worst_case import worst_case


def chat(content, **more):
    return worst_case("chat/completions", as_bytes({"messages": [{"role": "user", "content": content}], **more}))


def test_a_prompt_has_no_more_tokens_than_bytes_and_each_answer_its_limit():
    empty = chat("", max_tokens=7)
    assert chat("é" * 500, max_tokens=7) == (empty.prompt + 1000, 7)
    assert chat("", max_completion_tokens=9, n=3).completion == 27
    assert worst_case("completions", as_bytes({"prompt": ["a", "b"], "max_tokens": 5, "best_of": 2})).completion == 20
    assert worst_case("embeddings", as_bytes({"input": "a"})).completion == 0


@pytest.mark.parametrize("url", ["http://host/a.png", "data:image/png;base64," + "A" * 300_000])
def test_an_image_counts_the_same_whatever_its_size(url):
    assert 50_000 < chat([{"type": "image_url", "image_url": {"url": url}}], max_tokens=1).prompt < 50_300


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({}, "max_tokens"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": 5, "tools": [{"type": "web_search"}]}, "web_search"),
        ({"max_tokens": 5, "previous_response_id": "r1"}, "previous_response_id"),
        ({"max_tokens": 5, "input": [{"content": [{"type": "input_file", "file_id": "f"}]}]}, "file_id"),
    ],
)
def test_a_request_without_a_bound_is_refused_by_its_cause(more, cause):
    with pytest.raises(UsageError, match=cause):
        chat("", **more)


def test_the_names_in_a_schema_or_a_function_are_only_text():
    schema = {"properties": {"file_id": {"type": "string"}}}
    tools = [{"type": "function", "function": {"parameters": schema}}]
    assert chat("", max_tokens=5, tools=tools, response_format={"json_schema": schema}).completion == 5
