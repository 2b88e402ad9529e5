"""Recognise Whisper's known ways of going wrong: words from noise, loops, and passing over what was said."""

from shardrun.models.speech.engine import Hypothesis

_NO_SPEECH, _UNSURE = 0.6, -1.0
"""These are the limits of OpenAI's own program."""
_PHRASE, _LEAST_NEW = 8, 0.6
_FEWEST_TOKENS_A_SECOND = 1.0
"""Slow speech has two, once its silences are left out."""


def is_noise(heard: Hypothesis) -> bool:
    return heard.no_speech > _NO_SPEECH and heard.score < _UNSURE


def is_doubtful(tokens: list[int], seconds: float, most: int) -> bool:
    """Whether a text did not end within the `most` tokens, repeats itself, or is too short for its speech."""
    phrases = [tuple(tokens[at : at + _PHRASE]) for at in range(len(tokens) - _PHRASE + 1)]
    repeats = len(set(phrases)) < _LEAST_NEW * len(phrases)
    return repeats or not _FEWEST_TOKENS_A_SECOND * seconds <= len(tokens) < most


def without_loop(tokens: list[int]) -> list[int]:
    """Return a text that never ended, up to the first round of the loop in which it was caught."""
    for period in range(1, len(tokens) // 3 + 1):
        end = len(tokens)
        while end > period and tokens[end - 1] == tokens[end - 1 - period]:
            end -= 1
        if len(tokens) - end >= max(2 * period, _PHRASE):
            return tokens[:end]
    return tokens
