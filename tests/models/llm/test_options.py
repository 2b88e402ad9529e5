"""What is refused before an engine starts."""

import json
import re

import pytest

from shardrun.config.loading import gather
from shardrun.config.model import read_model
from shardrun.errors import UsageError
from shardrun.models.llm.options import LlmOptions
from shardrun.models.llm.replies import CHAT

URL = "http://127.0.0.1:1/v1"
CLOSED = {"properties": {"label": {}}, "additionalProperties": False}


def model(**given):
    return read_model(gather({"model": "llm:m"} | given, {})[0])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"option": ["prompt={title}"]}, "a file has only {text}"),
        ({"option": ["prompt=@absent.txt"]}, "Cannot read the prompt file absent.txt"),
        ({"option": ["prompt= "]}, "must be text"),
        ({"option": ["max_new_tokens=5"]}, "Did you mean 'max_tokens'?"),
        ({"option": ["temperature=-1"]}, "from 0 to 2"),
        ({"option": ["temperature=hot"]}, "a number"),
        ({"option": ["body={top_k: 1}"]}, "-o body is not valid JSON"),
        ({"option": ["body=[1]"]}, "must be a JSON object"),
        ({"option": ['body={"stream": true}']}, "cannot hold 'stream'"),
        ({"option": ['body={"seed": 1}', "seed=2"]}, "another -o has set that"),
        ({"option": ['schema={"type": "text"}']}, "not a valid JSON Schema: at $.type"),
        ({"option": ['schema={"label": "good"}']}, "asks for nothing"),
        ({"option": ['schema={"items": {"$ref": "http://127.0.0.1:1/s"}}']}, "refers to http://127.0.0.1:1/s"),
        ({"option": ['schema={"$dynamicRef": "http://127.0.0.1:1/s#a"}']}, "refers to http://127.0.0.1:1/s"),
        ({"option": ['schema={"$ref": "#"}']}, "leads only to itself"),
        ({"option": ['schema={"properties": {"a": {"anyOf": [{"$ref": "#/properties/a"}]}}}']}, "only to itself"),
        ({"option": ["schema=" + '{"not":' * 400 + "{}" + "}" * 400]}, "nested too deeply"),
        ({"option": ['schema={"required": ["a"], "items": {"$ref": "#/required"}}']}, "not a schema"),
        (
            {"option": ['schema={"required": ["a"], "properties": {"a": {"type": "integer", "enum": ["1"]}}}']},
            "no value fits",
        ),
        ({"option": [f"schema={json.dumps(CLOSED | {'required': ['lable']})}"]}, "Did you mean 'label'?"),
        ({"option": ['body={"top_p": NaN}']}, "-o body is not valid JSON"),
        ({"option": ["prompt=Sum up {text:.100}"]}, "Did you mean {text}?"),
        ({"option": ["size=9"], "split": 5}, "-o size is for images"),
        ({"option": ["choices=good"]}, "two or more different labels"),
        ({"option": ["choices=a,b, a"]}, "two or more different labels"),
        ({"option": ["choices=a,,b"]}, "two or more different labels"),
        ({"option": {"choices": [["a"], "b"]}}, "two or more different labels"),
        ({"option": ["choices=[a,b]"]}, "a list in JSON"),
        ({"option": ["choices=a,b", 'schema={"type": "string"}']}, "-o schema does not go with -o choices"),
        ({"option": ["choices=a,b", "temperature=0.7"]}, "To draw labels, add -o n"),
        ({"option": ["choices=a,b", 'body={"stop": "a"}']}, "cannot hold 'stop'"),
        ({"option": ["choices=a,b", 'body={"response_format": {}}']}, "another -o has set that"),
        ({"option": ["n=0"]}, "a whole number"),
        ({"option": ["n=3", "temperature=0"]}, "one answer 3 times"),
        ({"option": ["n=3", 'body={"temperature": 0}']}, "one answer 3 times"),
        ({"option": ['body={"n": 3}']}, "give -o n"),
        ({"option": ["n=3"], "suffix": ".txt"}, "cannot write '.txt'"),
        ({"suffix": ".npy"}, "cannot write '.npy'"),
        ({"task": "embed"}, "--task does not go with llm:"),
        ({"batch_size": 4}, "Use --concurrency"),
        ({"cpu_fallback": True}, "--cpu-fallback does not go"),
        ({"serve": "vlm"}, "Did you mean 'vllm'?"),
        ({"serve": "vllm --host=0.0.0.0"}, "Leave --host=0.0.0.0 out"),
        ({"serve": "vllm 'a"}, "a quote in it is not closed"),
        ({"serve": "transformers", "gpus_per_worker": 2}, "cannot spread a model"),
        ({"serve": "mine {port}", "gpu_memory": 0.5}, "--gpu-memory cannot be passed on to mine"),
        ({"serve": "vllm", "endpoint": URL}, "--serve does not go with --endpoint"),
        ({"endpoint": "host:8000"}, "must be a URL"),
        ({"endpoint": URL, "gpus": "0"}, "takes no GPU"),
        ({"model": "timm:resnet18", "endpoint": URL}, "--endpoint is for --model llm:NAME"),
        ({"model": "timm:resnet18", "concurrency": 4}, "--concurrency is for llm: and `async def`"),
    ],
)
def test_a_mistake_is_named(given, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        model(**given)


def test_a_schema_is_the_same_from_a_file_as_saved_on_windows_from_text_and_from_a_table(tmp_path):
    schema = {"$defs": {"é": {"enum": ["ü"]}}, "properties": {"z": {"$ref": "#/$defs/é"}, "a": True}}
    (file := tmp_path / "s.json").write_text(json.dumps(schema, ensure_ascii=False, indent=1), "utf-16", newline="\r\n")
    forms = (schema, json.dumps(schema), file, f"@{file}")
    assert {model(option={"schema": form}).options["schema"] for form in forms} == {
        json.dumps(schema, ensure_ascii=False)
    }


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"children": {"items": {"$ref": "#"}}}, "$defs": {"a": {"$id": "a", "items": {"$ref": "#"}}}},
        {"type": "array", "items": {"enum": []}},
        {"$schema": "http://json-schema.org/draft-07/schema#", "dependencies": {"a": {"required": ["b"]}, "c": ["a"]}},
    ],
)
def test_an_odd_schema_that_can_work_is_taken(schema):
    assert json.loads(model(option={"schema": schema}).options["schema"]) == schema


