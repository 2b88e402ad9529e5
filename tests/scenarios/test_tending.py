"""`retry`, `redo` and `collect` take this job's files, and go by the names that the user knows."""

import json

PICKY = """
def work(path):
    return 1 / ("bad" not in path.name)
"""


def collected(lab):
    lab.command("collect", "out", "all.jsonl")
    return [json.loads(line)["item"] for line in (lab.path / "all.jsonl").read_text().splitlines()]


def test_a_later_stage_and_hidden_folders_inside_out_are_left_alone(lab):
    names = lab.inputs(["a", "bad", "sub/c"])
    lab.handler(PICKY)
    lab.run(code=1)
    lab.command("out", "out/second", "--", "sh", "-c", 'case "$0" in *c.json) exit 1;; esac', "{in}", code=1)
    lab.command("out/sub", "out/third")
    (lab.out / ".ipynb_checkpoints").mkdir()
    (lab.out / ".ipynb_checkpoints/a-checkpoint.json").write_text("1")
    (lab.out / "._a.json").write_bytes(b"\0\5\26\7")
    others = set(lab.files()) - {"a.json", ".bad.json.failed", "sub/c.json"}
    assert collected(lab) == names
    (lab.out / ".shardrun/selection").unlink()
    assert (lab.status()["done"], lab.status()["failed"]) == (2, 1)
    lab.command("retry", "out")
    lab.command("redo", "out", "--match", "*", "--yes")
    assert set(lab.files()) == others


def test_a_later_stage_is_not_taken_for_a_folder_output(lab):
    lab.inputs(["a"])
    lab.run("--", "cp", "{in}", "{out}")
    lab.command("out", "out/second", "--", "cp", "{in}", "{out}")
    lab.command("redo", "out", "--match", "*", "--yes")
    assert ((lab.out / "a").exists(), (lab.out / "second/a").exists()) == (False, True)


def test_hidden_inputs_that_were_listed_are_collected(lab):
    names = lab.inputs([".a", ".sub/deep/b"])
    (lab.path / "list").write_text("\n".join(names))
    lab.handler()
    lab.run("--files", "list")
    assert collected(lab) == names
