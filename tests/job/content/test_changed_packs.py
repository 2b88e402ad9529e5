"""Packs, archives and the files that rows name: only a file whose content is new is computed again."""

import io
import os
import shutil
import tarfile
import zipfile

import pytest

from tests.job.content.piece_jobs import LOWER, job, llm, prompts, run  # noqa: F401

PACKED = {"split": None, "pack": 3}
FILES = {f"{text}.txt": text for text in "abcde"}
WORDS = """
class Words(shardrun.PartsHandler):
    def parts(self, item):
        return (({"at": at}, word.encode()) for at, word in enumerate(item.read_bytes().decode().split()))

    def load(self, item):
        return item.read_bytes().decode()

    def predict(self, words):
        if "bad" in words and not (HERE / "mended").exists():
            raise ValueError("a bad one")
        return [note(word) or word.upper() for word in words]
"""


def swap(one, other):
    os.rename(one, spare := one.with_name("spare"))
    os.rename(other, one)
    os.rename(spare, other)


def copy_over(folder):
    """Give every file a new time and inode."""
    os.rename(folder, old := folder.with_name("old"))
    shutil.copytree(old, folder, copy_function=shutil.copyfile)
    shutil.rmtree(old)


def archive(name, members):
    data = io.BytesIO()
    if name.endswith(".zip"):
        with zipfile.ZipFile(data, "w") as file:
            for member, text in members.items():
                file.writestr(member, text)
    else:
        with tarfile.open(fileobj=data, mode="w:gz" if name.endswith(".gz") else "w") as file:
            for member, text in members.items():
                info = tarfile.TarInfo(member)
                info.size = len(text)
                file.addfile(info, io.BytesIO(text.encode()))
    return {name: data.getvalue()}


def asked(llm):
    return dict(zip(llm.by_item(), prompts(llm.results()), strict=True))


def test_a_changed_file_is_the_only_one_of_its_pack_to_be_computed_and_undoing_it_is_free(job):
    job.options |= PACKED
    job.lab.inputs(FILES)
    job.run()
    job.lab.inputs({"b.txt": "x"})
    assert "b.txt has changed" in job.lab.status()["changed_tables"][0]
    assert (job.run(), job.results(), job.counts) == (["x"], [*"AXCDE"], (2, 2, 1))
    job.lab.inputs({"b.txt": "b"})
    assert (job.run(), job.results(), job.counts) == ([], [*"ABCDE"], (2, 3, 0))
    job.lab.inputs({"b.txt": "x"})
    assert (job.run(), job.results(), job.lab.status()["changed_tables"]) == ([], [*"AXCDE"], [])


def test_a_copy_of_in_sets_no_pack_aside(job):
    job.options |= PACKED
    job.lab.inputs(FILES)
    job.run()
    copy_over(job.lab.inp)
    assert (job.run(), job.counts, job.aside()) == ([], (5, 0, 0), [])


def test_a_handler_is_given_swapped_files_again_since_it_may_use_their_names(job):
    job.options |= PACKED
    job.lab.inputs(FILES)
    job.run()
    swap(job.lab.inp / "a.txt", job.lab.inp / "e.txt")
    assert (job.run(), job.results()) == ([*"ae"], [*"EBCDA"])


def test_a_built_in_model_knows_files_that_were_swapped_moved_and_copied(llm):
    llm.options |= PACKED | {"option": {"prompt": "{text}", "temperature": 0}}
    llm.lab.inputs(FILES | {"e.txt": "longer"})
    llm.run()
    swap(llm.lab.inp / "a.txt", llm.lab.inp / "e.txt")
    os.renames(llm.lab.inp / "c.txt", llm.lab.inp / "sub/moved.txt")
    copy_over(llm.lab.inp)
    assert llm.run() == []
    assert asked(llm) == FILES | {"a.txt": "longer", "e.txt": "a", "sub/moved.txt": "c"}


def test_a_file_that_is_gone_keeps_its_result_when_another_of_its_pack_changes(job):
    job.options |= PACKED
    job.lab.inputs(FILES)
    job.run()
    (job.lab.inp / "a.txt").unlink()
    job.lab.inputs({"b.txt": "x"})
    assert (job.run(), job.results()) == (["x"], [*"AXCDE"])


def test_a_file_that_is_gone_does_not_fail_a_recompute(job):
    job.options |= PACKED
    job.lab.inputs(FILES)
    job.run()
    (job.lab.inp / "a.txt").unlink()
    job.lab.handler(LOWER)
    assert (job.run(recompute=True), job.by_item()) == ([*"bcde"], {f"{text}.txt": text for text in "bcde"})


