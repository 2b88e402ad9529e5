"""`-o choices`, `-o n` and dotted names, against the stand-in engine."""

import csv
import json
import math
import re

import pytest

from tests.services.engine import Reply, StandInEngine, answer, refusal, spelt

ROWS = ("--split", 10, "-o", "prompt={text}")
THREE = ("-o", "choices=very good,very bad,fine")
OPEN, CLOSE = ('{"', "label", '":"'), '"}'


@pytest.fixture
def engine(lab):
    with StandInEngine(models=["m"]) as engine:
        lab.env |= {"SHARDRUN_MODEL": "llm:m", "SHARDRUN_ENDPOINT": engine.url, "SHARDRUN_GPUS": None}
        lab.inputs({"t.csv": "id,text\n1,one\n"})
        yield engine


def result(lab):
    (record,) = lab.collected()
    return record["result"]


def scores(lab):
    return [(each["label"], round(each["score"], 6)) for each in result(lab).get("predictions", ())]


def flat(lab, *options):
    lab.command("collect", "--flat", *options, "out", "flat.csv")
    return list(csv.DictReader((lab.path / "flat.csv").read_text("utf-8-sig").splitlines()))


def test_one_bounded_request_gives_the_likeliest_label_and_scores_for_collect_and_the_report(lab, engine):
    engine.script = lambda _: spelt(*OPEN, {"very": 0.6, "fine": 0.4}, {" good": 0.6, " bad": 0.4}, CLOSE)
    lab.run(*ROWS, *THREE)
    (asked,) = engine.asked
    assert (asked.body["max_tokens"], asked.body["temperature"], asked.prompt) == (42, 0, "one")
    assert asked.body["response_format"]["json_schema"]["schema"]["properties"]["label"]["enum"][0] == "very good"
    assert (result(lab)["label"], result(lab)["text"]) == ("fine", "fine")
    assert scores(lab) == [("fine", 0.4), ("very good", 0.36), ("very bad", 0.24)]
    assert [(row["label"], round(float(row["score"]), 6)) for row in flat(lab, "--top", 1)] == [("fine", 0.4)]
    lab.command("report", "out", "page.html")
    assert "0.360" in (lab.path / "page.html").read_text()


@pytest.mark.parametrize(
    ("owner", "expected"),
    [("openai", [("fine", 0.6)]), ("vllm", [("fine", 0.6), ("very bad", 0.3), ("very good", 0.1)])],
)
def test_labels_that_part_off_the_path_are_asked_for_again_only_where_that_is_exact(lab, engine, owner, expected):
    def script(asked):
        if "fine" in json.dumps(asked.body):
            return spelt(*OPEN, {"fine": 0.6, "very": 0.4}, CLOSE)
        return spelt(*OPEN, "very", {" bad": 0.75, " good": 0.25}, CLOSE)

    engine.script, engine.owner = script, owner
    lab.run(*ROWS, *THREE)
    requests = 2 if owner == "vllm" else 1
    assert (scores(lab), len(engine.asked), result(lab)["usage"]["prompt_tokens"]) == (expected, requests, 7 * requests)


def test_llama_server_is_asked_only_for_the_labels_that_can_matter(lab, engine):
    likely = {"": {"a": 0.5, "b": 0.25, "z": 1e-6}, "a": {"$": 0.4, "b": 0.2}, "ab": {"$": 0.5}, "b": {"$": 1.0}}

    def script(asked):  # each letter is a token
        if asked.path == "/apply-template":
            return Reply(200, {"prompt": "$".join(each["content"] for each in asked.body["messages"])})
        if asked.path == "/tokenize":
            return Reply(200, {"tokens": [{"id": ord(each), "piece": each} for each in asked.body["content"]]})
        text = "".join(chr(int(each)) for each in re.findall(r"\d+", asked.body["grammar"]))
        reply, content = answer(text), []
        for at, letter in enumerate(text + "$"):
            shown = {
                key: {"id": ord(key), "token": key, "logprob": math.log(p)} for key, p in likely[text[:at]].items()
            }
            content.append(shown[letter] | {"top_logprobs": list(shown.values())})
        reply.body["choices"][0]["logprobs"] = {"content": content}
        return reply

    engine.script, engine.owner = script, "llamacpp"
    lab.run(*ROWS, "-o", "choices=a,ab,b,c,d,e,f", "--budget", 1000)
    assert scores(lab) == [("b", 0.5), ("a", 0.4), ("ab", 0.1), *((each, 0) for each in "cdef")]
    forced = [each.body for each in engine.asked if each.path == "/v1/chat/completions"]
    assert ([each["max_tokens"] for each in forced], forced[0]["logit_bias"]) == ([2, 2, 3], {str(ord("$")): 100})


def test_an_engine_that_is_not_held_gives_no_score_and_no_other_answer(lab, engine):
    lab.inputs({"t.csv": "text\nFine.\nIt is not fine\n"})
    engine.script = lambda asked: spelt({asked.prompt: 0.9, "very": 0.1})
    assert "have no scores" in lab.run(*ROWS, *THREE, code=1).stderr
    first, second = lab.collected()
    assert (first["result"]["label"], "predictions" in first["result"]) == ("fine", False)
    assert ("none of the choices" in second["error"], "result" in second) == (True, False)


