"""An input's parts, joined into its one output: by a suffix of text, `--join` or `PartsHandler.join`."""

import pytest

from benchmarks.media import grey_frames, pdf, write_video
from tests.scenarios.own_parts import CUT, JOIN, WORDS, computed, stop_when_held, texts
from tests.services.engine import StandInEngine, refusal

pytestmark = pytest.mark.parametrize("split", [(), ("--split", 2)], ids=["whole", "split"])
LISTED = (*CUT, *JOIN, "--suffix", ".list")


@pytest.fixture(autouse=True)
def _words(lab):
    lab.handler(WORDS)


def test_a_pdf_through_an_engine_is_one_document_and_retry_sends_only_the_page_that_failed(lab, split):
    lab.inputs({"a.pdf": pdf(["one", "two", "bad", "", "five"])})
    replies = {"bad": refusal(400, "no good")}
    with StandInEngine(lambda asked: replies.get(asked.prompt)) as engine:
        options = (
            "--model",
            "llm:m",
            "--endpoint",
            engine.url,
            "--pages",
            "--suffix",
            ".md",
            "-oprompt={text}",
            *split,
        )
        lab.run(*options, code=1)
        assert texts(lab, ".md") == {}
        assert "a.pdf (page=3) failed, so nothing was joined" in lab.status()["failures"][0]["error"]
        del replies["bad"], engine.asked[:]
        lab.command("retry", lab.out), lab.run(*options)
        assert engine.prompts == ["bad"]
    assert texts(lab, ".md") == {"a.pdf.md": "re: one\n\nre: two\n\nre: bad\n\nre: five\n"}
    assert lab.checkpoints() == lab.placeholders() == lab.drafts() == []
    assert lab.status()["complete"] and not lab.status()["failures"]


def test_a_function_joins_in_order_and_a_file_without_parts_too(lab, split):
    lab.inputs({"a.txt": "a b c d e", "sub/b.txt": ""})
    lab.run(*LISTED, *split, "--workers-per-gpu", 2)
    assert texts(lab, ".list") == {"a.txt.list": "0=A 1=B 2=C 3=D 4=E", "sub/b.txt.list": ""}
    assert lab.counts()["join"] == 2
    assert "no new output" in lab.run(*LISTED, *split).stderr


def test_a_join_that_fails_costs_no_part(lab, split):
    lab.inputs({"a.txt": "a b c"}), lab.open_gate("bad join")
    said = lab.run(*LISTED, *split, code=1).stderr
    assert (
        "KeyError" in said and ("3 of 3 parts done, 1 join failed" if split else "0 of 1 item done, 1 failed") in said
    )
    assert (texts(lab, ".list"), lab.drafts(), computed(lab)) == ({}, [], ["a", "b", "c"])
    (lab.path / "bad join").unlink(), lab.command("retry", lab.out), lab.run(*LISTED, *split)
    assert (texts(lab, ".list"), computed(lab)) == ({"a.txt.list": "0=A 1=B 2=C"}, [])


def test_a_part_that_kills_its_worker_fails_only_its_file(lab, split):
    lab.inputs({"a.txt": "a fatal c", "b.txt": "d e"})
    lab.run(*LISTED, *split, code=1)
    assert (texts(lab, ".list"), computed(lab)) == ({"b.txt.list": "0=D 1=E"}, list("acde"))


def test_a_stopped_run_goes_on_and_another_model_cannot_finish_its_parts(lab, split):
    lab.inputs({"a.txt": "a b c stop e"})
    stop_when_held(lab, *CUT, "--suffix", ".txt", *split)
    lab.command("collect", lab.out, "some.jsonl", "--partial")
    lab.handler(WORDS.replace("word.upper()", "word.lower()"))
    assert "--recompute" in lab.run(*CUT, "--suffix", ".txt", *split, code=2).error
    lab.handler(WORDS), lab.open_gate(), lab.run(*CUT, "--suffix", ".txt", *split)
    assert texts(lab, ".txt") == {"a.txt.txt": "A\n\nB\n\nC\n\nSTOP\n\nE\n"}
    assert computed(lab) == ["a", "b", "c", "e", "stop"]


def test_the_joined_file_follows_its_input_and_is_made_again_if_it_is_removed(lab, split):
    for text, new in (("a b c", "abc"), ("x y", "xy"), ("a b c", "")):
        lab.inputs({"a.txt": text})
        lab.run(*CUT, "--suffix", ".md", *split)
        assert (texts(lab, ".md")["a.txt.md"].split(), computed(lab)) == (text.upper().split(), list(new))
    (lab.out / "a.txt.md").unlink(), lab.run(*CUT, "--suffix", ".md", *split)
    assert (texts(lab, ".md"), computed(lab)) == ({"a.txt.md": "A\n\nB\n\nC\n"}, [] if split else list("abc"))
    lab.command("redo", lab.out, "--match", "a.txt.md", "-y")
    assert texts(lab, ".md") == {}
    lab.run(*CUT, "--suffix", ".md", *split), lab.command("redo", lab.out, "--match", "a.txt", "-y")
    assert lab.files() == []


def test_bytes_come_to_the_join_as_they_are_and_a_name_that_is_too_long_fails_alone(lab, split):
    lab.inputs({"a.txt": "a b c", "n" * 253: "d"})
    said = lab.run(*LISTED, *split, code=1, env={"BYTES": "1"}).stderr
    assert (lab.out / "a.txt.list").read_text() == "0=b'A' 1=b'B' 2=b'C'"
    assert "output is too long" in said and "being replaced" not in said


def test_an_accepted_edit_of_the_cutter_leaves_a_finished_file_as_it_is(lab, split):
    lab.inputs({"a.txt": "a b c d"}), lab.run(*LISTED, *split), computed(lab)
    lab.handler(WORDS.replace(".split()", ".split(' ', 1)"))
    lab.run(*LISTED, *split, "--accept-change")
    assert (texts(lab, ".list"), lab.notes()) == ({"a.txt.list": "0=A 1=B 2=C 3=D"}, [])
    lab.run(*LISTED, *split, "--recompute")
    assert texts(lab, ".list") == {"a.txt.list": "0=A 1=B C D"}


def test_what_a_command_prints_is_joined(lab, split):
    lab.inputs({"a.txt": "one two three"})
    lab.run(*CUT, "--suffix", ".md", *split, "--", "rev")
    assert (lab.out / "a.txt.md").read_text() == "eno\n\nowt\n\neerht\n"


def test_frames_become_subtitles(lab, split):
    write_video(lab.inp / "v.mp4", grey_frames(30), 10)
    lab.handler("def name(path):\n    return '' if 'frame_10' in path.name else path.stem[-8:]")
    lab.run("--frames", "1s", "--suffix", ".srt", *split)
    cues = "1\n00:00:00,000 --> 00:00:01,000\n_frame_0\n\n2\n00:00:02,000 --> 00:00:03,000\nframe_20\n\n"
    assert texts(lab, ".srt") == {"v.mp4.srt": cues}


def test_results_that_are_no_texts_are_refused_at_the_first_parts(lab, split):
    lab.inputs({"a.txt": "a b c"})
    lab.handler(WORDS + "def number(path):\n    return 1")
    run = lab.run(*CUT, "--suffix", ".txt", *split, code=None)
    assert run.code and "must be text to be joined, and this is a int" in run.stderr and not texts(lab, ".txt")
