"""Whatever a handler returns comes back from a checkpoint as the piece would have had it."""

import random

import numpy as np
import pytest

from shardrun.formats.piece_file import write_piece
from shardrun.inputs.version import Version
from shardrun.job.sinks.checkpoint_file import decode_lines, encode_line, encode_retry

LEAVES = [None, True, 7, 2**60, 0.1, float("nan"), -float("inf"), "é\n\u2028\x85", "\udcff", (1, 2), {3: 4}]
LEAVES += [np.float16(0.1), np.float32(0.1), np.int8(3), np.zeros((0, 2)), np.eye(2, dtype="bool")]
LEAVES += [np.arange(6, dtype=">u2").reshape(2, 3).T, np.float32([0.1, np.nan])]


def any_value(chance, depth=0):
    kind = chance.randrange(3 if depth < 3 else 1)
    members = [any_value(chance, depth + 1) for _ in range(chance.randrange(3) * bool(kind))]
    return [chance.choice(LEAVES), members, dict(zip(("data", "line"), members, strict=False))][kind]


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_a_saved_line_gives_the_same_piece(suffix):
    chance = random.Random(0)
    for part in range(300):
        line = {"row": part, "result": any_value(chance)}
        [saved] = decode_lines(encode_line(part, line, Version(3, 0.1))[0])
        assert (saved.part, saved.version) == (part, (3, 0.1))
        assert write_piece([saved.line], suffix) == write_piece([line], suffix), line


def test_a_record_that_is_cut_off_costs_only_itself():
    first, last = encode_retry(0), encode_line(1, {"result": np.ones(3)})[0]
    assert all([saved.part for saved in decode_lines(first + last[:end])] == [0] for end in range(len(last) - 1))
