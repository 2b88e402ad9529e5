"""Whichever lines are saved, a resumed piece equals a fresh run's, and no saved part is computed again."""

import random

import pytest

from shardrun.cutters import registry
from shardrun.cutters.cutter import Cutter
from shardrun.inputs.items import TextItem
from shardrun.inputs.split.splitter import Part
from shardrun.job.sinks.checkpoint_file import decode_lines, encode_retry
from shardrun.worker.messages import Done, PartsDone, Position
from tests.worker.piece_bench import Bench, Texts, Words

BAD = ValueError("no good")


class Seeking(Cutter):
    name, started = "word", None

    def cut(self, whole, name, start=0):
        self.started = start
        for at, word in list(enumerate(whole.path.read_text().split()))[start:]:
            yield Part({"word": at}, TextItem(name, word))


def seeking(folder, monkeypatch):
    monkeypatch.setitem(registry.KINDS, "word", registry.CutterKind("word", key=("word",), can_seek=True))
    handler = Texts()
    handler.cutter = Seeking()
    return Bench(folder, handler)


def make_piece(bench, kind, chance):
    """Return all its words, which differ."""
    most = 1 if kind in ("pack", "archive") else 4
    texts = [" ".join(f"w{at}-{each}" for each in range(chance.randint(1, most))) for at in range(chance.randint(1, 5))]
    if "archive" in kind:
        bench.archive(*((chance.choice("abc"), text) for text in texts))  # some members have the same name
    elif "pack" in kind:
        bench.pack(**dict(zip("abcde", texts, strict=False)))
    else:
        bench.one_file(" ".join(texts))
    return " ".join(texts).split()


def saved_words(bench):
    plan = bench.piece.plan or bench.digest("a")
    lines = bench.outputs.checkpoints.read(bench.piece.output, plan).lines.values()
    return {line["result"].lower() for line in lines if "result" in line}


@pytest.mark.parametrize("kind", ["pack", "archive", "seeking file", "cut file", "cut pack", "cut archive"])
def test_a_piece_is_the_same_whatever_was_saved(tmp_path, monkeypatch, kind):
    if kind == "seeking file":
        bench = seeking(tmp_path, monkeypatch)
    else:
        bench = Bench(tmp_path, Words() if "cut" in kind else Texts(), pack=None if "file" in kind else 5)
    for seed in range(25):
        chance = random.Random(seed)
        words = make_piece(bench, kind, chance)
        bench.start_afresh()
        bench.run()
        fresh = bench.file.read_bytes()
        assert bench.results() == [word.upper() for word in words]
        for _ in range(chance.randint(1, 3)):  # in each of these runs other wholes fail, so the numbers move
            bench.handler.cut_stops_at = {word: BAD for word in words if chance.random() < 0.2}
            bench.file.unlink(missing_ok=True)
            saved = saved_words(bench)
            bench.run()
            assert saved.isdisjoint(bench.handler.calls), seed
            if bench.file.exists() and None not in bench.results():
                assert bench.file.read_bytes() == fresh, f"{seed}: parts are missing, and no error says so"
            bench.save([record for record in bench.records() if chance.random() < 0.7])
        bench.handler.cut_stops_at = {}
        bench.file.unlink(missing_ok=True)
        saved = saved_words(bench)
        assert type(bench.run()) is Done
        assert bench.file.read_bytes() == fresh, seed
        assert bench.handler.calls == [word for word in words if word not in saved], seed


def test_a_cutter_that_can_seek_passes_over_the_saved_parts(tmp_path, monkeypatch):
    bench = seeking(tmp_path, monkeypatch)
    bench.one_file("a b c")
    bench.stop_after(2)
    bench.run()
    assert (bench.handler.cutter.started, bench.results()) == (2, ["A", "B", "C"])


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path, Words(), pack=3)


def fail_and_retry(bench, word):
    """Leave what `retry` does of a piece in which a file could not be cut at this word."""
    bench.handler.cut_stops_at = {word: BAD}
    bench.run()
    lines = zip(decode_lines(b"".join(bench.records())), bench.records(), strict=True)
    bench.save([encode_retry(each.part) if "error" in each.line else record for each, record in lines])
    bench.file.unlink()
    bench.handler.cut_stops_at = {}


def test_lines_that_move_are_saved_again_under_their_new_numbers(bench):
    bench.pack(a="a1 a2 a3", b="b1 b2")
    fail_and_retry(bench, "a1")
    bench.run()
    assert (bench.numbers(), [each.done for each in bench.told(PartsDone)]) == ([0, 1, 2, 3, 4], [1, 1, 1, 0, 0])


def test_a_file_that_has_gone_keeps_its_results_and_needs_no_error(bench):
    bench.pack(a="a1 a2", b="b1", c="c1")
    fail_and_retry(bench, "c1")
    (bench.inp / "a").unlink()
    bench.run()
    assert bench.results() == ["A1", "A2", "B1", "C1"]


def test_an_older_line_after_a_files_first_parts_does_not_show_that_those_are_all(bench):
    bench.pack(a="a1 a2 a3", b="b1 b2")
    fail_and_retry(bench, "a1")
    bench.stop_after(1)
    bench.run(fatal={Position(whole=0): "It crashed."})
    assert bench.results() == ["A1", None, "B1", "B2"]


def test_members_of_one_name_keep_their_own_results(bench):
    bench.archive(("a", "old1 old2"), ("a", "new1 new2"))
    bench.stop_after(3)
    bench.run()
    assert (bench.results(), bench.handler.calls) == (["OLD1", "OLD2", "NEW1", "NEW2"], ["new2"])
    assert [line.get("name_copy") for line in bench.lines()] == [None, None, 2, 2]