def test_a_repeated_option_gets_a_warning(caplog):
    assert model(option=["seed=1", "seed=2"]).options == {"seed": 2}
    assert "-o seed is given more than once" in caplog.text


def test_choices_are_the_same_from_a_text_from_json_and_from_a_list():
    forms = ("1, 2.5,très bien", '[1, "2.5", "très bien"]', [1, 2.5, "très bien"], ("1", "2.5", "très bien"))
    assert {model(option={"choices": form}).options["choices"] for form in forms} == {'["1", "2.5", "très bien"]'}


@pytest.mark.parametrize(
    ("option", "limit", "is_fixed"),
    [
        ({"choices": "a,bcd"}, 36, True),
        ({"choices": "a,bcd", "max_tokens": 900}, 900, True),
        ({"choices": "a,bcd", "body": {"max_completion_tokens": 900}}, None, True),
        ({"choices": "a,bcd", "n": 3}, 36, False),
        ({"n": 3, "seed": 0}, None, True),
    ],
)
def test_choices_bound_an_answer_and_equal_rows_share_one_unless_it_is_drawn_freely(option, limit, is_fixed):
    options = LlmOptions("m", model(option=option).options)
    assert (options.fields(CHAT).get("max_tokens"), options.is_fixed) == (limit, is_fixed)
