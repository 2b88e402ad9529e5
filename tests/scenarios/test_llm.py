"""`llm:` with `--endpoint`, against a stand-in engine whose every reply the test decides."""

import asyncio
import base64
import io
import json
import signal
from collections import Counter

import pytest
from PIL import Image

from tests.lab import numbered, until
from tests.services.engine import HANG_UP, Reply, StandInEngine, answer, refusal

ROWS = ("--split", 10, "-o", "prompt={text}")
KEY = "sk-a-secret-for-tests"
SCHEMA = {"type": "object", "properties": {"label": {"enum": ["good", "bad"]}}, "required": ["label"]}


@pytest.fixture
def engine(lab):
    with StandInEngine() as engine:
        lab.env |= {"SHARDRUN_MODEL": "llm:m", "SHARDRUN_ENDPOINT": engine.url, "OPENAI_API_KEY": KEY}
        lab.env["SHARDRUN_GPUS"] = None
        lab.inputs({"t.csv": numbered(30)})
        yield engine


def errors(lab):
    return {record["row"]: record["error"] for record in lab.collected() if "error" in record}


def assert_all_answered(lab, rows=30):
    assert [record["result"]["text"] for record in lab.collected()] == [f"re: word {at}" for at in range(rows)]


def assert_nothing_blamed(lab):
    now = lab.status()
    assert (now["failed"], now["rows"]["failed"], lab.placeholders()) == (0, 0, [])


@pytest.mark.fresh
def test_rows_are_filled_in_sent_once_and_counted(lab, engine):
    lab.inputs({"t.csv": "id,Title,text\n1,{text},a {{id}} é\n2,b,=1+1\n"})
    (lab.path / "system.txt").write_bytes(b"\xef\xbb\xbfYou judge {id}.\r\n")
    options = ['prompt={title}|{text}|{{id}}|{"a": 1}', "system=@system.txt", "max_tokens=9", "temperature=0", "seed=0"]
    run = lab.run("--split", 5, *(f"-o{each}" for each in options), "-o", 'body={"top_k": 2}')
    first = min(engine.asked, key=lambda each: each.body["messages"][0]["content"])
    prompt = '{text}|a {{id}} é|{id}|{"a": 1}'
    messages = [{"role": "system", "content": "You judge 1."}, {"role": "user", "content": prompt}]
    assert first.body == {"model": "m", "max_tokens": 9, "temperature": 0, "seed": 0, "top_k": 2, "messages": messages}
    assert (first.path, first.headers["authorization"], len(engine.asked)) == (
        "/v1/chat/completions",
        f"Bearer {KEY}",
        2,
    )
    usage = {"prompt_tokens": 7, "completion_tokens": 3}
    assert lab.collected()[0]["result"] == {"text": f"re: {prompt}", "finish_reason": "stop", "usage": usage}
    assert "No GPU" not in run.stderr
    assert "14 tokens in prompts and 6 in answers" in run.stderr
    assert "14 tokens in prompts and 6 in answers" in lab.command("status", "out").stdout
    assert lab.status()["tokens"] == {"prompt_tokens": 14, "completion_tokens": 6}


def test_limit_estimates_the_tokens_and_machines_may_differ_in_their_engines(lab, engine):
    assert "the whole job uses 210 tokens in prompts and 90 in answers" in lab.run(*ROWS, "--limit", 10).stderr
    with StandInEngine() as other:
        lab.run(*ROWS, "--endpoint", other.url.removesuffix("/v1"), "--concurrency", 2)
    assert (len(engine.asked), len(other.asked), lab.status()["tokens"]["prompt_tokens"]) == (10, 20, 210)
    assert_all_answered(lab)


def test_an_edited_prompt_file_is_another_job(lab, engine):
    file, start = lab.path / "p.txt", "Some words. " * 100
    file.write_text(start + "Old: {text}")
    lab.run("--split", 10, "-o", "prompt=@p.txt", "--limit", 1)
    file.write_text(start + "New: {text}")
    error = lab.run("--split", 10, "-o", "prompt=@p.txt", code=2).error
    assert ("Old: {text}" in error, "New: {text}" in error, len(error) < 600) == (True, True, True)