def test_a_file_that_failed_is_tried_again_once_it_has_changed(job):
    job.options |= PACKED
    job.lab.inputs(FILES | {"b.txt": "bad"})
    job.run(code=1)
    assert job.run(code=1) == []
    job.lab.inputs({"b.txt": "good"})
    assert (job.run(), job.results()) == (["good"], ["A", "GOOD", *"CDE"])


@pytest.mark.parametrize("keeps_time", [False, True])
def test_a_file_that_changes_while_its_result_is_in_a_checkpoint(job, keeps_time):
    job.options |= PACKED
    job.lab.inputs(FILES | {"b.txt": "bad"})
    job.run(code=1)
    job.lab.command("retry", "out")
    job.lab.open_gate("mended")
    before = (path := job.lab.inp / "a.txt").stat()
    path.write_text("x")
    if keeps_time:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (job.run(), job.results()) == (["bad", "x"], ["X", "BAD", *"CDE"])


def test_a_changed_file_that_gives_the_same_result_is_current_afterwards(job):
    job.options |= PACKED
    job.lab.inputs(FILES)
    job.run()
    job.lab.inputs({"a.txt": "A"})
    assert (job.run(), job.lab.status()["changed_tables"]) == (["A"], [])
    assert (job.run(), job.counts) == ([], (5, 0, 0))
    job.lab.command("clean", "out", "-y")
    assert (job.run(), job.counts, job.lab.status()["changed_tables"]) == ([], (5, 0, 0), [])


def test_a_pack_whose_files_all_had_no_parts_is_made_again_when_one_changes(job):
    job.lab.handler(WORDS)
    job.options |= PACKED | {"model": "handler.py:Words"}
    job.lab.inputs({"a.txt": " "})
    job.run()
    job.lab.inputs({"a.txt": "a"})
    assert (job.run(), job.results()) == (["a"], ["A"])


def test_another_pack_size_reuses_every_file(job):
    job.lab.inputs(FILES)
    job.run(**PACKED)
    assert (job.run(split=None, pack=2, reuse=[job.put_away()]), job.results()) == ([], [*"ABCDE"])
    assert len(job.lab.files()) == 3


def test_redo_of_a_pack_computes_it_again(job):
    job.options |= PACKED
    job.lab.inputs(FILES)
    job.run()
    job.lab.inputs({"b.txt": "x"})
    job.run()
    job.lab.command("redo", "out", "--match", "b.txt", "-y")
    assert job.run() == [*"acx"]


@pytest.mark.parametrize("name", ["all.zip", "all.tar", "all.tar.gz"])
def test_an_archive_with_changed_new_and_reordered_members(job, name):
    job.options |= PACKED
    job.lab.inputs(archive(name, FILES))
    job.run()
    job.lab.inputs(archive(name, {"new.txt": "n", "e.txt": "e", "b.txt": "x", "a.txt": "a"}))
    assert (job.run(), job.results(), job.summary.total) == ([*"nx"], [*"NEXA"], 4)
    job.lab.inputs(archive(name, FILES))
    assert (job.run(), job.results(), job.counts) == ([], [*"ABCDE"], (0, 5, 0))


def test_a_built_in_model_knows_members_that_moved_and_an_archive_that_was_renamed(llm):
    llm.options |= PACKED
    llm.lab.inputs(archive("one.zip", {"a.txt": "a", "b.txt": "b"}) | archive("two.zip", {"c.txt": "c"}))
    llm.run()
    llm.lab.inputs(archive("one.zip", {"b.txt": "a"}) | archive("two.zip", {"a.txt": "c", "sub/z.txt": "b"}))
    assert (llm.run(), prompts(llm.results())) == ([], [*"acb"])
    os.rename(llm.lab.inp / "two.zip", llm.lab.inp / "three.zip")
    llm.lab.command("redo", "out", "--orphans", "-y")
    assert llm.run() == []
    assert asked(llm) == {"one.zip/b.txt": "a", "three.zip/a.txt": "c", "three.zip/sub/z.txt": "b"}


def test_a_damaged_archive_loses_no_result(job):
    job.options |= PACKED
    job.lab.inputs(archive("all.zip", {"a.txt": "a"}))
    job.run()
    job.lab.inputs({"all.zip": "half a download"})
    job.run(code=1)
    job.lab.inputs(archive("all.zip", {"a.txt": "a", "b.txt": "b"}))
    assert (job.run(), job.results()) == (["b"], [*"AB"])


def name_files(job, names):
    job.options |= {"from_": "path", "include": ["t.csv"]}
    job.write([{"path": name} for name in names])


