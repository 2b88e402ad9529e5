"""Scores against random toy models, whose true probabilities are found by trying every answer."""

import functools
import math
import random
from collections import Counter

import pytest

from shardrun.errors import BadAnswerError, ItemError
from shardrun.models.llm.forced_scores import ForcedScores, Spelling
from shardrun.models.llm.held_scores import TOLERANCE, HeldScores
from shardrun.models.llm.labels import label_of
from shardrun.models.llm.replies import Answer, Token

LABELS = ["1", "10", "no", "not bad", "not good", "é", "è", "-1"]
WORDS = ("1", "0", "10", "no", "n", "o", "t", "not", " bad", " good", " ", "bad", "good", "é", "-", "The", "x", ",")
PIECES = [*(word.encode() for word in WORDS), b"\xc3", b"\xa9", b"\xa8", b'"', b'"}', b'"-', b'",', b"}"]
START = b'{"label":'


def toy_model(seed, size, spread):
    @functools.cache
    def probabilities(before):
        rng = random.Random(f"{seed}{before}")
        weights = [math.exp(rng.gauss(0, spread)) for _ in range(size)]
        return [each / sum(weights) for each in weights]

    return probabilities


def whole(label):
    return f'"{label}"}}'.encode()


def allowed(model, path, labels):
    shown = zip(PIECES, model(path), strict=True)
    return {piece: p for piece, p in shown if any(whole(each).startswith(b"".join(path) + piece) for each in labels)}


def held_truth(model, path=(), probability=1.0):
    if not (after := allowed(model, path, LABELS)):
        return Counter({b"".join(path)[1:-2].decode(): probability})
    total = sum(after.values())
    return sum((held_truth(model, (*path, piece), probability * p / total) for piece, p in after.items()), Counter())


def held_answer(model, labels, top, is_masked, garbles):
    def token(piece, p, alternatives=()):
        return Token(piece.decode(errors="replace").encode() if garbles else piece, math.log(p), None, alternatives)

    path, tokens = (), [Token(START, 0.0, None, [])]
    while after := allowed(model, path, labels):
        shown = dict(zip(PIECES, model(path), strict=True))
        shown = {piece: p / sum(after.values()) for piece, p in after.items()} if is_masked else shown
        written = max(after, key=after.get)
        tokens.append(token(written, shown[written], [token(*each) for each in Counter(shown).most_common(top)]))
        path = (*path, written)
    return tokens


@pytest.mark.parametrize(("top", "is_masked", "garbles"), [(20, 1, 0), (3, 1, 0), (20, 0, 0), (5, 0, 0), (20, 0, 1)])
@pytest.mark.parametrize("asks_again", [False, True])
def test_a_held_score_is_right_or_left_out(top, is_masked, garbles, asks_again):
    given = 0
    for seed in range(150):
        model = toy_model(seed, len(PIECES), 4)
        scores = HeldScores(LABELS, held_answer(model, LABELS, top, is_masked, garbles))
        while asks_again and (branch := scores.take_branch()):
            scores.follow(branch, held_answer(model, branch.labels, top, is_masked, garbles))
        truth, found = held_truth(model), scores.scores()
        assert found == pytest.approx({label: truth[label] for label in found}, abs=TOLERANCE), seed
        given += len(found)
    assert given > (600 if (top, is_masked, asks_again) == (20, True, True) else 10)


def test_a_forced_score_is_right():
    for seed in range(20):
        rng, model = random.Random(seed), toy_model(seed, 1000, 4)
        spelt = {tuple(rng.choices([*range(1, 5), rng.randrange(1, 1000)], k=rng.randint(1, 3))) for _ in range(30)}
        labels = {str(ids): Spelling(ids, rng.randint(0, len(ids)) if rng.random() < 0.3 else 0) for ids in spelt}
        scores = ForcedScores(labels, filler=7)
        while question := scores.next_question():
            before, tokens = question.given, []
            for forced in (max(each, 0) for each in question.forced):  # token 0 ends an answer
                likeliest = Counter(dict(enumerate(model(before)))).most_common(question.alternatives)
                shown = [Token(b"", math.log(p), each, []) for each, p in likeliest]
                tokens.append(Token(b"", math.log(model(before)[forced]), forced, shown))
                before = (*before, forced)
            scores.learn(question, tokens)
        truth = {str(ids): math.prod(model(ids[:at])[it] for at, it in enumerate((*ids, 0))) for ids in spelt}
        assert scores.scores() == pytest.approx({key: p / sum(truth.values()) for key, p in truth.items()}, abs=0.001)


def test_no_grammar_names_a_part_of_a_character_and_a_short_reply_gives_no_score():
    pieces = ["a", [229, 165], [189], "b"]
    spelling = Spelling.read([{"id": at, "piece": piece} for at, piece in enumerate(pieces)])
    scores, grammars = ForcedScores({"a好b": spelling}, filler=9), []
    while question := scores.next_question():
        with pytest.raises(ItemError, match="no room"):
            scores.learn(question, [])
        shown = [Token(b"", -1.0, len(question.given), [])]
        scores.learn(question, [Token(b"", -1.0, each, shown) for each in question.forced])
        grammars.append((question.given, question.grammar.removeprefix('root ::= "" ')))
    assert grammars == [((), "<[9]>"), ((0,), "<[9]>"), ((0, 1), "<[9]>"), ((0, 1, 2), "<[3]>")]


@pytest.mark.parametrize(
    ("text", "reason", "label"),
    [
        ('{"label": "good"}', "stop", "good"),
        ('```json\n{ "label":"\\u00e9 \\"x\\""  \n\n', "length", 'é "x"'),
        (" **Good.**\n", "stop", "good"),
        ("A", "stop", "A"),
        ("A.", "stop", None),
        ("good", "length", None),
        ("not good", "stop", None),
        ("good or bad", "stop", None),
        ('{"label": "goo', "length", None),
        ('{"label": "fine"}', "stop", None),
        ("...", "stop", None),
    ],
)
def test_an_answer_is_one_label_or_an_error(text, reason, label):
    labels = ["good", "bad", "a", "A", 'é "x"', "*"]
    if label:
        assert label_of(Answer(text, reason), labels) == label
    else:
        with pytest.raises(BadAnswerError, match="none of the choices"):
            label_of(Answer(text, reason), labels)
