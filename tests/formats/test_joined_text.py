"""The built-in join of texts."""

import pytest

from shardrun.errors import ItemError
from shardrun.formats.joined_text import join_texts


def joined(tmp_path, suffix, *parts):
    join_texts(suffix, None, iter(parts), tmp_path / "out")
    return (tmp_path / "out").read_text()


def test_every_kind_of_text_is_joined_and_an_indent_is_kept(tmp_path):
    results = "\n    code\n\n", {"text": "é"}, " \n", {"generated_text": "# b"}, "\ufeffc\r\n".encode()
    assert joined(tmp_path, ".md", *(({}, each) for each in results)) == "    code\n\né\n\n# b\n\nc\n"
    assert joined(tmp_path, ".txt") == ""


def test_a_cue_ends_where_its_part_says_or_where_the_next_time_begins(tmp_path):
    parts = ({"time": 0}, "a"), ({"time": 0}, "b --> c"), ({"time": 0.5}, "d"), ({"start": 3, "end": 61.25}, "<e>")
    cues = [("00:00.000", "00:00.500", "a"), ("00:00.000", "00:00.500", "b --&gt; c"), ("00:00.500", "00:03.000", "d")]
    cues.append(("00:03.000", "01:01.250", "&lt;e&gt;"))
    expected = "".join(f"00:{start} --> 00:{end}\n{text}\n\n" for start, end, text in cues)
    assert joined(tmp_path, ".vtt", *parts) == "WEBVTT\n\n" + expected


@pytest.mark.parametrize(
    ("suffix", "part", "message"), [(".srt", ({"x": 1}, "a"), "need each part's time"), (".md", ({}, None), "is None")]
)
def test_what_cannot_be_joined_is_named(tmp_path, suffix, part, message):
    with pytest.raises(ItemError, match=message):
        joined(tmp_path, suffix, part)