def test_a_file_that_a_row_names_is_replaced(job):
    job.lab.inputs(FILES)
    name_files(job, FILES)
    job.run()
    job.lab.inputs({"d.txt": "x"})
    assert "d.txt has changed" in job.lab.status()["changed_tables"][0]
    assert (job.run(), job.results(), job.counts) == (["x"], [*"ABCXE"], (3, 1, 1))
    job.lab.inputs({"a.txt": "y", "d.txt": "d"})
    name_files(job, reversed(FILES))
    assert (job.run(), job.results()) == (["y"], [*"EDCBY"])


def test_a_file_outside_in_that_a_row_names_is_replaced(job):
    (outside := job.lab.path / "outside.txt").write_text("a")
    name_files(job, [str(outside), "../outside.txt"])
    job.run()
    outside.write_text("b")
    assert (job.run(), job.results()) == ([*"bb"], [*"BB"])


def test_a_missing_file_that_a_row_names_is_computed_when_it_arrives(job):
    job.lab.inputs({"a.txt": "a"})
    name_files(job, ["a.txt", "b.txt"])
    job.run(code=1)
    job.lab.inputs({"b.txt": "b"})
    assert (job.run(), job.results()) == (["b"], [*"AB"])


def test_a_built_in_model_knows_the_files_of_rows_that_were_moved(llm):
    llm.lab.inputs(FILES)
    name_files(llm, FILES)
    llm.run()
    (llm.lab.inp / "sub").mkdir()
    for name in FILES:
        os.rename(llm.lab.inp / name, llm.lab.inp / "sub" / name)
    name_files(llm, [f"sub/{name}" for name in reversed(FILES)])
    assert (llm.run(), prompts(llm.results())) == ([], [*"edcba"])


def test_a_missing_file_does_not_get_the_result_of_its_namesake_in_another_in(job):
    job.lab.inputs(FILES)
    name_files(job, FILES)
    job.run(source=shutil.copytree(job.lab.inp, job.lab.path / "theirs"))
    (job.lab.inp / "e.txt").unlink()
    job.run(reuse=[job.put_away()], code=1)
    assert (job.results(), job.summary.reused) == ([*"ABCD", None], 4)


def test_the_saved_parts_of_a_file_that_has_changed_never_pass_for_all_of_its_parts(job):
    job.lab.handler(WORDS)
    job.options |= PACKED | {"model": "handler.py:Words"}
    job.lab.inputs({"a.txt": "a b c", "b.txt": "bad"})
    job.run(code=1)
    job.lab.command("retry", "out")
    job.lab.inputs({"a.txt": "x y", "b.txt": "z"})
    assert (job.run(), job.results()) == ([*"xyz"], [*"XYZ"])
    job.lab.inputs({"a.txt": "a b c"})
    job.run()
    assert job.results() == [*"ABCZ"]


def test_of_a_file_with_a_failed_part_only_that_part_is_computed_again(job):
    job.lab.handler(WORDS)
    job.options |= PACKED | {"model": "handler.py:Words"}
    job.lab.inputs({"a.txt": "a bad c", "b.txt": "d e"})
    job.run(code=1)
    job.lab.open_gate("mended")
    job.lab.inputs({"b.txt": "x"})
    assert (job.run(), job.results()) == (["bad", "x"], ["A", "BAD", "C", "X"])


def test_the_parts_of_named_files_follow_their_rows(job):
    job.lab.handler(WORDS)
    job.options["model"] = "handler.py:Words"
    job.lab.inputs({"a.txt": "a b", "c.txt": "c"})
    name_files(job, ["a.txt", "a.txt", "c.txt"])
    job.run()
    name_files(job, ["c.txt", "a.txt", "c.txt", "a.txt"])
    assert (job.run(), job.results()) == (["c"], [*"CABCAB"])
    assert [line["row"] for line in job.lines()] == [0, 1, 1, 2, 3, 3]


@pytest.mark.parametrize("are_named", [False, True])
def test_only_the_parts_of_a_changed_file_are_computed(job, are_named):
    job.lab.handler(WORDS)
    job.options["model"] = "handler.py:Words"
    files = {"a.txt": "a b", "c.txt": "c d e", "empty.txt": "", "f.txt": "f"}
    job.lab.inputs(files)
    name_files(job, files) if are_named else job.options.update(PACKED)
    job.run()
    job.lab.inputs({"a.txt": "x y z"})
    assert (job.run(), job.results()) == ([*"xyz"], [*"XYZCDE", None, "F"])
    assert [line.get("at") for line in job.lines()] == [0, 1, 2, 0, 1, 2, None, 0]
    job.lab.inputs({"a.txt": "a b"})
    assert (job.run(), job.results()) == ([], [*"ABCDE", None, "F"])
    job.lab.inputs({"empty.txt": "full"})
    assert (job.run(), job.results()) == (["full"], [*"ABCDE", "FULL", "F"])
