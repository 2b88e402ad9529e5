"""Score the labels on llama-server, which can be made to write given tokens, and tells how likely each one was.

A score is the probability that the free model writes the label's tokens and ends, as a share of that for all labels.
Each reply also shows the likeliest tokens at each step. They bound the other labels, so the unlikely need no request.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardrun.errors import ItemError
from shardrun.models.llm.replies import Token

_NEGLIGIBLE = 0.001
"""The labels that were not asked for have no more than this together."""
_ALTERNATIVES, _GROWTH, _MOST_ALTERNATIVES = 100, 8, 500_000
_END = -1


class Spelling(NamedTuple):
    ids: tuple[int, ...]
    whole_from: int
    """From this token on, each is whole characters. A grammar that names any other token crashes llama-server."""

    @classmethod
    def read(cls, tokens: list[dict[str, Any]]) -> "Spelling":
        """Read the reply of /tokenize, in which a piece that is not valid UTF-8 is a list of bytes."""
        odd = [at for at, each in enumerate(tokens) if not isinstance(each["piece"], str) or each["piece"] < "\x01"]
        return cls(tuple(each["id"] for each in tokens), max(odd, default=-1) + 1)


class Question(NamedTuple):
    given: tuple[int, ...]
    """The tokens that are to follow the prompt."""
    forced: tuple[int, ...]
    """The tokens that the engine is then to write."""
    alternatives: int

    @property
    def grammar(self) -> str:
        return 'root ::= ""' + "".join(f" <[{each}]>" for each in self.forced if each != _END)


class NextToken(NamedTuple):
    """What is known of the token that follows some others."""

    logprobs: dict[int, float]
    rest: float
    """No token that is missing from `logprobs` has more."""

    def most_for(self, token: int) -> float:
        """Return a token's log-probability, or else its upper bound. The end may be any token that is known."""
        return self.logprobs.get(token, max(self.logprobs.values(), default=0.0) if token == _END else self.rest)


class ForcedScores:
    """Ask `next_question`, and `learn` from its answer, until there is none."""

    def __init__(self, labels: Mapping[str, Spelling], filler: int) -> None:
        """`filler` is any token of whole characters."""
        self._labels = {label: Spelling((*ids, _END), whole_from) for label, (ids, whole_from) in labels.items()}
        self._filler = filler
        self._sought = Counter[tuple[int, ...]]()
        self._steps: defaultdict[tuple[int, ...], NextToken] = defaultdict(lambda: NextToken({}, 0.0))

    def scores(self) -> dict[str, float]:
        weights = self._weights()
        total = sum(weight for weight, unknown in weights.values() if unknown is None)
        return {label: weight / total if unknown is None else 0.0 for label, (weight, unknown) in weights.items()}

    def next_question(self) -> Question | None:
        """Return what to ask about the likeliest label that is not known yet, if it can still matter."""
        weights = self._weights()
        left = [(weight, label, at) for label, (weight, at) in weights.items() if at is not None]
        if sum(each[0] for each in left) <= _NEGLIGIBLE * sum(weight for weight, at in weights.values() if at is None):
            return None
        _, label, at = max(left, key=lambda each: each[0])
        ids, whole_from = self._labels[label]
        if at >= whole_from:
            return Question(ids[:whole_from], ids[whole_from:], _ALTERNATIVES)
        # This token cannot be forced, so it is looked for among ever more alternatives to another.
        self._sought[ids[:at]] += 1
        if (alternatives := _ALTERNATIVES * _GROWTH ** self._sought[ids[:at]]) > _MOST_ALTERNATIVES:
            raise ItemError(f"The engine does not tell the probability of the label {label!r}.")
        return Question(ids[:at], (self._filler,), alternatives)

    def learn(self, question: Question, tokens: list[Token]) -> None:
        if len(tokens) < len(question.forced):
            raise ItemError("The prompt leaves no room in the engine's context for every label.")
        before = question.given
        for forced, token in zip(question.forced, tokens, strict=False):
            if forced not in (token.id, _END):
                raise ItemError("The engine did not write the label that it was asked for, so there are no scores.")
            shown, known = {each.id: each.logprob for each in token.alternatives}, self._steps[before]
            rest = min(shown.values(), default=0.0)
            self._steps[before] = NextToken(shown | {forced: token.logprob} | known.logprobs, min(rest, known.rest))
            before = (*before, forced)

    def _weights(self) -> dict[str, tuple[float, int | None]]:
        """Return each label's probability or its upper bound, scaled to the highest, and its first unknown token."""
        bounds = {label: self._bound(ids) for label, (ids, _) in self._labels.items()}
        if (highest := max(bound for bound, _ in bounds.values())) == -math.inf:
            raise ItemError("The model gives none of the labels any probability.")
        return {label: (math.exp(bound - highest), unknown) for label, (bound, unknown) in bounds.items()}

    def _bound(self, ids: tuple[int, ...]) -> tuple[float, int | None]:
        steps = [self._steps[ids[:at]] for at in range(len(ids))]
        unknown = next((at for at, step in enumerate(steps) if ids[at] not in step.logprobs), None)
        return sum(step.most_for(each) for each, step in zip(ids, steps, strict=True)), unknown
