"""Inputs beside their results, for each kind of either."""

import io
import tarfile

import numpy as np
import pytest
from PIL import Image

import shardrun
from shardrun.report.labels import Prediction
from shardrun.report.views import Viewer
from tests.report.pages import report
from tests.runner.threads import run  # noqa: F401


def png(array):
    Image.fromarray(array).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def view(name, data, size=None, **settings):
    return Viewer(**settings).file(name, io.BytesIO(data), size or len(data))


GREY = png(np.full((600, 800, 3), 200, np.uint8))


class Mask(shardrun.Handler):
    suffix, include = ".png", ("*.png",)

    def predict(self, batch):
        return [np.tile(np.uint8(np.arange(800) >= 600), (600, 1)) for _ in batch]


def test_a_mask_is_laid_over_its_photo_and_alone_once_in_has_moved(lab, run):
    lab.inputs({"a/photo.png": GREY, "a/photo.xml": "<x/>"})
    run(Mask, drop_extension=True)
    sample = report(lab).samples()["a/photo.png"]
    photo, mask = sample.pictures()
    assert photo.size == mask.size == (360, 270) and sample.text == "0: 75 % 1: 25 %"
    assert mask.getpixel((50, 100)) == pytest.approx((200, 200, 200), abs=3)
    assert np.ptp(mask.getpixel((340, 100))) > 50

    lab.inp.rename(lab.path / "moved")
    assert "say where with --in" in lab.command("report", "out", "alone.html").stderr
    assert len(report(lab).pictures()) == 1
    assert len(report(lab, str(lab.path / "moved")).pictures()) == 2


def test_the_sample_is_small_and_comes_from_every_folder(lab, run):
    lab.inputs([f"big/{at:03}.txt" for at in range(100)] + ["small/a.txt", "x.json/b.txt"])
    run(lambda path: {"text": path.read_text()})
    samples = report(lab).samples()
    assert len(samples) == 12 and {"small/a.txt", "x.json/b.txt"} <= samples.keys()
    assert samples["small/a.txt"].text == "'small/a.txt' text: \"'small/a.txt'\""


def test_folders_show_their_files_and_a_picture(lab):
    lab.inputs({"clip/1.png": GREY, "clip/notes.txt": "x"})
    lab.run("--folders", 1, "--suffix", ".d", "--", "cp", "-r", "{in}", "{out}")
    sample = report(lab).samples()["clip"]
    assert len(sample.pictures()) == 2 and sample.text == " ".join(["1.png notes.txt a folder of 2"] * 2)


def test_rows_are_beside_their_own_results(lab, run):
    lab.inputs({"t.csv": "id,word\n" + "".join(f"{at},w{at}\n" for at in range(40))})
    run(lambda row: row["word"].upper() if row["id"] != "21" else 1 / 0, split=10)
    page = report(lab)
    assert len(page.samples()) == 12 and "t.csv, row 21" in page.text and "of 40 rows done" in page.text
    assert page.samples()["t.csv, row 31"].text == 'id: "31" word: "w31" W31'
    assert "ZeroDivisionError" in page.samples()["t.csv, row 21"].text

    lab.inputs({"t.csv": "id,word\n0,other\n"})
    assert "t.csv has changed" in report(lab).samples()["t.csv, row 0"].text


def test_packed_files_and_members_of_archives_are_beside_their_arrays(lab, run):
    lab.inputs({"a.png": GREY, "b.txt": "plain"})
    with tarfile.open(lab.inp / "c.tar", "w") as archive:
        archive.add(lab.inp / "a.png", "inner.png")
    run(lambda _: np.arange(6, dtype="float32"), pack=2)
    samples = report(lab).samples()
    assert samples["b.txt"].text == "plain 0, 1, 2, 3, … float32[6], from 0 to 5"
    assert len(samples["a.png"].pictures()) == len(samples["c.tar/inner.png"].pictures()) == 1


def test_predictions_are_labels_with_scores():
    data = b'{"predictions": [{"index": 281, "label": "tabby", "score": 0.93}]}'
    assert view("a.jpg.json", data).predictions == [Prediction("tabby", 0.93)]
    assert view("a.json", b'{"predictions": [1, 2]}').text == "predictions: [1, 2]"


def test_arrays_show_their_range_and_what_is_not_a_number():
    shown = view("a.npy", npy(np.array([1, np.nan, -2], np.float16)))
    assert (shown.caption, shown.error) == ("float16[3], from -2 to 1", "1 NaN or infinite")
    assert "nan" not in shown.profile
    assert view("a.npy", npy(np.eye(1000, dtype=bool)[None])).picture.size == (500, 500)
    np.savez(file := io.BytesIO(), boxes=np.zeros((3, 4)))
    assert view("a.npz", file.getvalue()).text == "boxes: float64[3, 4]"


def test_a_grey_picture_is_not_taken_for_a_mask_unless_the_task_segments():
    ramp = png(np.tile(np.arange(300, dtype=np.uint16), (20, 1)))
    assert not view("a.png", ramp, masks=None).legend
    assert len(view("a.png", ramp, masks=True).legend) == 6


def test_large_damaged_and_binary_files_are_described():
    large = view("a.json", b"[" + b"1," * 9999, size=10**10)
    assert (len(large.text), large.caption) == (601, "10 GB")
    assert view("a.jpg", GREY[:100]).caption == "100 bytes, not readable as image"
    assert "not readable" in view("a.npy", npy(np.array([{}], object))).caption
    assert (view("a.wav", bytes(range(256))).text, view("a.txt", b"").caption) == ("", "0 bytes")
    assert view("a.txt", "héllo".encode("utf-16")).text == "héllo"
