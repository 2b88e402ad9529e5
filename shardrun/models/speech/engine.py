"""`WhisperEngine`: what runs Whisper's network. The prompts, the guards and the words are the same for each."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from shardrun.inputs.decode.audio import Samples
from shardrun.models.base import RuntimeTraits

SMOOTHING = 7
"""The width of the median filter over the attention, in steps of 20 ms."""


class Hypothesis(NamedTuple):
    tokens: list[int]
    """Without the prompt and the end."""
    score: float
    """The mean logarithm of the tokens' chances."""
    no_speech: float
    """The chance that nothing was said."""


class WhisperEngine(RuntimeTraits, ABC):
    """Each method takes a batch, and returns a list with one value for each window."""

    @abstractmethod
    def encode(self, spectrograms: list[Samples]) -> list[Any]:
        """Return what the other methods take."""

    @abstractmethod
    def languages(self, encoded: list[Any]) -> list[str]:
        """Return the code of the likeliest language."""

    @abstractmethod
    def decode(self, encoded: list[Any], prompts: list[list[int]], beams: int) -> list[Hypothesis]:
        """Return the best that a beam search finds."""

    @abstractmethod
    def align(
        self, encoded: list[Any], prompts: list[list[int]], texts: list[list[int]], steps: list[int]
    ) -> list[list[int]]:
        """Return the step of 20 ms at which each token starts, and then where the last ends, of so many `steps`."""