@pytest.mark.parametrize("refused", [("logprobs", "temperature", "max_tokens"), ("response_format",), ("top",)])
def test_what_an_engine_refuses_of_choices_is_left_out(lab, engine, refused):
    def script(asked):
        if refused == ("top",) and asked.body["top_logprobs"] > 5:
            return refusal(400, "top_logprobs must be 5 or less.")
        for key in asked.body.keys() & refused:
            return refusal(400, "Use max_completion_tokens." if key == "max_tokens" else f"Unsupported: '{key}'.")
        return spelt(*OPEN, "fine", CLOSE) if "logprobs" in asked.body else answer('{"label": "fine"}')

    engine.script = script
    lab.run(*ROWS, *THREE)
    assert (result(lab)["label"], bool(scores(lab))) == ("fine", "logprobs" not in refused)
    assert all(each.body.get("max_tokens", each.body.get("max_completion_tokens")) == 42 for each in engine.asked)


def test_a_files_output_is_its_label_and_batch_requests_are_refused(lab, engine):
    lab.inputs({"a.txt": "Hello", "b.jsonl": '{"custom_id": "a", "body": {}}\n'})
    assert "batch requests" in lab.run("--split", 5, "--include", "*.jsonl", *THREE, code=2).error
    engine.script, lab.out = lambda _: answer('{"label": "fine"}'), lab.path / "other"
    lab.run(*THREE, "--suffix", ".txt")
    assert (lab.out / "a.txt.txt").read_text().strip() == "fine"


@pytest.mark.parametrize(
    ("kind", "requests"), [("follows", [3]), ("ignores", [3, 1, 1]), ("refuses", [3, 1, 1, 1]), ("llamacpp", [1, 1, 1])]
)
def test_n_answers_come_whatever_the_engine_makes_of_n(lab, engine, kind, requests):
    said = iter(["bad", "good", "good"])

    def script(asked):
        if kind == "refuses" and "n" in asked.body:
            return refusal(400, "'n' must be 1.")
        count = asked.body.get("n", 1) if kind == "follows" else 1
        replies = [answer("bad" if asked.is_trial else next(said)).body for _ in range(count)]
        return Reply(200, replies[0] | {"choices": [each["choices"][0] for each in replies]})

    engine.script, engine.owner = script, kind
    lab.run(*ROWS, "-o", "n=3", "-o", "choices=good,bad")
    assert [each.body.get("n", 1) for each in engine.asked if not each.is_trial] == requests
    assert (result(lab)["label"], [each["label"] for each in result(lab)["answers"]]) == (
        "good",
        ["bad", *["good"] * 2],
    )
    assert result(lab)["usage"]["prompt_tokens"] == (7 if kind == "follows" else 21)
    assert [row["text"] for row in flat(lab)] == ["bad", "good", "good"]
    lab.command("report", "out", "page.html")
    assert "2 of 3: good" in (lab.path / "page.html").read_text()


def test_each_answer_has_its_own_seed_and_none_is_paid_for_twice(lab, engine):
    trouble = {2: answer(""), 3: refusal(429, "Slow down.", Retry_After="0")}
    engine.script = lambda asked: trouble.get(len(engine.asked)) or answer(str(asked.body["seed"]), "length")
    lab.run(*ROWS, "-o", "n=3", "-o", "seed=0")
    assert [each.body["seed"] for each in engine.asked if not each.is_trial] == [0, 1, 2, 2, 3]
    assert [each["text"] for each in result(lab)["answers"]] == ["0", "2", "3"]
    assert lab.collected()[0]["cut_off"]


@pytest.mark.parametrize("form", ["out.jsonl", "out.parquet", "t.jsonl", "t.parquet", "t.csv"])
def test_one_jobs_results_are_the_next_ones_table(lab, engine, form):
    lab.inputs({"t.csv": "text\none\ntwo\nthree\nfour\nlong\n"})
    engine.script = lambda asked: refusal(413, "Too long.") if asked.prompt in ("one", "long") else None
    where, suffix = form.split(".")
    lab.run("--split", 2, *(("--suffix", f".{suffix}") if where == "out" else ()), code=1)
    if where != "out":
        (lab.path / "collected").mkdir()
        lab.command("collect", "out", f"collected/{form}", code=None)
    lab.inp, lab.out = lab.path / ("out" if where == "out" else "collected"), lab.path / "wrong"
    engine.asked.clear()
    assert "Did you mean 'result.text'?" in lab.run("--split", 9, "-o", "prompt={result.txt}", code=2).error
    assert not engine.asked
    lab.out = lab.path / "next"
    lab.run("--split", 9, "-o", "prompt={Result.text} {result.usage.prompt_tokens}", code=1)
    texts = [record.get("result", {}).get("text") for record in lab.collected()]
    assert texts == [None, "re: re: two 7", "re: re: three 7", "re: re: four 7", None]


def test_only_a_change_to_the_named_field_is_asked_for_again(lab, engine):
    def run(*cells):
        lab.inputs({"t.jsonl": "".join(json.dumps({"cell": cell}) + "\n" for cell in cells)})
        lab.run("--split", 9, "--include", "*.jsonl", "-o", "prompt={cell.a}")

    run({"a": "one", "b": 1}, {"a": "two", "b": 2})
    engine.asked.clear()
    run({"a": "one", "b": 30}, {"a": "three", "b": 2})
    assert engine.prompts == ["three"]
