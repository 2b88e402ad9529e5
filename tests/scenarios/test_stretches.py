"""`--split` on parts: one long file is shared among workers and runners."""

import signal

import av
import numpy as np
import pytest
from PIL import Image

from benchmarks.media import pdf, write_video
from tests.lab import is_running, until
from tests.scenarios.own_parts import CUT, WORDS, computed, lines, stop_when_held

COPY = """
import numpy as np

class Copy(shardrun.Handler):
    batch_size = 2

    def load(self, item):
        return item.part["frame"], np.asarray(shardrun.read_image(item))

    def predict(self, batch):
        for number, _ in batch:
            note(f"{os.environ['NAME']} {number}")
        if os.environ["NAME"] == "doomed" and sum(each.startswith("doomed") for each in notes()) > 6:
            hold()
        time.sleep(0.02)
        return [pixels for _, pixels in batch]
"""
NOTES = 'def notes():\n    return (HERE / "notes").read_text().split("\\0")\n'


@pytest.fixture(autouse=True)
def _words(lab):
    lab.handler(WORDS)


def results(lab):
    return [each.get("result") for each in lab.collected()]


def film(lab, name="film.mp4", count=150):
    """It has B-frames, and keyframes that no piece begins at. Return its frames as a plain decode gives them."""
    base = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    write_video(lab.inp / name, (np.roll(base, at, 1) // (1 + at // 64) for at in range(count)), 25, g="17", bf="3")
    with av.open(str(lab.inp / name)) as container:
        return [frame.to_ndarray(format="rgb24", interpolation="BICUBIC") for frame in container.decode(video=0)]


@pytest.mark.parametrize("name", ["film.mp4", "film.mts"])
def test_three_runners_of_which_one_is_killed_give_a_png_for_every_frame(lab, name):
    plain, options = film(lab, name), ("--frames", "all", "--split", 20, "--suffix", ".png")
    lab.handler(NOTES + COPY)
    doomed = lab.start(*options, env={"NAME": "doomed"})
    until(lambda: len(lab.notes()) > 6)
    others = [lab.start(*options, env={"NAME": each}) for each in "ab"]
    until(lambda: len(lab.notes()) > 30)
    doomed.kill()
    for run in others:
        run.wait()
    pieces = [f"{name}/part-{at:05}.jsonl" for at in range(8)]
    assert lab.files() == [*(f"{name}/{at:06}.png" for at in range(150)), *pieces]
    assert results(lab) == lab.files()[:150] and lab.drafts() == []
    assert all(
        np.array_equal(Image.open(lab.out / file), frame) for file, frame in zip(lab.files(), plain, strict=False)
    )
    assert sorted(int(each[2:]) for each in lab.notes() if not each.startswith("doomed")) == list(range(150))


def test_the_records_are_those_of_the_job_without_a_split_and_the_total_is_known_at_once(lab):
    film(lab, count=60)
    lab.handler("def name(path):\n    return path.stem")
    lab.command(lab.inp, "whole", "--frames", "0.3s"), lab.command("collect", "whole", "whole.jsonl")
    assert "3 of 8 frames done" in lab.run("--frames", "0.3s", "--split", 3, "--limit", 3).stderr
    lab.run("--frames", "0.3s", "--split", 3), lab.collected()
    assert (lab.path / "all.jsonl").read_text() == (lab.path / "whole.jsonl").read_text()
    lab.command("report", lab.out, "report.html")
    assert "data:image" in (lab.path / "report.html").read_text()


def test_pages_are_split_and_their_own_parts_stay_with_them(lab):
    lab.inputs({"a.pdf": pdf(["a b", "c", "d e f"])})
    lab.handler(WORDS.replace("item.read_bytes().decode()", "shardrun.read_text(item)"))
    lab.run("--pages", *CUT, "--split", 2)
    assert [(line["page"], line["result"]) for line in lines(lab, "a.pdf/part-00001.jsonl")] == [(3, c) for c in "DEF"]
    assert results(lab) == list("ABCDEF")


def test_a_worker_goes_on_from_its_last_stretch_and_does_not_read_the_file_again(lab):
    lab.inputs({"a.txt": " ".join(map(str, range(200)))})
    lab.run(*CUT, "--split", 5, "--loaders", 1)
    assert lab.counts()["cut a.txt"] <= 4  # of which one is the count
    assert results(lab) == list(map(str, range(200)))


def test_a_stopped_stretch_goes_on_and_retry_runs_only_what_failed(lab):
    lab.inputs({"a.txt": "a b c d bad e stop f g"})
    stop_when_held(lab, *CUT, "--split", 4)
    lab.open_gate(), lab.run(*CUT, "--split", 4, code=1)
    lab.open_gate("fixed"), lab.command("retry", lab.out), lab.run(*CUT, "--split", 4)
    assert computed(lab) == sorted(["a", "b", "c", "d", "bad", "e", "stop", "f", "g"])
    assert results(lab) == ["A", "B", "C", "D", "BAD", "E", "STOP", "F", "G"]


def test_a_file_that_cannot_be_counted_fails_by_itself_and_an_empty_one_has_a_record(lab):
    lab.inputs({"a.txt": "a b c uncut", "b.txt": "d e f", "c.txt": ""})
    assert "The parts of a.txt cannot be counted" in lab.run(*CUT, "--split", 2, code=1).stderr
    records = [(each["item"], each.get("result", "failed")) for each in lab.collected()]
    assert records == [("a.txt", "failed"), ("b.txt", "D"), ("b.txt", "E"), ("b.txt", "F"), ("c.txt", None)]


def test_a_corrected_cutter_counts_again(lab):
    lab.inputs({"a.txt": "a b c d e"})
    lab.handler(WORDS.replace(".split()", ".splat()"))
    lab.run(*CUT, "--split", 2, code=1)
    lab.handler(WORDS), lab.run(*CUT, "--split", 2)
    assert (results(lab), len(lab.outputs())) == (list("ABCDE"), 3)


@pytest.mark.parametrize("later", [3, 7])
def test_a_cutter_that_gives_other_parts_than_were_counted_never_passes(lab, later):
    lab.inputs({"a.txt": "a"})
    cut = f"def cut(item):\n    yield from [({{}}, 'a')] * ({later} if 'SHARDRUN_WORKER' in os.environ else 5)\n"
    lab.handler(cut + WORDS)
    assert "gives other parts than were counted" in lab.run("--cut", "handler.py:cut", "--split", 2, code=1).stderr


def test_a_file_that_changes_in_use_stops_the_run_and_the_next_one_is_right(lab):
    lab.inputs({"a.txt": "a stop b c d e"})
    run = lab.start(*CUT, "--split", 2)
    until(lambda: "held" in lab.notes())
    lab.inputs({"a.txt": "x y z"}), lab.open_gate()
    assert "a.txt has changed, or was touched, while in use" in run.wait(2).error
    lab.run(*CUT, "--split", 2)
    assert (results(lab), lab.outputs()) == (list("XYZ"), ["a.txt/part-00000.jsonl", "a.txt/part-00001.jsonl"])
    computed(lab), (lab.inp / "a.txt").touch(), lab.run(*CUT, "--split", 2)
    assert computed(lab) == []


def test_an_unfinished_file_takes_no_stretch_that_was_cut_into_another_number_of_parts(lab):
    lab.inputs({"a.txt": "a b c d e f"}), lab.run(*CUT, "--split", 2, "--limit", 2)
    lab.handler(WORDS.replace(".split()", ".split()[::-2]"))
    lab.run(*CUT, "--split", 2, "--accept-change")
    assert results(lab) == list("FDB")


def test_redo_has_the_parts_counted_again(lab):
    lab.handler(WORDS.replace("item.read_bytes()", "(HERE / 'boxes').read_bytes()")), lab.inputs(["a.txt"])
    (lab.path / "boxes").write_text("a b c"), lab.run(*CUT, "--split", 2)
    (lab.path / "boxes").write_text("a b c d e"), lab.command("redo", lab.out, "--match", "a.txt", "-y")
    lab.run(*CUT, "--split", 2)
    assert results(lab) == list("ABCDE")


def test_a_stop_while_counting_leaves_no_process(lab):
    lab.handler("def cut(item):\n    note(os.getpid())\n    hold()\n" + WORDS), lab.inputs(["a.txt"])
    run = lab.start("--cut", "handler.py:cut", "--split", 2)
    (pid,) = until(lab.notes)
    run.signal(signal.SIGKILL, group=False)
    until(lambda: not is_running(int(pid)))