def test_text_files_and_upright_images_give_the_text_alone_by_suffix(lab, engine):
    exif = Image.Exif()
    exif[274] = 6
    Image.new("RGB", (40, 20)).save(lab.inp / "turned.jpg", exif=exif)
    lab.inputs({"a.txt": "café\r\n".encode("utf-16"), "cut.jpg": b"\xff\xd8\xff"})
    lab.run("-o", "prompt=Describe.", "--suffix", ".md", code=1)
    assert ((lab.out / "turned.jpg.md").read_text(), list(lab.failures())) == ("re: Describe.", ["cut.jpg"])
    url = engine.asked[0].body["messages"][0]["content"][0]["image_url"]["url"]
    assert Image.open(io.BytesIO(base64.b64decode(url.removeprefix("data:image/jpeg;base64,")))).size == (20, 40)
    lab.out = lab.path / "texts"
    lab.run("-o", "prompt=<{text}>", "--suffix", ".txt")
    assert (lab.outputs(), (lab.out / "a.txt.txt").read_text()) == (["a.txt.txt"], "re: <café>")


@pytest.mark.parametrize(
    ("table", "prompt", "message"),
    [
        ({"t.csv": numbered(3)}, "{txet}", "There is no column 'txet'. Did you mean 'text'?"),
        ({"t.csv": "id,Why so?\n1,a\n"}, "{id}: {Why  so ?}", "Did you mean {Why so?}?"),
        ({"t.csv": numbered(3)}, "Label it.", "Say in -o prompt which columns of t.csv"),
        ({"t.jsonl": '{"a": 1}\n{"b": 2}\n'}, "{b} {c}", "The prompt has {c}. For the braces themselves, write {{c}}."),
        ({"t.txt": "one line\nanother one\n"}, "{title}", "There is no column 'title'"),
    ],
)
def test_a_name_that_is_no_column_is_refused_before_an_engine_starts(lab, table, prompt, message):
    lab.inputs(table)
    options = ("--model", "llm:m", "--serve", "touch started {port}", "--split", 2, "-o", f"prompt={prompt}")
    assert message in lab.run(*options, code=2).error
    assert not (lab.path / "started").exists()


JOB_WIDE = {
    "key": (refusal(401, f"Incorrect API key: {KEY}"), "refuses the key (HTTP 401: Incorrect API key: ***)"),
    "model": (refusal(404, "The model `m` does not exist."), "The model `m` does not exist"),
    "field": (Reply(422, {"detail": "Unexpected field: top_k"}), "Unexpected field: top_k"),
    "quota": (refusal(429, "Pay up.", "insufficient_quota"), "no quota left"),
}


@pytest.mark.parametrize(("fault", "answers_first", "code"), [*((fault, 0, 2) for fault in JOB_WIDE), ("key", 13, 75)])
def test_what_is_wrong_with_the_job_stops_it_and_blames_no_row(lab, engine, fault, answers_first, code):
    reply, message = JOB_WIDE[fault]
    engine.script = lambda _: reply if len(engine.asked) > answers_first else None
    run = lab.run(*ROWS, "--concurrency", 1, "-v", code=code)
    assert message in run.error
    assert_nothing_blamed(lab)
    written = [path.read_bytes() for path in lab.out.rglob("*") if path.is_file()]
    assert KEY.encode() not in b"".join([*written, run.stderr.encode()])
    engine.script, engine.asked = None, []
    lab.run(*ROWS)
    assert_all_answered(lab)
    assert len(engine.asked) == 30 - answers_first


