import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardrun import ItemError, UsageError, read_text
from shardrun.models.hf.chunks import Chunks
from shardrun.models.options import Options
from tests.models.hf.support import MINILM, build, run

PIECES = [
    "the ",
    "film",
    "unbelievably ",
    "\n\n",
    " ",
    "é",
    "漢字",
    "🙂",
    "x" * 150,
    "1,000.5 ",
    "\u200b",
    ".",
    " " * 2000,
]


@pytest.fixture(scope="module", params=[MINILM, "distilbert/distilgpt2"])
def handler(request):
    return build(request.param, prompt="query: ")


def chunks_of(handler, text, **options):
    cutter = Chunks(handler.reader, handler.as_given, Options(options, options, "the model"))
    return list(cutter.cut(text, "a.txt"))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=80).map("".join), st.integers(12, 40), st.sampled_from([0, 0, 1, 6]))
def test_chunks_cover_the_text_and_none_passes_the_limit(handler, text, limit, overlap):
    whole = f"{text} end"
    lines = [line for line, _ in chunks_of(handler, whole, chunk=limit, overlap=overlap)]
    assert (lines[0]["start"], lines[-1]["end"]) == (0, len(whole))
    for line in lines:
        assert line["text"] == whole[line["start"] : line["end"]]
        assert len(handler.reader.tokenizer(handler.as_given(line["text"]))["input_ids"]) <= limit
    for before, after in itertools.pairwise(lines):
        assert before["start"] < after["start"] <= before["end"] < after["end"]
        assert overlap or after["start"] == before["end"]


def test_chunks_are_nearly_full_end_between_words_and_overlap(handler):
    text = " ".join(["an unbelievably hydrophobic film"] * 200)
    parts = chunks_of(handler, text, chunk=64, overlap=8)
    for (before, item), (after, _) in itertools.pairwise(parts):
        assert set(read_text(item).split()) == {"an", "unbelievably", "hydrophobic", "film"}
        assert len(handler.reader.tokenizer(before["text"])["input_ids"]) > 52
        shared = text[after["start"] : before["end"]]
        assert 4 <= len(handler.reader.tokenizer(shared, add_special_tokens=False)["input_ids"]) <= 8


def test_a_chunk_gives_what_its_text_does_and_is_never_cut_short(caplog):
    handler = build(MINILM, chunk=256)
    parts = list(handler.cutter.cut("A long and winding story. " * 100, "a.txt"))
    vectors = run(handler, [item for _, item in parts])
    assert len(parts) == 3 and not caplog.text
    assert vectors[2] == pytest.approx(run(handler, [parts[2].line["text"]])[0], abs=1e-5)
    with pytest.raises(ItemError, match="has no text"):
        list(handler.cutter.cut(" \n", "a.txt"))


@pytest.mark.parametrize(
    ("options", "words"),
    [({"chunk": 9999}, "at most"), ({"chunk": 3}, "at least"), ({"chunk": 20, "overlap": 20}, "under")],
)
def test_sizes_that_cannot_work_are_refused(handler, options, words):
    with pytest.raises(UsageError, match=words):
        chunks_of(handler, "text", **options)
