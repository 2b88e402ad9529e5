"""Changed inputs in jobs whose items or outputs are more than one plain file. Workers are threads."""

import json

import pytest

from benchmarks.media import grey_frames, pdf, write_video
from tests.job.content.file_jobs import job  # noqa: F401
from tests.runner.threads import run  # noqa: F401


def command(job, script, *arguments):
    """Make the job run this shell code, in which `note` is the handlers' function."""
    note = f'note() {{ printf "%s\\0" "${{1##*/}}" >>{job.lab.path}/notes; }}; '
    job.model, job.options = None, {"command": ["sh", "-c", note + script, "sh", *arguments]}


def results(lab, name):
    return [json.loads(line)["result"] for line in (lab.out / name).read_text().splitlines()]


def test_a_folder_item_counts_by_the_names_and_bytes_in_it(lab, job):
    lab.handler("""
        def work(path):
            note(path.name)
            return {file.name: file.read_text() for file in path.rglob("*.txt")}
    """)
    job.options["folders"] = 1
    job.write({f"{case}/deep/1.txt": "one" for case in ("added", "edited", "renamed", "same")})
    job.run()
    job.copy_inputs()
    job.write({"added/2.txt": "two", "edited/deep/1.txt": "uno", "same/.lock": ""})
    (lab.inp / "renamed/deep/1.txt").rename(lab.inp / "renamed/deep/3.txt")
    assert job.run() == ["added", "edited", "renamed"]
    assert [lab.result(name) for name in ("edited", "renamed")] == [{"1.txt": "uno"}, {"3.txt": "one"}]
    (lab.inp / "added/2.txt").unlink()
    assert (job.run(), lab.result("added")) == ([], {"1.txt": "one"})


@pytest.mark.parametrize("options", [{}, {"suffix": ".d"}], ids=["no suffix", "suffix"])
def test_a_folder_output_is_set_aside_and_brought_back_whole(job, options):
    command(job, 'note "$1"; mkdir -p "$2/deep"; cp "$1" "$2/deep/$(cat "$1")"', "{in}", "{out}")
    job.options |= options
    job.write({"a": "apple", "b": "berry"})
    job.run()
    first = job.contents()
    job.write({"a": "acorn"})
    assert (job.run(), sorted(job.contents().values()), job.aside()) == (["a"], ["acorn", "berry"], ["apple"])
    job.write({"a": "apple"})
    assert (job.run(), job.contents(), job.lab.drafts()) == ([], first, [])
    assert "2 outputs, 10 bytes" in job.command("clean", "-y")
    assert (job.aside(), job.contents()) == ([], first)


@pytest.mark.parametrize("placeholder", ["hidden", "empty"])
def test_an_empty_result_is_set_aside_and_brought_back(lab, job, placeholder):
    command(job, 'note "$1"; grep apple "$1" >"$2"; true', "{in}", "{out}")
    job.options |= {"placeholder": placeholder, "suffix": ".hits"}
    for text, computed, result in [("berry", ["a"], ""), ("apple", ["a"], "apple\n"), ("berry", [], "")]:
        job.write({"a": text})
        assert (job.run(), job.contents(), lab.status()["done"]) == (computed, {"a.hits": result}, 1)
    assert job.run() == []


def test_side_files_go_aside_with_their_result_and_are_never_left_out_when_it_returns(job):
    each = 's=${f##*/}; s=${s%.*}; note "$f"; mkdir ${s}_figs; cp "$f" "${s}_figs/$(cat "$f").png"; echo text >$s.md'
    command(job, f'cd "$2"; for f in "$1"/*; do {each}; done', "{in_dir}", "{out_dir}")
    job.options |= {"suffix": ".md", "drop_extension": True}
    job.write({"a.pdf": "apple", "b.pdf": "berry"})
    job.run()
    first = job.contents()
    job.write({"a.pdf": "acorn"})
    assert (job.run(), job.aside()) == (["a.pdf"], ["apple", "text\n"])
    assert job.lab.outputs() == ["a.md", "a_figs/acorn.png", "b.md", "b_figs/berry.png"]
    job.write({"a.pdf": "apple"})
    job.run()
    assert job.contents() == first


@pytest.fixture
def pages(lab, job):
    lab.handler("""
        class Pages(shardrun.Handler):
            def load(self, item):
                note(text := shardrun.read_text(item).strip())
                if text == "wrong":
                    raise ValueError("no good")
                return text

            def predict(self, batch):
                return batch
    """)
    job.model, job.options = f"{lab.path}/handler.py:Pages", {"pages": True, "retries": 0}
    return job


def test_the_pages_of_a_replaced_file_are_made_again_and_the_old_ones_can_return(lab, pages):
    pages.write({"a.pdf": pdf(["one", "two", "six"]), "b.pdf": pdf(["ten"])})
    pages.run()
    pages.write({"a.pdf": pdf(["uno", "dos"])})
    assert (pages.run(), results(lab, "a.pdf.jsonl")) == (["dos", "uno"], ["uno", "dos"])
    assert (pages.summary.kept, pages.summary.computed, pages.summary.done) == (1, 2, 3)
    pages.write({"a.pdf": pdf(["one", "two", "six"])})
    assert (pages.run(), results(lab, "a.pdf.jsonl")) == ([], ["one", "two", "six"])
    assert (pages.summary.kept, pages.summary.reused, pages.summary.done) == (1, 3, 4)
    pages.copy_inputs()
    assert pages.run() == []


def test_no_page_of_a_file_that_awaits_a_retry_is_given_to_its_replacement(lab, pages):
    pages.write({"a.pdf": pdf(["one", "wrong"])})
    pages.run(code=1)
    pages.command("retry")
    assert lab.checkpoints()
    pages.write({"a.pdf": pdf(["uno", "right"])})
    pages.run()
    assert (results(lab, "a.pdf.jsonl"), lab.files()) == (["uno", "right"], ["a.pdf.jsonl"])


def test_a_retry_asks_again_for_a_failed_page_although_its_file_has_a_copy_aside(lab, pages):
    for texts, code in [(["one", "wrong"], 1), (["two"], 0), (["one", "wrong"], 1)]:
        pages.write({"a.pdf": pdf(texts)})
        pages.run(code=code)
    pages.command("retry")
    pages.copy_inputs()
    assert "wrong" in pages.run(code=1)


def test_the_frames_of_a_replaced_video_are_made_again(lab, job):
    lab.handler("def work(path): return 1")
    job.options = {"frames": "all"}
    for count in (4, 2):
        write_video(lab.inp / "film.mp4", grey_frames(count), 10)
        job.run()
        assert (job.summary.computed, results(lab, "film.mp4.jsonl")) == (count, [1] * count)
