"""The handler for Whisper: it hears batches of windows, and joins a recording's windows into its transcript."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from shardrun.formats.encode import extension_of
from shardrun.formats.subtitles import subtitles
from shardrun.inputs.decode import AUDIO_GLOBS
from shardrun.inputs.decode.audio import Samples
from shardrun.models.base import BuiltIn
from shardrun.models.speech import guards
from shardrun.models.speech.checkpoint import WhisperFolder
from shardrun.models.speech.engine import WhisperEngine
from shardrun.models.speech.spectrogram import HOP, Spectrogram
from shardrun.models.speech.voice import RATE
from shardrun.models.speech.wanted import Wanted
from shardrun.models.speech.windows import Recording, Speech, Windows
from shardrun.models.speech.words import Timed, cues_of, split_words

_STEP_SECONDS = 2 * HOP / RATE
_PIECE_SECONDS = 8
"""A doubtful window is heard again in pieces of at most this length. Unlike sampling, that gives one answer."""
_SUBTITLES = ("srt", "vtt")


class Prepared(NamedTuple):
    speech: Speech
    spectrogram: Samples
    recording: Recording

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spectrogram.shape


class _Heard(NamedTuple):
    window: int
    """Its place in the batch."""
    speech: Speech
    encoded: Any
    tokens: list[int]


class Whisper(BuiltIn):
    task = "automatic-speech-recognition"
    include = AUDIO_GLOBS
    other_suffixes = (".txt", ".npz", ".srt", ".vtt")

    def __init__(self, whisper: WhisperFolder, engine: WhisperEngine, wanted: Wanted) -> None:
        self._whisper, self._engine, self._wanted = whisper, engine, wanted
        self._spectrogram = Spectrogram(whisper.bands, 2 * whisper.positions)
        self.cutter, self.runtime = Windows(whisper.positions * _STEP_SECONDS), engine.runtime

    def set_threads(self, count: int) -> None:
        self._engine.set_threads(count)

    def load(self, window: Any) -> Prepared:
        return Prepared(window.speech, self._spectrogram(window.speech.samples.ravel()), window.recording)

    def predict(self, batch: list[Prepared]) -> list[dict[str, Any]]:
        self._engine.between_steps = self.between_steps
        encoded = self._engine.encode([each.spectrogram for each in batch])
        languages = self._languages(batch, encoded)
        prompts = [self._whisper.prompt(language, self._wanted.translates) for language in languages]
        heard = self._hear([_Heard(at, each.speech, encoded[at], []) for at, each in enumerate(batch)], prompts)
        results: list[dict[str, Any]] = [{"text": "", "language": language} for language in languages]
        for each in heard:
            results[each.window]["text"] += self._whisper.text_of(each.tokens)
        if self._wanted.timestamps or extension_of(self.suffix) in _SUBTITLES:
            results = [result | {"words": []} for result in results]
            for each, words in zip(heard, self._words(heard, prompts), strict=True):
                results[each.window]["words"] += words
        return results

    def joined(self, parts: Iterator[tuple[dict[str, Any], Any]]) -> Any:
        """Return a recording's transcript, from the fields and the results of its windows."""
        kind, texts, languages = extension_of(self.suffix), list[str](), list[str]()

        def words() -> Iterator[Timed]:
            for _, result in parts:
                texts.append(result["text"])
                if result["text"]:
                    languages.append(result["language"])
                yield from result.get("words", ())

        chunks = list(words() if self._wanted.timestamps == "word" else cues_of(words()))
        if kind in _SUBTITLES:
            return subtitles(((each["timestamp"][0], each["timestamp"][1], each["text"]) for each in chunks), kind)
        if kind == "txt":
            return "".join(texts).strip() + "\n"
        language = languages[0] if languages else self._wanted.language or ("" if kind == "npz" else None)
        return {"text": "".join(texts), "language": language} | ({"chunks": chunks} if self._wanted.timestamps else {})

    def _languages(self, batch: list[Prepared], encoded: list[Any]) -> list[str]:
        """A recording's language is that of its first window, which is encoded only if it is not in the batch."""
        recordings = [each.recording for each in batch]
        if unknown := [each for each in dict.fromkeys(recordings) if not (self._wanted.language or each.language)]:
            known = {each.speech: one for each, one in zip(batch, encoded, strict=True)}
            missing = [each.first for each in unknown if each.first not in known]
            known |= zip(missing, self._encode(missing), strict=True)
            found = self._engine.languages([known[each.first] for each in unknown])
            for each, language in zip(unknown, found, strict=True):
                each.language = language
        return [self._wanted.language or str(each.language) for each in recordings]

    def _encode(self, speeches: list[Speech]) -> list[Any]:
        return self._engine.encode([self._spectrogram(each.samples.ravel()) for each in speeches]) if speeches else []

    def _hear(self, batch: list[_Heard], prompts: list[list[int]]) -> list[_Heard]:
        """Return what has words, in order. A doubtful window is replaced by its pieces."""
        most, heard, pieces = self._whisper.most_tokens, [], list[tuple[int, Speech]]()
        found = self._engine.decode([e.encoded for e in batch], [prompts[e.window] for e in batch], self._wanted.beams)
        for each, best in zip(batch, found, strict=True):
            if guards.is_noise(best):
                continue
            if each.speech.seconds > _PIECE_SECONDS and guards.is_doubtful(best.tokens, each.speech.seconds, most):
                pieces += [(each.window, piece) for piece in each.speech.pieces(_PIECE_SECONDS)]
            elif text := self._whisper.only_text(best.tokens):
                heard.append(each._replace(tokens=guards.without_loop(text) if len(best.tokens) >= most else text))
        for at in range(0, len(pieces), len(prompts)):  # no more at once than are known to fit
            windows, speeches = zip(*pieces[at : at + len(prompts)], strict=True)
            encoded = self._encode(list(speeches))
            heard += self._hear([_Heard(*three, []) for three in zip(windows, speeches, encoded, strict=True)], prompts)
        return sorted(heard, key=lambda each: (each.window, each.speech.start))

    def _words(self, heard: list[_Heard], prompts: list[list[int]]) -> Iterator[list[Timed]]:
        steps = [int(each.speech.seconds / _STEP_SECONDS) for each in heard]
        given = [e.encoded for e in heard], [prompts[e.window] for e in heard], [e.tokens for e in heard], steps
        for each, starts in zip(heard, self._engine.align(*given), strict=True):
            on_the_clock, times = each.speech.on_the_clock, [_STEP_SECONDS * step for step in starts]
            words = split_words(each.tokens, self._whisper.text_of)
            yield [{"timestamp": on_the_clock(times[first], times[end]), "text": text} for first, end, text in words]
