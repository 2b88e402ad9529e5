"""`llm:` on llama.cpp's llama-server, Ollama and `transformers serve`, with real models, on the CPU."""

import json
import os
import shutil
import signal
import socket
import subprocess
import urllib.request
from contextlib import suppress
from importlib.resources import files

import psutil
import pytest
from filelock import FileLock
from PIL import Image

from shardrun.models.hf.files import locate
from shardrun.models.hub import lock_path
from tests.lab import ROOT, until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.fresh]

TEXT, VISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
LLAMA = ROOT / "tests/services/llama-server.sh"
OLLAMA = ROOT / "tests/services/ollama.sh"
TRANSFORMERS = "transformers --device cpu --dtype float32"
QUESTIONS = ["What is the capital of France?", "Name three fruits.", "Write one line about the sea."]
SCHEMA = {
    "type": "object",
    "properties": {"label": {"enum": ["positive", "negative"]}},
    "required": ["label"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def llama():
    if not shutil.which("micromamba"):
        pytest.skip("llama-server is installed with micromamba")
    with FileLock(lock_path("test", "llama")):
        subprocess.run([LLAMA, "install"], check=True)
    return f"{LLAMA} serve {{port}}"


def greedy():
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(locate(TEXT))
    model = transformers.AutoModelForCausalLM.from_pretrained(locate(TEXT), dtype="float32")
    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        given = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
        length = given["input_ids"].shape[1]
        tokens = model.generate(**given, max_new_tokens=12, do_sample=False)[0, length:]
        yield tokenizer.decode(tokens, skip_special_tokens=True), length


def engines_of(run):
    return [each for each in psutil.Process(run.pid).children(recursive=True) if each.name() == "llama-server"]


def test_both_engines_give_the_greedy_text_of_transformers_itself(lab, llama):
    expected = list(greedy())
    lab.inputs({"t.jsonl": "".join(json.dumps({"q": question}) + "\n" for question in QUESTIONS)})
    for at, serve in enumerate((llama, TRANSFORMERS)):
        lab.out = lab.path / f"out{at}"
        options = ("-o", "prompt={q}", "-o", "max_tokens=12", "-o", "temperature=0")
        lab.run("--model", f"llm:{TEXT}", "--serve", serve, "--split", 2, *options)
        results = [record["result"] for record in lab.collected()]
        assert [(each["text"], each["usage"]["prompt_tokens"]) for each in results] == expected


def test_a_csv_is_labelled_under_a_schema_through_a_sigterm_and_a_killed_engine(lab, llama):
    rows = [f"{at},Film {at},{'I loved it.' if at % 2 else 'It was awful.'}\n" for at in range(48)]
    rows[40] = "40,Long," + "and so on " * 600 + "\n"
    lab.inputs({"t.csv": "id,title,text\n" + "".join(rows)})
    (lab.path / "label.json").write_text(json.dumps(SCHEMA))
    options = ["--model", f"llm:{TEXT}", "--serve", llama, "--split", 12, "--keep", "id", "-o", "schema=label.json"]
    options += ["-o", "prompt=Label this review as JSON: {title} {text}", "-o", "max_tokens=40", "-o", "temperature=0"]

    def done():
        return lab.status()["rows"]["done"] if (lab.out / ".shardrun/selection").exists() else 0

    first = lab.start_checkpointing(*options)
    until(lambda: done() >= 4, "some rows")
    (engine,) = engines_of(first)
    assert (engine.net_connections("tcp"), "other users" in first.stderr) == ([], False)
    first.signal(signal.SIGTERM, group=False)
    first.wait(143)
    assert not engine.is_running()
    before = done()
    second = lab.start_checkpointing(*options)
    until(lambda: done() >= before + 4, "more rows")
    engines_of(second)[0].kill()
    said = second.wait(1).stderr
    assert ("was killed by SIGKILL" in said, f"This runner made {47 - before} " in said) == (True, True)
    records = lab.collected()
    assert [record["id"] for record in records] == [str(at) for at in range(48)]
    assert "too long" in records.pop(40)["error"]
    assert {record["result"]["json"]["label"] for record in records} <= {"positive", "negative"}


REVIEWS = ["I loved it.", "It was awful.", "好评!"]
LABELS = {
    "Review: {text} Is it positive or negative? One word:": ["Positive", "Negative", "Positively awful", "Neutral"],
    "Review: {text} Is it very bad or very good? Two words:": ["Very good", "Very bad", "Very", "Very good indeed"],
    "Review: {text} Rate it from 1 to 10. Only the number:": ["1", "10", "5", "100"],
    "评论: {text} 好评, 好的, 差评?": ["好评", "好的", "差评", "好", "très bien"],
}


def likelihoods():
    """For each prompt and review, the probability of each label and then the end of the turn, as a share of all."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(locate(TEXT))
    model = transformers.AutoModelForCausalLM.from_pretrained(locate(TEXT), dtype="float32")

    def of(prompt, label):
        chat = [{"role": "user", "content": prompt}]
        start = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
        rest = [*tokenizer.encode(label), tokenizer.eos_token_id]
        with torch.no_grad():
            logits = model(torch.tensor([start + rest])).logits[0, len(start) - 1 : -1]
        return logits.log_softmax(-1)[range(len(rest)), rest].sum()

    for prompt, labels in LABELS.items():
        rows = [torch.stack([of(prompt.format(text=text), label) for label in labels]) for text in REVIEWS]
        yield [dict(zip(labels, row.softmax(0).tolist(), strict=True)) for row in rows]


def test_choices_on_llama_server_have_the_probabilities_of_transformers_itself(lab, llama):
    lab.inputs({"t.jsonl": "".join(json.dumps({"text": text}) + "\n" for text in REVIEWS)})
    for at, ((prompt, labels), expected) in enumerate(zip(LABELS.items(), likelihoods(), strict=True)):
        lab.out = lab.path / f"out{at}"
        options = ("-o", f"prompt={prompt}", "-o", f"choices={','.join(labels)}")
        lab.run("--model", f"llm:{TEXT}", "--serve", llama, "--split", 9, *options)
        results = [record["result"] for record in lab.collected()]
        scores = [{each["label"]: each["score"] for each in result["predictions"]} for result in results]
        assert scores == [pytest.approx(each, abs=0.02) for each in expected]
        assert [result["label"] for result in results] == [max(each, key=each.get) for each in expected]
        assert any(sorted(each.values())[-2] > 0.05 for each in expected), "these labels would show nothing"


@pytest.mark.parametrize("is_llama", [True, False])
def test_several_answers_under_a_seed_differ_and_come_again(lab, llama, is_llama):
    lab.inputs({"a.txt": "Write one line about the sea."})
    serve, texts = llama if is_llama else TRANSFORMERS, []
    for name in ("first", "again"):
        lab.out = lab.path / name
        lab.run("--model", f"llm:{TEXT}", "--serve", serve, "-o", "n=5", "-o", "seed=1", "-o", "max_tokens=10")
        texts.append([each["text"] for each in lab.result("a.txt")["answers"]])
    assert (len(set(texts[0])), texts[0]) == (5, texts[1])


def test_transformers_serve_gives_no_score_and_no_answer_outside_the_choices(lab):
    lab.inputs({"t.txt": "Is the sky blue? Answer only Yes or No.\nName three fruits.\n"})
    lab.run("--model", f"llm:{TEXT}", "--serve", TRANSFORMERS, "--split", 9, "-o", "choices=yes,no", code=1)
    first, second = lab.collected()
    assert (first["result"]["label"] in ("yes", "no"), "predictions" in first["result"]) == (True, False)
    assert "none of the choices" in second["error"]


def endpoint(lab, script, *words):
    """Start an engine, and return its port once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    lab.start_program(script, "serve", port, *words)

    def is_up():
        with suppress(OSError):
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                f"http://127.0.0.1:{port}/v1/models"
            )

    until(is_up, script.name)
    return port


def test_llama_server_on_a_port_has_its_key(lab, llama):
    lab.inputs({"a.txt": "Hello"})
    run = lab.run("--model", f"llm:{TEXT}", "--serve", f"{llama} --host 127.0.0.1", "-o", "max_tokens=3")
    assert ("other users" in run.stderr, lab.result("a.txt")["usage"]["completion_tokens"]) == (False, 3)


def test_what_ollama_cuts_is_an_error_and_what_fits_is_answered(lab, llama):
    subprocess.run([OLLAMA, "install"], check=True)
    port = endpoint(lab, OLLAMA)
    subprocess.run([OLLAMA, "create", str(port)], cwd=lab.path, check=True)
    chats = [["Count to ten."], ["word " * 200 + "Count to ten."], ["word " * 400], ["word " * 400, "Yes.", "Hello."]]
    bodies = [
        {"messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(chat)]}
        for chat in chats
    ]
    lab.inputs({"t.jsonl": "".join(json.dumps({"custom_id": "a", "body": body}) + "\n" for body in bodies)})
    options = ("--split", 9, "-o", "max_tokens=4", "-o", "temperature=0", "--retries", 0)
    lab.run("--model", "llm:smol", "--endpoint", f"http://127.0.0.1:{port}", *options, code=1)
    records = lab.collected()
    assert records[0]["result"]["text"]
    assert ["OLLAMA_CONTEXT_LENGTH" in each.get("error", "") for each in records] == [False, False, True, True]


def test_ollama_is_held_to_the_choices_and_gives_as_many_answers_as_are_asked_for(lab, llama):
    subprocess.run([OLLAMA, "install"], check=True)
    port = endpoint(lab, OLLAMA)
    subprocess.run([OLLAMA, "create", str(port)], cwd=lab.path, check=True)
    lab.inputs({"a.txt": "Name three fruits."})
    options = ("-o", "choices=好评,very bad", "-o", "n=3")
    lab.run("--model", "llm:smol", "--endpoint", f"http://127.0.0.1:{port}", *options)
    assert [each["label"] in ("好评", "very bad") for each in lab.result("a.txt")["answers"]] == [True] * 3
    lab.inputs({"a.txt": 'Review: I loved it. Answer in JSON: {"label": "good"} or {"label": "bad"}.'})
    lab.out = lab.path / "scored"
    lab.run("--model", "llm:smol", "--endpoint", f"http://127.0.0.1:{port}", "-o", "choices=bad,good")
    good, bad = lab.result("a.txt")["predictions"]
    assert (good["label"], good["score"] + bad["score"], bad["score"] > 0) == ("good", pytest.approx(1), True)


def test_llama_server_as_an_endpoint_with_a_wrong_key_model_or_kind_of_input(lab, llama):
    port = endpoint(lab, LLAMA, "--api-key", "the-right-key")
    lab.inputs({"a.txt": "Hello"})
    Image.new("RGB", (9, 9)).save(lab.inp / "a.png")
    lab.env |= {"SHARDRUN_ENDPOINT": f"http://127.0.0.1:{port}", "OPENAI_API_KEY": "the-right-key"}
    right = ("--model", f"llm:{TEXT}", "-o", "max_tokens=3")
    assert "refuses the key" in lab.run(*right, env={"OPENAI_API_KEY": "a-wrong-key"}, code=2).error
    assert f"serves {TEXT}, not other" in lab.run("--model", "llm:other", code=2).error
    assert "takes no images" in lab.run(*right, "-o", "prompt=Describe.", code=2).error
    assert "16 requests at once" in lab.run(*right).stderr


def test_smolvlm_describes_a_photo_and_a_text_model_is_not_left_to_invent_one(lab):
    # It is set to see one tile of an image, since the usual 17 take minutes on a CPU.
    shutil.copytree(locate(VISION), model := lab.path / "vision", copy_function=os.symlink)
    settings = json.loads((file := model / "preprocessor_config.json").read_text())
    file.unlink()
    file.write_text(json.dumps(settings | {"do_image_splitting": False, "size": {"longest_edge": 512}}))
    lab.inputs({"a.png": files("skimage.data").joinpath("chelsea.png").read_bytes()})
    options = ("--serve", TRANSFORMERS, "-o", "prompt=What animal is this?", "-o", "max_tokens=12", "--suffix", ".txt")
    assert "takes no images" in lab.run("--model", f"llm:{TEXT}", *options, code=2).error
    lab.run("--model", f"llm:{model}", *options, "-o", "temperature=0")
    assert "cat" in (lab.out / "a.png.txt").read_text().lower()
