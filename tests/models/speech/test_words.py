"""Timing tokens, and making words and cues of them."""

import itertools
import random

import numpy as np
import pytest

from shardrun.models.speech.words import cues_of, split_words, token_starts


def timed(text, each=0.3):
    return [{"timestamp": [at * each, (at + 1) * each], "text": f" {word}"} for at, word in enumerate(text.split())]


def texts(words):
    return [cue["text"].strip() for cue in cues_of(words)]


@pytest.mark.parametrize("seed", range(10))
def test_tokens_start_where_a_plain_time_warping_has_them(seed):
    random = np.random.default_rng(seed)
    attention = random.normal(size=random.integers(1, 12, 2))
    best = {(0, 0): (attention[0, 0], [0])}
    for row, step in list(np.ndindex(attention.shape))[1:]:
        before = [(row, step - 1), (row - 1, step), (row - 1, step - 1)]
        total, starts = max(best[place] for place in before if place in best)
        best[row, step] = total + attention[row, step], [*starts, step][: row + 1]
    assert token_starts(attention) == best[max(best)][1]


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        (
            [b" He", b"llo", b",", b" it", b"'s", b" 3", b".", b"5", b"."],
            [(0, 3, " Hello,"), (3, 5, " it's"), (5, 9, " 3.5.")],
        ),
        ([b" \xc2", b"\xbf", b"Qu", b"\xc3", b"\xa9", b" ?"], [(0, 6, " ¿Qué ?")]),
        ([b"\xe4\xbd", b"\xa0", "好".encode(), "。".encode()], [(0, 2, "你"), (2, 4, "好。")]),
        ([b" a", b"\xe4"], [(0, 2, " a\ufffd")]),
        ([b" ..."], [(0, 1, " ...")]),
    ],
)
def test_words_keep_their_marks_and_whole_characters(pieces, expected):
    def text_of(tokens):
        return b"".join(pieces[token] for token in tokens).decode(errors="replace")

    assert list(split_words(list(range(len(pieces))), text_of)) == expected


def test_a_cue_ends_with_a_sentence_a_pause_or_the_comma_of_a_long_sentence():
    assert texts(timed('Yes. He said "go home now." So we went')) == ['Yes. He said "go home now."', "So we went"]
    assert texts([*timed("one two"), {"timestamp": [9, 10], "text": " three"}]) == ["one two", "three"]
    first, second = (
        "When the weather is very good in the spring,",
        "the children play in the garden until it gets dark.",
    )
    assert texts(timed(f"{first} {second}")) == [first, second]


@pytest.mark.parametrize("seed", range(10))
def test_cues_hold_every_word_in_order_and_can_be_read_at_once(seed):
    chance = random.Random(seed)
    times = list(itertools.accumulate(chance.choice([0, 0.1, 0.3, 0.6]) for _ in range(1000)))
    said = chance.choices([" a", " extraordinary", " so,", " end.", "漢字"], [9, 9, 1, 1, 5], k=500)
    words = [{"timestamp": times[2 * at : 2 * at + 2], "text": text} for at, text in enumerate(said)]
    cues = list(cues_of(iter(words)))
    assert "".join(cue["text"] for cue in cues) == "".join(said)
    assert (edges := [time for cue in cues for time in cue["timestamp"]]) == sorted(edges)
    assert all(len(cue["text"]) <= 85 and cue["timestamp"][1] - cue["timestamp"][0] <= 7 for cue in cues)