@pytest.mark.parametrize("workers", [1, 2])
def test_when_the_quota_ends_the_requests_in_flight_are_awaited_and_kept(lab, engine, workers):
    async def script(asked):
        if asked.prompt == "word 29":
            while len(engine.asked) < 30:
                await asyncio.sleep(0.01)
            refused.append(asked)
            return JOB_WIDE["quota"][0]
        while not refused:
            await asyncio.sleep(0.01)
        return await asyncio.sleep(0.5 if asked.prompt.startswith("word 2") else 2.5)  # a stop waits for 1 s

    engine.script, refused = script, []
    error = lab.run(*ROWS, "--workers-per-gpu", workers, "--concurrency", 30 // workers + 5, code=75).error
    assert ("no quota left" in error, lab.status()["rows"]["done"]) == (True, 29)


def test_an_engine_of_one_model_that_answers_to_any_name_is_not_taken_for_another(lab, engine):
    engine.models = ["org/Large"]
    assert "serves org/Large, not small" in lab.run(*ROWS, "--model", "llm:small", code=2).error
    lab.run(*ROWS, "--model", "llm:large")


def test_a_rows_own_fault_costs_that_row(lab, engine):
    texts = [*(json.dumps(f"word {at}") for at in range(6)), "null", '""', '"\\ud800"', '"word 9"']
    (lab.inp / "t.csv").unlink()
    lab.inputs({"t.jsonl": "".join(f'{{"text": {text}}}\n' for text in texts) + '{"other": 1}\n'})
    replies = {
        "word 1": refusal(400, "This model's maximum context length is 512 tokens."),
        "word 2": refusal(400, "Something odd in this prompt."),
        "word 3": answer("", "content_filter"),
        "word 4": answer("It goes on and", "length", reasoning_content="hmm"),
    }
    engine.script = lambda asked: replies.get(asked.prompt)
    assert "cut off the input or the answer of 1 row" in lab.run(*ROWS, code=1).stderr
    causes = {1: "too long", 2: "odd", 3: "declined", 6: "no value", 7: "empty", 8: "surrogate", 10: "no column 'text'"}
    assert {row: causes[row] in error for row, error in errors(lab).items()} == dict.fromkeys(causes, True)
    kept = lab.collected()[4]["result"]
    assert (kept["text"], kept["finish_reason"], kept["reasoning"]) == ("It goes on and", "length", "hmm")


@pytest.mark.parametrize("suffix", [".md", ".json"])
def test_a_file_whose_answer_was_cut_off_is_marked_until_it_is_made_whole(lab, engine, suffix):
    lab.inputs({"a.txt": "long", "b.txt": "short", "c/d.txt": "long"})
    engine.script = lambda asked: answer("It goes", "length") if asked.prompt == "long" else None
    options = ("--suffix", suffix, "--drop-extension")
    assert "the answer of 2 items" in lab.run(*options).stderr
    assert "2 items cut off by the model: a.txt; c/d.txt" in lab.command("status", "out").stdout
    assert [record.get("cut_off") for record in lab.collected("--flat")] == [True, None, True]
    (lab.out / f"a{suffix}").unlink()
    assert lab.status()["cut_off"] == {"count": 1, "names": ["c/d.txt"]}
    lab.command("redo", "out", "--match", "c/*", "--yes")
    assert [path.name for path in lab.out.rglob("*.cut-off")] == [f".a{suffix}.cut-off"]
    engine.script = None
    lab.run(*options)
    assert (lab.status()["cut_off"]["count"], [list(each) for each in lab.collected()]) == (0, [["item", "result"]] * 3)


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_rows_that_were_cut_off_stay_marked_through_a_retry(lab, engine, suffix):
    replies = {"word 3": answer("It goes", "length"), "word 4": answer(""), "word 25": answer("So", "length")}
    engine.script = lambda asked: replies.get(asked.prompt)
    lab.run(*ROWS, "--suffix", suffix, code=1)
    replies["word 4"] = replies["word 3"]
    lab.command("retry", "out")
    lab.run(*ROWS, "--suffix", suffix)
    assert lab.status()["cut_off"] == {"count": 3, "names": [f"t.csv, row {row}" for row in (3, 4, 25)]}
    assert [record["row"] for record in lab.collected() if record.get("cut_off")] == [3, 4, 25]


def test_under_a_schema_a_bad_answer_is_retried_and_then_kept_in_the_error(lab, engine):
    (lab.path / "s.json").write_text(json.dumps(SCHEMA))
    long = '{"label": "' + "x" * 30_000
    bad = {"word 1": answer(long, "length"), "word 2": answer('{"label": "so-so"}'), "word 3": answer("Sure!")}

    def script(asked):
        first_of_four = asked.prompt == "word 4" and engine.prompts.count("word 4") == 1
        return answer("{}") if first_of_four else bad.get(asked.prompt, answer('{"label": "good"}'))

    engine.script = script
    lab.run(*ROWS, "-o", "schema=s.json", code=1)
    assert engine.asked[0].body["response_format"]["json_schema"]["schema"] == SCHEMA
    found = errors(lab)
    assert [found.pop(row).split("\nThe answer was: ")[1] for row in (1, 2, 3)] == [long, '{"label": "so-so"}', "Sure!"]
    assert (found, lab.collected()[4]["result"]["json"]) == ({}, {"label": "good"})
    assert sorted(prompt for prompt, count in Counter(engine.prompts).items() if count == 2) == [*bad, "word 4"]


@pytest.mark.parametrize("reply", [Reply(200, "<html>"), HANG_UP])
def test_an_engine_that_stays_broken_is_exit_75_and_blames_no_row(lab, engine, reply):
    engine.script = lambda _: reply if len(engine.asked) > 5 else None
    assert "Nothing was blamed" in lab.run(*ROWS, "--retries", 0, env={"_SHARDRUN_PATIENCE": "1"}, code=75).error
    assert_nothing_blamed(lab)
    assert lab.status()["rows"]["done"] == 5


def test_a_refused_row_is_told_from_the_job_in_json_mode(lab, engine):
    is_refused = lambda asked: "json" not in asked.prompt.lower() or asked.prompt.endswith("word 5")  # noqa: E731
    engine.script = lambda asked: refusal(400, "No.") if is_refused(asked) else None
    mode = 'body={"response_format": {"type": "json_object"}}'
    lab.run("--split", 10, "-o", "prompt=In JSON: {text}", "-o", mode, code=1)
    assert list(errors(lab)) == [5]


def test_a_batch_request_to_a_route_that_the_engine_lacks_costs_its_row(lab, engine):
    chat = {"custom_id": "a", "body": {"messages": [{"role": "user", "content": "hi"}]}}
    other = {"custom_id": "b", "url": "/v1/embeddings", "body": {"input": "hi"}}
    (lab.inp / "t.csv").unlink()
    lab.inputs({"t.jsonl": f"{json.dumps(chat)}\n{json.dumps(other)}\n"})
    engine.script = lambda asked: refusal(404, "Not Found") if "embeddings" in asked.path else None
    lab.run("--split", 10, code=1)
    assert errors(lab)[1].endswith("It takes no request to /v1/embeddings.")


def test_after_sigterm_no_answer_is_paid_for_twice(lab, engine):
    engine.script = lambda asked: asyncio.sleep(1000 * asked.prompt.endswith("7"))
    run = lab.start_checkpointing(*ROWS)
    until(lambda: len(engine.asked) == 30 and lab.status()["rows"]["done"] == 27)
    run.signal(signal.SIGTERM)
    run.wait(143)
    engine.script, engine.asked = None, []
    lab.run(*ROWS)
    assert sorted(engine.prompts) == ["word 17", "word 27", "word 7"]
    assert_all_answered(lab)


def test_a_batch_file_goes_in_and_its_output_format_comes_out(lab, engine):
    def request(name, text, url="/v1/chat/completions", **body):
        body = body or {"model": "gpt-x", "messages": [{"role": "user", "content": text}], "max_tokens": 5}
        return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body})

    lines = [request("a", "{text}"), request("b", "long"), "{broken", request("c", "", "/v1/embeddings", input="e")]
    lines.append(request("d", "x", "http://127.0.0.1:1/elsewhere"))
    (lab.inp / "t.csv").unlink()
    lab.inputs({"requests.jsonl": "\n".join(lines) + "\n"})
    replies = {"long": refusal(400, "It exceeds the context size."), "e": Reply(200, {"data": [{"embedding": [1.5]}]})}
    engine.script = lambda asked: replies.get(asked.prompt)
    assert "name the model gpt-x" in lab.run("--split", 10, "-o", "max_tokens=99", "-o", "seed=1", code=1).stderr
    sent = next(each.body for each in engine.asked if each.prompt == "{text}")
    assert (sent["model"], sent["max_tokens"], sent["seed"]) == ("m", 5, 1)
    a, b, broken, c, d = found = lab.collected("--openai")
    assert [(list(line), line["custom_id"]) for line in found] == [
        (["id", "custom_id", "response", "error"], name) for name in ("a", "b", None, "c", "d")
    ]
    assert len({line["id"] for line in found}) == 5
    assert (a["response"]["status_code"], a["response"]["body"], a["error"]) == (200, answer("re: {text}").body, None)
    assert c["response"]["body"] == replies["e"].body
    assert [(line["response"], sorted(line["error"])) for line in (b, broken, d)] == [(None, ["code", "message"])] * 3


def test_collect_openai_is_refused_for_other_jobs(lab, engine):
    lab.run(*ROWS, "--debug")
    assert lab.status()["tokens"]["completion_tokens"] == 90
    assert "for a job that ran a batch file" in lab.command("collect", "out", "a.jsonl", "--openai", code=2).error
