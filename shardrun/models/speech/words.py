"""From tokens to timed words, and from words to the cues of subtitles."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
"""In these scripts nothing shows where a word ends, so each token counts as one."""
_FULL_STOPS, _COMMAS = tuple(".?!…。؟।\uff1f\uff01"), tuple(",;:、،\uff0c\uff1b\uff1a")
_SPACED_MARKS = tuple("?!:;»%")
"""French puts a space before these."""
_CLOSING = "\"')]»”“」』\u2019"
_LONGEST_PAUSE, _LONGEST_CUE, _SHORTEST_CUE = 1.0, 7.0, 1.0
_WIDEST_CUE = 84
"""Two lines of 42 letters are the usual limit. A Chinese character is as wide as two."""


class Timed(TypedDict):
    timestamp: list[float]
    text: str


def token_starts(attention: NDArray[Any]) -> list[int]:
    """Return the first step of each token, on the path through tokens x steps that gathers the most attention.

    This is dynamic time warping, a row at a time: the path enters a row from above or aslant, and then runs along it.
    """
    best, choices = attention[0].cumsum(dtype=float), []
    for row in attention[1:].astype(float):
        aslant, total = np.append(-np.inf, best[:-1]), row.cumsum()
        entering = np.maximum(best, aslant) - total + row
        choices.append((entering, aslant >= best))
        best = total + np.maximum.accumulate(entering)
    starts, step = [], attention.shape[1] - 1
    for entering, is_aslant in reversed(choices):
        starts.append(step := int(entering[: step + 1].argmax()))
        step -= int(is_aslant[step])
    return [0, *reversed(starts)]


def split_words(tokens: list[int], text_of: Callable[[list[int]], str]) -> Iterator[tuple[int, int, str]]:
    """Yield each word with its marks: where its tokens start, where they end, and its text."""
    first, at, word = 0, 0, ""
    for end in range(1, len(tokens) + 1):
        if (text := text_of(tokens[at:end])).endswith("\ufffd") and end < len(tokens):
            continue  # the rest of this character's bytes are in the next token
        if _starts_a_word(text) and any(map(str.isalnum, word)):
            yield first, at, word
            first, word = at, ""
        word, at = word + text, end
    if word:
        yield first, at, word


def _starts_a_word(text: str) -> bool:
    if text[0] == " ":
        return not text[1:].startswith(_SPACED_MARKS)
    return text[0].isalnum() and unicodedata.name(text[0], "").startswith(_UNSPACED)


def cues_of(words: Iterable[Timed]) -> Iterator[Timed]:
    """Join words into sentences. One that is too long to read at once is broken at a comma, if it has one."""
    held: list[Timed] = []
    for word in words:
        if held and _is_a_break(held, word):
            yield _as_one(held)
            held = []
        held.append(word)
        while len(held) > 1 and _is_too_long(_as_one(held)):
            commas = [at + 1 for at in range(len(held) // 3, len(held) - 1) if held[at]["text"].endswith(_COMMAS)]
            count = commas[-1] if commas else max(1, 2 * len(held) // 3)  # so that no word is left on its own
            yield _as_one(held[:count])
            del held[:count]
    if held:
        yield _as_one(held)


def _is_a_break(held: list[Timed], word: Timed) -> bool:
    end = held[-1]["timestamp"][1]
    ends_a_sentence = held[-1]["text"].rstrip(_CLOSING).endswith(_FULL_STOPS)
    is_long_enough = end - held[0]["timestamp"][0] >= _SHORTEST_CUE
    return word["timestamp"][0] - end >= _LONGEST_PAUSE or (ends_a_sentence and is_long_enough)


def _is_too_long(cue: Timed) -> bool:
    start, end = cue["timestamp"]
    width = sum(1 + (unicodedata.east_asian_width(each) == "W") for each in cue["text"].strip())
    return end - start > _LONGEST_CUE or width > _WIDEST_CUE


def _as_one(words: list[Timed]) -> Timed:
    times = [words[0]["timestamp"][0], words[-1]["timestamp"][1]]
    return {"timestamp": times, "text": "".join(word["text"] for word in words)}
