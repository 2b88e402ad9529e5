"""A cutter that is defined outside the package gets all that the built-in ones get."""

import json

import pytest
from click.testing import CliRunner

import shardrun
from shardrun.cli.collect import collect
from shardrun.cli.retry import retry
from shardrun.cutters import registry
from shardrun.cutters.cutter import Cutter
from shardrun.inputs.items import TextItem
from shardrun.inputs.split.splitter import Part
from tests.report.pages import report
from tests.runner.threads import run  # noqa: F401

TEXTS = {"a.txt": "one two three four five", "b.txt": "six seven"}
WORDS = " ".join(TEXTS.values()).split()
SOURCES = {"files": {}, "packs": {"pack": 5}, "rows": {"split": 5, "from_": "file"}}


class Words(Cutter):
    name = "word"

    def cut(self, whole, name, start=0):
        for number, word in list(enumerate(shardrun.read_text(whole).split()))[start:]:
            yield Part({"word": number}, TextItem(f"{name}, word {number}", word))


KIND = registry.CutterKind("word", key=("word",), place=("word",), can_seek=True, make=lambda setup: Words())


class Shout(shardrun.Handler):
    include = ("*.txt",)
    cutter = Words()
    batches, faults = [], {}

    def load(self, item):
        return shardrun.read_text(item)

    def predict(self, batch):
        for word in batch:
            if word in self.faults:
                raise self.faults[word]
        self.batches.append(batch)
        return [word.upper() for word in batch]


MODEL = f"{__name__}:Shout"


@pytest.fixture(autouse=True)
def _afresh(lab, monkeypatch):
    monkeypatch.setattr(registry, "KINDS", dict(registry.KINDS))
    monkeypatch.setattr(Shout, "batches", [])
    monkeypatch.setattr(Shout, "faults", {})
    lab.inputs(TEXTS | {"t.csv": "id,file\n1,a.txt\n2,b.txt\n"})


def start(run, source, **options):
    return run(MODEL, **SOURCES[source], **options, **({"include": ["*.csv"]} if source == "rows" else {}))


def computed():
    return sorted(word for batch in Shout.batches for word in batch)


def command(which, *words):
    done = CliRunner().invoke(which, list(map(str, words)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output


def collected(lab, *options):
    command(collect, lab.out, lab.path / "all.jsonl", *options)
    return [json.loads(line) for line in (lab.path / "all.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("source", SOURCES)
def test_its_parts_run_in_batches_and_the_commands_need_not_know_it(lab, run, source):
    """Only workers import a handler's file, so no command has the cutter in its registry."""
    registry.register(KIND)
    Shout.faults["three"] = ValueError("no good")
    assert start(run, source, batch_size=4).exit_code == 1
    assert max(map(len, Shout.batches)) > 1
    del registry.KINDS["word"]

    status = lab.status()
    assert status["rows"] == {"total": 7, "done": 6, "failed": 1}
    assert [(each.get("part") or each["keep"])["word"] for each in status["failures"]] == [2]
    page = report(lab).text
    assert all(words in page for words in ("word=0", "ONE", "no good"))
    assert "1 failed word" in command(retry, lab.out)

    Shout.faults.clear()
    Shout.batches.clear()
    assert (start(run, source).exit_code, computed()) == (0, ["three"])
    expected = [(at, word.upper()) for text in TEXTS.values() for at, word in enumerate(text.split())]
    assert [(record["word"], record["result"]) for record in collected(lab)] == expected


@pytest.mark.parametrize(("source", "is_registered"), [("files", True), ("files", False), ("rows", True)])
def test_a_stopped_run_goes_on_without_computing_a_part_again(lab, run, source, is_registered):
    if is_registered:
        registry.register(KIND)
    Shout.faults["four"] = shardrun.UsageError("Stop here.")
    with pytest.raises(shardrun.UsageError, match="Stop here"):
        start(run, source, batch_size=1, loaders=1)
    assert lab.checkpoints()
    assert {"ONE", "TWO", "THREE"} <= {record["result"] for record in collected(lab, "--partial")}
    Shout.faults.clear()
    assert start(run, source).exit_code == 0
    assert (computed(), lab.checkpoints()) == (sorted(WORDS), [])
    assert [record["result"] for record in collected(lab)] == [word.upper() for word in WORDS]


@pytest.mark.parametrize("source", ["files", "rows"])
def test_once_it_is_registered_the_report_shows_each_part_and_not_its_whole(lab, run, source):
    start(run, source)
    assert TEXTS["b.txt"] in report(lab).text
    registry.register(KIND)
    page = report(lab)
    assert TEXTS["b.txt"] not in page.text
    assert "seven" in page.text


def test_parts_that_lack_the_field_which_tells_them_apart_are_refused(lab, run, monkeypatch):
    """A resumed run would take one part's result for another's."""
    monkeypatch.setattr(Words, "name", "token")
    with pytest.raises(shardrun.UsageError, match="'token'"):
        start(run, "files")
    assert lab.outputs() == []
