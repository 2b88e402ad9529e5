"""What a program writes into {out_dir} beside its results, and a program that keeps failing. Workers are threads."""

import pytest

import shardrun
from shardrun import UnfinishedError, UsageError
from shardrun.errors import StorageError
from shardrun.inputs.globs import Globs
from shardrun.job.ops.reset import Reset
from shardrun.job.protocol.outputs import Outputs
from shardrun.storage import open_output
from tests.runner.threads import run  # noqa: F401


@pytest.fixture
def program(lab, run):
    """Run shell code for each input $f, of stem $s, in {out_dir}. Each start adds a character to `starts`."""

    def program(each, **options):
        loop = f'for f in "$1"/*; do s=${{f##*/}}; s=${{s%%.*}}; {each}; done'
        words = ["sh", "-c", f'echo >>{lab.path}/starts; cd "$2"; {loop}', "sh", "{in_dir}", "{out_dir}"]
        (lab.path / "starts").write_text("")
        return run(None, command=words, **options)

    return program


def starts(lab):
    return len((lab.path / "starts").read_text())


def contents(lab):
    return {name: (lab.out / name).read_text().strip() for name in lab.outputs()}


FIGURES = "mkdir -p ${s}_figs pics; cp $f ${s}_figs/1.png; ln -s $f pics/$s-1.png; echo ${s}_figs/1.png >$s.md"


@pytest.mark.parametrize("options", [{}, {"suffix": ".md", "drop_extension": True}, {"placeholder": "empty"}])
def test_side_files_are_published_and_are_not_outputs(lab, program, caplog, options):
    stems = ["a", "a1", "a_1", "ab", "1", "x/a", "y/a_figs2"]
    lab.inputs({f"{stem}.pdf": stem for stem in stems})
    assert program(f"{FIGURES}; touch run.log", **options).exit_code == 0
    expected = {}
    for stem in stems:
        name = stem.rpartition("/")[2]
        expected[stem + options.get("suffix", ".pdf")] = f"{name}_figs/1.png"
        expected[f"{stem}_figs/1.png"] = expected[f"{stem.removesuffix(name)}pics/{name}-1.png"] = stem
    assert (contents(lab), lab.drafts()) == (expected, [])
    assert "Not kept from {out_dir}: run.log." in caplog.text
    assert (lab.status()["done"], lab.status()["total"]) == (7, 7)
    reset = Reset(open_output(str(lab.out)))
    assert (len(list(reset.outputs())), reset.orphans(None)) == (7, [])


def test_a_side_file_never_passes_for_another_items_result(lab, program, caplog):
    lab.inputs({"a.pdf": "a", "a_1.pdf": "a_1", "b.pdf": "b", "b_1.pdf": "b_1"})
    job = {"each": "cp $f $s.md; echo page >${s}_1.md", "suffix": ".md", "drop_extension": True}
    program(**job, exclude="b_1.pdf")
    assert "Not kept from {out_dir}: " in caplog.text
    program(**job)
    found = {each["item"]: each["result"] for each in shardrun.results(lab.out)}
    assert found == {"a.pdf": "a", "a_1.pdf": "a_1", "b.pdf": "b", "b_1.pdf": "b_1"}
    lab.inputs(["a_1_1.pdf"])
    with pytest.raises(UsageError, match=r"needs the name a_1_1\.md"):
        program(**job)


def test_of_two_items_of_one_stem_none_links_to_the_others_figures(lab, program):
    lab.inputs({"a.doc": "a.doc", "a.pdf": "a.pdf"})
    assert program(FIGURES, suffix=".md").exit_code == 1
    [(loser, failure)] = lab.failures().items()
    winner = ({"a.doc", "a.pdf"} - {loser}).pop()
    assert "refers to a_figs, but that name is taken" in failure["error"]
    assert contents(lab) == {f"{winner}.md": "a_figs/1.png", "a_figs/1.png": winner, "pics/a-1.png": winner}


def test_side_files_come_first_and_the_next_attempt_replaces_them(lab, program, monkeypatch):
    def refuse(*_):
        raise StorageError("no room")

    lab.inputs({"a.pdf": "old"})
    each = "mkdir a_figs; touch a_figs/$(cat $f) a.md"
    with monkeypatch.context() as patch, pytest.raises(StorageError):
        patch.setattr(Outputs, "publish", refuse)
        program(each, suffix=".md")
    assert (lab.outputs(), lab.status()["done"]) == (["a_figs/old"], 0)
    lab.inputs({"a.pdf": "new"})
    program(each, suffix=".md")
    assert lab.outputs() == ["a.pdf.md", "a_figs/new"]


def test_redo_removes_an_outputs_side_files_with_it(lab, program):
    lab.inputs(["a.pdf", "a_1.pdf", "b.pdf"])
    program(FIGURES, suffix=".md")
    (lab.inp / "b.pdf").unlink()
    reset = Reset(open_output(str(lab.out)))
    reset.remove_orphans(reset.orphans(None))
    reset.remove(reset.matching(Globs(["a.pdf"])))
    assert lab.outputs() == ["a_1.pdf.md", "a_1_figs/1.png", "pics/a_1-1.png"]


PICKY = "grep -q good $f || exit 3; touch $s.out"


@pytest.mark.parametrize("count", [20, 200])
def test_a_program_that_fails_on_every_input_is_soon_given_up(lab, program, count):
    lab.inputs(count)
    with pytest.raises(UsageError, match="Every item tried has failed"):
        program(PICKY)
    assert (starts(lab) <= 25, lab.files()) == (True, [])


def test_among_many_bad_inputs_no_good_one_is_blamed(lab, program):
    names = lab.inputs({f"{at:02}.dat": "good" if at % 5 == 3 else "bad" for at in range(40)})
    assert program(PICKY, retries=0).exit_code == 1
    assert (lab.outputs(), len(lab.failures())) == (names[3::5], 32)
    assert starts(lab) < 60


def test_a_program_that_is_broken_here_blames_no_item(lab, program):
    lab.inputs({f"scan_{at:03}.dat": "good" for at in range(200)})
    each = f"test -e {lab.path}/library || exit 1; {PICKY}"
    (lab.path / "library").touch()
    program(each, limit=5)
    (lab.path / "library").unlink()
    with pytest.raises(UnfinishedError, match="Fix this machine"):
        program(each)
    assert (starts(lab) <= 20, len(lab.files())) == (True, 5)


def test_a_program_that_needs_two_files_of_a_case_is_not_a_broken_machine(lab, program):
    lab.inputs([f"c{case}_{channel}.nii" for case in range(3) for channel in (0, 1)])
    each = "c=${s%_*}; test -e $1/${c}_0.nii -a -e $1/${c}_1.nii || exit 1; touch $c.nii"
    for _ in range(2):
        with pytest.raises(UsageError, match=r"(?s)_0\.nii passes beside c._1\.nii and fails alone.*--folders 1"):
            program(each, strip="_0.nii", suffix=".nii")
        assert (starts(lab) <= 15, lab.files()) == (True, ["c0.nii", "c1.nii", "c2.nii"])
