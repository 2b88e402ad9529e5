"""A row's or a part's result as a file of its own."""

import json
import signal

import pytest

import shardrun
from tests.lab import until
from tests.scenarios.own_parts import CUT, WORDS, computed, lines, stop_when_held, texts

FILES = (*CUT, "--suffix", ".bin")
SPEAK = """
def speak(row):
    note(row["text"])
    return row["text"].encode()
"""


@pytest.fixture(autouse=True)
def _words(lab):
    lab.handler(WORDS)
    lab.env["BYTES"] = "1"


def held(lab):
    """Return what the files hold that the results name, and insist that OUT has no others."""
    named = [each["result"] for each in shardrun.results(lab.out) if each.get("result")]
    assert sorted(named) == sorted(texts(lab, ".bin"))
    return [(lab.out / name).read_text() for name in named]


def table(*words):
    return {"t.csv": "text,other\n" + "".join(f"{word},x\n" for word in words)}


def test_each_part_is_a_file_that_its_line_names(lab):
    lab.inputs({"sub/a.txt": "one bad three"})
    lab.run(*FILES, code=1)
    assert texts(lab, ".bin") == {"sub/a.txt/000000.bin": "ONE", "sub/a.txt/000002.bin": "THREE"}
    assert [line.get("result") for line in lines(lab, "sub/a.txt.jsonl")][:2] == ["sub/a.txt/000000.bin", None]
    computed(lab), lab.open_gate("fixed"), lab.command("retry", lab.out), lab.run(*FILES)
    assert (computed(lab), held(lab), lab.drafts()) == (["bad"], ["ONE", "BAD", "THREE"], [])
    lab.command("redo", lab.out, "--match", "*", "-y")
    assert lab.outputs() == []


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("def predict(self, batch): return [b.upper() for b in batch]\n"
         "    def save(self, result, item, path): path.mkdir(); (path / 'x.jsonl').write_text(result)", "/x.jsonl"),
        ("def load(self, item): return item\n"
         "    def predict(self, batch): return [None for i in batch if i.out.write_text(i.text().upper())]", ""),
    ],
)  # fmt: skip
def test_a_save_or_item_out_writes_it_and_a_result_folder_is_not_searched_for_pieces(lab, code, name):
    head = "class Own(shardrun.Handler):\n    suffix = '.d'\n    def load(self, item): return item.text()\n    "
    lab.handler(WORDS + head + code)
    lab.inputs({"a.txt": "one two"})
    lab.run(*CUT)
    assert [each["result"] for each in lab.collected()] == ["a.txt/000000.d", "a.txt/000001.d"]
    assert (lab.out / f"a.txt/000001.d{name}").read_text() == "TWO"


def test_an_input_that_is_named_like_the_lines_of_another_is_refused(lab):
    lab.inputs({"a.txt": "one", "a.txt.jsonl": "two"})
    assert "a.txt and a.txt.jsonl both need the name a.txt.jsonl" in lab.run(*FILES, code=2).error


def test_a_command_gets_a_row_as_json(lab):
    lab.inputs(table("one", "two", "é"))
    lab.run("--split", 2, "--keep", "text", "--suffix", ".out", "--", "cp", "{in}", "{out}")
    assert json.loads((lab.out / "t.csv/000002.out").read_text()) == {"text": "é", "other": "x"}
    assert [(each["text"], each["result"]) for each in lab.collected()][1] == ("two", "t.csv/000001.out")


def test_a_command_that_fails_halfway_leaves_no_file(lab):
    lab.inputs({"a.txt": "one bad three"})
    script = 'cp "$0" "$1"; ! grep -q bad "$0"'
    lab.run(*FILES, "--", "sh", "-c", script, "{in}", "{out}", code=1)
    assert (held(lab), lab.drafts()) == (["one", "three"], [])


def test_when_a_table_changes_its_files_move_with_their_rows(lab):
    lab.handler(SPEAK)
    options = ("--split", 2, "--suffix", ".bin")
    for words, new in (("abcde", "abcde"), ("ecfa", "f"), ("ecfab", ""), ("d", ""), ("abcde", "")):
        lab.inputs(table(*words))
        lab.run(*options)
        assert (held(lab), computed(lab)) == (list(words), list(new))
    lab.command("clean", lab.out, "-y")
    assert not list((lab.out / ".shardrun/aside").iterdir())
    lab.command(lab.inp, "other", *options, "--reuse", lab.out)
    assert ((lab.path / "other/t.csv/000004.bin").read_text(), computed(lab)) == ("e", [])


