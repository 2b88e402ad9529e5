"""A cutter that is held to a stretch gives just those parts, in whatever order a worker gets its pieces."""

import json
import random

import pytest

from shardrun.cutters.own import OwnParts
from shardrun.cutters.registry import Cutters
from shardrun.cutters.stretches import Cursors, WithinStretch
from shardrun.inputs.version import Version
from shardrun.job.sources.plans import Planned, Stretches


def pieces(parts, each):
    entry = Planned("a", "a", Version(1, 1.0), stretches=Stretches(parts, each, ""))
    entry = Planned.read(json.dumps(entry.to_record()).encode())
    return [entry.piece(output, Cutters({"user_cut": True, "split": each})) for output in entry.pieces]


def cutter(parts, made):
    def cut(item):
        for at in range(parts):
            made.append(at)
            yield {"at": at}, "text"

    return OwnParts(cut)


@pytest.mark.parametrize("seed", range(40))
def test_the_pieces_have_every_part_once(seed):
    chance, cursors = random.Random(seed), Cursors()
    parts, each = chance.randint(0, 60), chance.randint(1, 9)
    planned, own = pieces(parts, each), cutter(parts, [])
    for piece in chance.choices(planned, k=2 * len(planned)):
        first = piece.splitter.first
        given = WithinStretch(own, piece.splitter, cursors).cut(None, "a", first)
        if chance.random() < 0.2:  # as a canary does
            next(given, None)
            continue
        assert [part.line for part in given] == [{"part": at, "at": at} for at in range(first, first + piece.size)]
    assert sum(piece.size for piece in planned) == parts


def test_a_worker_that_takes_every_third_piece_passes_through_the_file_once():
    own, cursors = cutter(300, made := []), Cursors()
    for piece in pieces(300, 10)[2::3]:
        list(WithinStretch(own, piece.splitter, cursors).cut(None, "a", piece.splitter.first))
    assert made == list(range(300))
