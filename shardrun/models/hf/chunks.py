"""`-o chunk`: cut a text into chunks that the model takes whole, between words where it can.

Of a pair, the second text is cut, and the first goes with each chunk.
"""

import bisect
from collections.abc import Callable, Iterator
from typing import Any

from shardrun.cutters.cutter import Cutter
from shardrun.errors import ItemError, UsageError
from shardrun.inputs.split.splitter import Part
from shardrun.models.hf.inputs import MOST_CHARACTERS_PER_TOKEN, SecondText, TextReader
from shardrun.models.options import Options

_USUAL_CHARACTERS_PER_TOKEN = 6
_LEAST_ROOM = 4


class Chunks(Cutter):
    name = "chunk"

    def __init__(self, reader: TextReader, as_given: Callable[[str], str], options: Options) -> None:
        """`as_given` makes of a text what the model is given. Its prompt and special tokens count as the chunk's."""
        self._reader, self._as_given = reader, as_given
        self._limit = options.integer("chunk", reader.limit)
        if not reader.tokenizer.is_fast:
            raise UsageError("-o chunk needs a tokenizer that gives offsets, and this model's does not.")
        if self._limit > reader.limit:
            raise options.invalid("chunk", f"at most {reader.limit}, the tokens that this model takes")
        room = self._limit - self._tokens_in("", None)
        if room < _LEAST_ROOM:
            raise options.invalid("chunk", f"at least {self._limit - room + _LEAST_ROOM}, to leave room for some text")
        self._overlap = options.integer("overlap", 0, minimum=0)
        if self._overlap >= room:
            raise options.invalid("overlap", f"under {room}, the tokens of text in a chunk")
        self._longest = room * MOST_CHARACTERS_PER_TOKEN - len(as_given(""))

    def cut(self, whole: Any, name: str, start: int = 0) -> Iterator[Part]:
        text, _, first = self._reader.read_pair(whole)
        if not text.strip():
            raise ItemError(f"{name} has no text.")
        for begin, end in self.spans(text, first):
            item = SecondText(f"{name}, characters {begin} to {end}", chunk := text[begin:end])
            item.first = first
            yield Part({"start": begin, "end": end, "text": chunk}, item)

    def spans(self, text: str, first: str | None = None) -> Iterator[tuple[int, int]]:
        begin = covered = 0
        room = self._limit - self._tokens_in("", first and first[: self._longest])
        if room < max(_LEAST_ROOM, self._overlap + 1):
            raise ItemError(f"The first text of this pair leaves no room for the second in {self._limit} tokens.")
        while covered < len(text):
            window, starts = self._window(text, begin, room)
            end = len(window) if len(starts) <= room else _between_words(window, starts, room, -1)
            # Alone, its ends may tokenise otherwise.
            while end > 1 and self._tokens_in(window[:end], first) > self._limit:
                end = max(1, starts[max(0, bisect.bisect_left(starts, end) - 1)] if starts else end - 1)
            if (end := max(end, 1)) > covered - begin:
                yield begin, (covered := begin + end)
            kept = bisect.bisect_left(starts, end) - self._overlap
            step = _between_words(window, starts, kept, 1) if self._overlap and kept > 0 else end
            begin += max(1, min(step, end))

    def _window(self, text: str, begin: int, room: int) -> tuple[str, list[int]]:
        """Enough text for a chunk, and where its tokens start. A whole book would take gigabytes to tokenise."""
        length = _USUAL_CHARACTERS_PER_TOKEN * room
        while True:
            window = text[begin : begin + min(length, self._longest)]
            offsets = self._reader.tokenizer(window, add_special_tokens=False, return_offsets_mapping=True)
            starts = [start for start, _ in offsets["offset_mapping"]]
            if len(starts) > room or len(window) < length:
                return window, starts
            length *= 2

    def _tokens_in(self, text: str, first: str | None) -> int:
        if first is None:
            return self._reader.count(self._as_given(text))
        return self._reader.count(text, self._as_given(first))


def _between_words(window: str, starts: list[int], token: int, direction: int) -> int:
    """The start of the nearest token in that direction which begins a word; or if none is near, of this one."""
    for each in range(token, token + direction * min(token // 4 + 1, 32), direction):
        if 0 < each < len(starts) and any(map(str.isspace, window[max(0, starts[each] - 1) : starts[each] + 1])):
            return starts[each]
    return starts[token]