def test_a_file_that_is_changed_and_put_back_has_its_own_results_each_time(lab):
    """Both versions have the same lines, but for their files' digests."""
    for text, new in (("a b c", "abc"), ("x y z", "xyz"), ("a b c", ""), ("q", "q"), ("x y z", "")):
        lab.inputs({"a.txt": text})
        lab.run(*FILES)
        assert (held(lab), computed(lab)) == (text.upper().split(), list(new))
    (lab.inp / "a.txt").rename(lab.path / "away"), lab.inputs({"b.txt": "b"})
    lab.command("redo", lab.out, "--orphans", "-y")
    assert lab.outputs() == []


def test_saved_lines_get_their_files_back_after_a_run_on_another_version(lab):
    first = {"a.txt": "a b c stop"}
    lab.inputs(first), stop_when_held(lab, *FILES, after=lambda: len(lab.outputs()) == 3), computed(lab)
    lab.inputs({"a.txt": "v w x y z stop"})
    stop_when_held(lab, *FILES, after=lambda: len(lab.outputs()) == 5), computed(lab)
    lab.inputs(first), lab.open_gate(), (lab.out / "a.txt/20240101.md").write_text("the user's")
    lab.run(*FILES)
    assert (held(lab), computed(lab)) == (["A", "B", "C", "STOP"], ["stop"])
    assert (lab.out / "a.txt/20240101.md").exists()


@pytest.mark.parametrize("split", [(), ("--split", 10)])
def test_a_runner_that_was_taken_for_dead_displaces_no_file_of_its_successor(lab, split):
    lab.inputs({"a.txt": "a stop b c"})
    frozen = lab.start(*FILES, *split, "--stale-after", 1, "--loaders", 1)
    until(lambda: "held" in lab.notes())
    frozen.signal(signal.SIGSTOP)
    lab.inputs({"a.txt": "w x y z"})
    lab.run(*FILES, *split)
    lab.open_gate(), frozen.signal(signal.SIGCONT)
    frozen.wait(None)
    assert held(lab) == ["W", "X", "Y", "Z"]


@pytest.mark.parametrize("split", [(), ("--split", 3), ("--split", 10)])
def test_the_files_that_a_killed_runner_saved_no_line_for_go_when_their_parts_fail_or_are_gone(lab, split):
    lab.inputs({"a.txt": "a b c d e stop"})
    killed = lab.start(*FILES, *split, "--loaders", 1)
    until(lambda: len(texts(lab, ".bin")) == 5)
    killed.kill()
    (lab.out / "a.txt/20240101.md").write_text("the user's")
    lab.inputs({"a.txt": "w x y bad"})
    lab.run(*FILES, *split, code=1)
    assert held(lab) == ["W", "X", "Y"]
    assert (lab.out / "a.txt/20240101.md").exists()


@pytest.mark.parametrize("cut", [(), (*CUT, "--from", "text")])
def test_the_files_that_no_line_names_go_from_a_tables_folder(lab, cut):
    options = (*cut, "--split", 2, "--suffix", ".bin")
    lab.handler(WORDS if cut else SPEAK)
    lab.inputs(table("a.dat", "b.dat") | {"a.dat": "a", "b.dat": "b"})
    lab.run(*options)
    before = held(lab)
    lab.inputs(table("a.dat", "b.dat", "a.dat"))
    for name in ("000002/000001", "000003/000000") if cut else ("000003", "000017"):
        (left := lab.out / f"t.csv/{name}.bin").parent.mkdir(exist_ok=True)
        left.write_text("of a longer table")
    lab.run(*options)
    assert held(lab) == [*before, before[0]]
    left.parent.mkdir(exist_ok=True), left.write_text("from a runner that had not noticed the change")
    lab.run(*options)
    assert held(lab) == [*before, before[0]]
    lab.inputs(table("b.dat")), lab.run(*options)
    assert (held(lab), len(list((lab.out / "t.csv").iterdir()))) == (before[1:], 2)
