"""`-o chunk`: cut a text into chunks that the model takes whole, between words where it can."""

import bisect
from collections.abc import Callable, Iterator
from typing import Any

from shardrun.cutters.cutter import Cutter
from shardrun.errors import ItemError, UsageError
from shardrun.inputs.items import TextItem
from shardrun.inputs.split.splitter import Part
from shardrun.models.hf.inputs import MOST_CHARACTERS_PER_TOKEN, TextReader
from shardrun.models.options import Options

_USUAL_CHARACTERS_PER_TOKEN = 6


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
        self._room = self._limit - self._tokens_in("")
        if self._room < 4:
            raise options.invalid("chunk", f"at least {self._limit - self._room + 4}, to leave room for some text")
        self._overlap = options.integer("overlap", 0, minimum=0)
        if self._overlap >= self._room:
            raise options.invalid("overlap", f"under {self._room}, the tokens of text in a chunk")
        self._longest = self._room * MOST_CHARACTERS_PER_TOKEN - len(as_given(""))

    def cut(self, whole: Any, name: str, start: int = 0) -> Iterator[Part]:
        text, _ = self._reader.read(whole)
        if not text.strip():
            raise ItemError(f"{name} has no text.")
        for begin, end in self.spans(text):
            item = TextItem(f"{name}, characters {begin} to {end}", chunk := text[begin:end])
            yield Part({"start": begin, "end": end, "text": chunk}, item)

    def spans(self, text: str) -> Iterator[tuple[int, int]]:
        begin = covered = 0
        while covered < len(text):
            window, starts = self._window(text, begin)
            end = len(window) if len(starts) <= self._room else _between_words(window, starts, self._room, -1)
            while end > 1 and self._tokens_in(window[:end]) > self._limit:  # alone, its ends may tokenise otherwise
                end = max(1, starts[max(0, bisect.bisect_left(starts, end) - 1)] if starts else end - 1)
            if (end := max(end, 1)) > covered - begin:
                yield begin, (covered := begin + end)
            kept = bisect.bisect_left(starts, end) - self._overlap
            step = _between_words(window, starts, kept, 1) if self._overlap and kept > 0 else end
            begin += max(1, min(step, end))

    def _window(self, text: str, begin: int) -> tuple[str, list[int]]:
        """Enough text for a chunk, and where its tokens start. A whole book would take gigabytes to tokenise."""
        length = _USUAL_CHARACTERS_PER_TOKEN * self._room
        while True:
            window = text[begin : begin + min(length, self._longest)]
            offsets = self._reader.tokenizer(window, add_special_tokens=False, return_offsets_mapping=True)
            starts = [start for start, _ in offsets["offset_mapping"]]
            if len(starts) > self._room or len(window) < length:
                return window, starts
            length *= 2

    def _tokens_in(self, text: str) -> int:
        return len(self._reader.tokenizer(self._as_given(text))["input_ids"])


def _between_words(window: str, starts: list[int], token: int, direction: int) -> int:
    """The start of the nearest token in that direction which begins a word; or if none is near, of this one."""
    for each in range(token, token + direction * min(token // 4 + 1, 32), direction):
        if 0 < each < len(starts) and any(map(str.isspace, window[max(0, starts[each] - 1) : starts[each] + 1])):
            return starts[each]
    return starts[token]
