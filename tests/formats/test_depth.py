import io
import json
import random

import numpy as np
import pytest

from shardrun.errors import ItemError
from shardrun.formats.depth import MOST_LEVELS, check_depth
from shardrun.formats.encode import encode
from shardrun.formats.export import decode_output, write_records
from shardrun.formats.flat import flatten
from shardrun.formats.piece_file import read_piece_file, write_piece
from shardrun.job.sinks.checkpoint_file import decode_lines, encode_line
from tests.formats.test_export import SUFFIXES, load


def nested(levels, value=1, wrap=lambda inner: [inner]):
    for _ in range(levels):
        value = wrap(value)
    return value


def test_brackets_quotes_and_backslashes_in_strings_neither_add_levels_nor_hide_them():
    for seed in range(100):
        rng = random.Random(seed)

        def wrap(inner, rng=rng):
            text = "".join(rng.choices('[]{}"\\é', k=rng.randrange(6)))
            return rng.choice([{text: inner}, [text, inner, text]])

        deepest = nested(MOST_LEVELS, wrap=wrap)
        assert check_depth(data := json.dumps(deepest, ensure_ascii=False).encode()) == data
        with pytest.raises(ItemError):
            check_depth(json.dumps(wrap(deepest), ensure_ascii=False).encode())


@pytest.mark.parametrize("leaf", [1, np.float32(1), float("nan")])
@pytest.mark.parametrize("levels", [MOST_LEVELS + 1, 600, 5000])
def test_a_result_beyond_the_limit_is_a_plain_error_in_a_file_and_in_a_piece(levels, leaf):
    for write in (lambda result: encode(result, ".json"), lambda result: encode_line(0, {"result": result})):
        with pytest.raises(ItemError, match="nested more than 200 levels"):
            write(nested(levels, leaf))


@pytest.mark.parametrize("wrap", [lambda inner: [inner], lambda inner: {"a": inner}])
def test_a_result_at_the_limit_comes_back_from_every_kind_of_file(tmp_path, wrap):
    line = {"item": "a", "result": nested(MOST_LEVELS, wrap=wrap)}
    assert decode_output(encode(line["result"], ".json"), ".json") == line["result"]
    assert next(decode_lines(encode_line(0, line)[0])).line == line
    for suffix in (".jsonl", ".parquet"):
        assert list(read_piece_file(io.BytesIO(write_piece([line], suffix)), suffix)) == [line]
    for path in (tmp_path / f"all{suffix}" for suffix in SUFFIXES):
        for records in ([line], flatten([line])):
            assert write_records(records, path) == len(load(path)) == 1


def test_a_saved_line_beyond_the_limit_is_computed_again():
    record = {"part": 0, "line": {"result": nested(MOST_LEVELS + 1)}}
    assert list(decode_lines(json.dumps(record).encode())) == []
