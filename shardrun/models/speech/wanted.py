"""The options that say what a transcript is to be."""

from dataclasses import dataclass

from shardrun.errors import UsageError
from shardrun.models.options import Options
from shardrun.models.speech.checkpoint import WhisperFolder

SPEECH_OPTIONS = ("language", "num_beams", "timestamps", "translate")


@dataclass(frozen=True)
class Wanted:
    language: str | None = None
    """None has it found for each recording."""
    translates: bool = False
    beams: int = 5
    timestamps: str | None = None
    """Whether a result's chunks are "cue"s or "word"s, if it has any."""


def read_timestamps(options: Options) -> str | None:
    """Return what `-o timestamps` is to time: each "word", each "cue", or nothing."""
    if options.text("timestamps", "").lower() == "word":
        return "word"
    try:
        return "cue" if options.flag("timestamps", False) else None
    except UsageError:
        raise options.invalid("timestamps", "true, false or word") from None


def read_wanted(whisper: WhisperFolder, options: Options) -> Wanted:
    language: str | None = "en"
    if not whisper.languages:
        options.refuse(["language", "translate"], "is for multilingual Whisper models")
    elif language := options.text("language", whisper.own_language):
        language = _code_of(language.lower().strip("<|>"), whisper, options)
    translates = options.flag("translate", whisper.translates)
    return Wanted(language, translates, options.integer("num_beams", 5), read_timestamps(options))


def _code_of(language: str, whisper: WhisperFolder, options: Options) -> str:
    if language not in whisper.languages.values():
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        language = TO_LANGUAGE_CODE.get(language, "")
    if language not in whisper.languages.values():
        raise options.invalid("language", "a language that Whisper knows, such as en or german")
    return language
