"""Score the labels from the `top_logprobs` of an answer that a schema held to them.

A score is the probability that the held model, after the opening that it wrote, goes on to that label. Each token has
its share among those that could still spell a label, whether or not the engine's figures include the others. A token
that only one label can follow settles that label. Whatever is not settled is kept as doubt, and never shared out.
"""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from shardrun.models.llm.labels import OPENING, as_written
from shardrun.models.llm.replies import Token

TOLERANCE = 0.02
_OPENING, _CLOSING = re.compile(OPENING.encode()), re.compile(rb"\s*\}?\s*")
_REPLACEMENT = "\ufffd".encode()


class Branch(NamedTuple):
    """Tokens that several labels can follow, and past which no answer has gone."""

    probability: float
    labels: tuple[str, ...]
    path: tuple[bytes, ...]


class HeldScores:
    def __init__(self, labels: Sequence[str], tokens: list[Token]) -> None:
        self._settled = dict.fromkeys(labels, 0.0)
        self._doubt = dict.fromkeys(labels, 0.0)
        self._branches: list[Branch] = []
        text = b"".join(token.text for token in tokens)
        start = max((found.end() for found in _OPENING.finditer(text)), default=0)  # reasoning may come before
        self._opening = text[:start]
        self._spelt = {label: self._opening + as_written(label) for label in labels}
        if not start or not any(token.alternatives for token in tokens):
            self._doubt = dict.fromkeys(labels, 1.0)
            return
        # The token with the opening quote may hold the start of a label too.
        before = next(at for at in range(len(tokens)) if sum(len(each.text) for each in tokens[: at + 1]) >= start)
        self.follow(Branch(1.0, tuple(labels), tuple(token.text for token in tokens[:before])), tokens)

    def scores(self) -> dict[str, float]:
        """Return the scores that are known to within the tolerance."""
        return {label: score for label, score in self._settled.items() if self._doubt_of(label) <= TOLERANCE}

    def take_branch(self) -> Branch | None:
        """Return the likeliest branch that keeps a score unknown. An answer held to its labels is to `follow` it."""
        wanted = (
            each
            for each in self._branches
            if len(each.labels) < len(self._settled)
            and any(self._doubt[label] <= TOLERANCE < self._doubt_of(label) for label in each.labels)
        )
        if branch := max(wanted, default=None):
            self._branches.remove(branch)
        return branch

    def follow(self, branch: Branch, tokens: list[Token]) -> None:
        """Share a branch's probability out along an answer's tokens."""
        probability, labels, path = branch
        is_on_it = tuple(token.text for token in tokens[: len(path)]) == path
        for token in tokens[len(path) :] if is_on_it else ():
            written = b"".join(path)
            shown = {each.text: math.exp(each.logprob) for each in (*token.alternatives, token)}
            after = {text: self._labels_after(written + text, labels) for text in shown if text}
            if not (after.get(token.text) and shown[token.text] and token.alternatives):
                break
            allowed = sum(shown[text] for text in after if after[text])
            hidden = self._most_hidden(token, shown, len(written), labels)
            self._add_doubt(labels, probability * hidden / (allowed + hidden))
            for text, following in after.items():
                if len(following) == 1:
                    self._settled[following[0]] += probability * shown[text] / allowed
                elif following and text != token.text:
                    self._branches.append(Branch(probability * shown[text] / allowed, following, (*path, text)))
            probability, labels, path = (
                probability * shown[token.text] / allowed,
                after[token.text],
                (*path, token.text),
            )
            if len(labels) == 1:
                return
        self._add_doubt(labels, probability)

    def _labels_after(self, text: bytes, labels: Sequence[str]) -> tuple[str, ...]:
        def fits(spelt: bytes) -> bool:
            return spelt.startswith(text) or bool(text.startswith(spelt) and _CLOSING.fullmatch(text, len(spelt)))

        return tuple(label for label in labels if len(text) >= len(self._opening) and fits(self._spelt[label]))

    def _most_hidden(self, token: Token, shown: dict[bytes, float], written: int, labels: Sequence[str]) -> float:
        """Return the most that the allowed tokens which the engine does not show, or garbles, can have together."""
        rests = [self._spelt[label][written:] + b"}\n" for label in labels]
        possible = {rest[:end] for rest in rests for end in range(1, len(rest) + 1)}
        listed = [math.exp(each.logprob) for each in token.alternatives]
        hidden = min(max(0.0, 1 - sum(listed)), min(listed) * len(possible - shown.keys()))
        if not all(rest.isascii() for rest in rests):  # a part of a character may come as nothing, or as U+FFFD
            garbled = (each for each in token.alternatives if not each.text or _REPLACEMENT in each.text)
            hidden += sum(math.exp(each.logprob) for each in garbled)
        return hidden

    def _add_doubt(self, labels: Sequence[str], probability: float) -> None:
        for label in labels:
            self._doubt[label] += probability

    def _doubt_of(self, label: str) -> float:
        return self._doubt[label] + sum(each.probability for each in self._branches if label in each.labels)
