"""Each example, run by the commands at its top."""

import csv
import json
import os
import shlex
import shutil
import sys
import wave
from importlib.resources import files

import h5py
import numpy as np
import pytest
import tifffile
from PIL import Image

from benchmarks.media import pdf, write_video
from shardrun import results
from tests.lab import ROOT


@pytest.fixture
def example(lab):
    (lab.path / "examples").symlink_to(ROOT / "examples")
    lab.env["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]

    def start(program, *words):
        return lab.start_command(*words) if program == "shardrun" else lab.start_program(program, *words)

    def run(name):
        lines = (ROOT / "examples" / name).read_text().splitlines()
        commands = [
            shlex.split(line)
            for line in lines
            if line.startswith(("shardrun --", "shardrun collect ", "python examples/"))
        ]
        return [start(*words).wait() for words in commands][-1]

    return run


def put(lab, folder, contents):
    lab.inp = lab.path / folder
    lab.inputs(contents)


def test_count_words(lab, example):
    put(lab, "texts", {"a.txt": "one two three"})
    example("count_words.py")
    assert json.loads((lab.path / "counts/a.txt.json").read_text()) == {"words": 3}


@pytest.mark.torch
def test_torch_handler(lab, example):
    put(lab, "photos", {"coffee.png": files("skimage.data").joinpath("coffee.png").read_bytes()})
    example("torch_handler.py")
    assert json.loads((lab.path / "labels/coffee.png.json").read_text())["index"] == 967  # espresso


@pytest.mark.slow
def test_segment_fcn(lab, example):
    (lab.path / "photos").mkdir()
    for name, (height, width) in {"small.png": (40, 70), "tiled.png": (300, 610)}.items():
        pixels = np.zeros((height, width), np.uint8)
        pixels[:, width // 2 :] = 255
        Image.fromarray(pixels).save(lab.path / "photos" / name)
    example("segment_fcn.py")
    for photo in (lab.path / "photos").iterdir():
        mask = np.array(Image.open(lab.path / f"masks/{photo.name}.png"))
        assert np.array_equal(mask, np.array(Image.open(photo)) // 255)


@pytest.mark.slow
def test_embed_text(lab, example):
    put(lab, ".", {"reviews.csv": "ID;Text\n007;The pasta was tasty\n008;My train was late\n009;Delicious spaghetti\n"})
    assert example("embed_text.py").stdout == "Most alike: 007 and 009\n"


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg")
def test_to_wav(lab, example):
    lab.inp.mkdir()
    lab.start_program("ffmpeg", "-f", "lavfi", "-i", "sine=duration=1", "-ac", 2, "in/tone.flac").wait()
    lab.start_program("examples/to_wav.sh", "in", "out").wait()
    with wave.open(str(lab.out / "tone.wav")) as sound:
        assert (sound.getframerate(), sound.getnchannels(), sound.getnframes()) == (16000, 1, 16000)


@pytest.mark.torch
def test_train_sweep(lab, example):
    put(lab, "configs", {f"{rate}.json": json.dumps({"learning_rate": rate, "epochs": 3}) for rate in (0.1, 0.0001)})
    example("train_sweep.py")
    fast, slow = (json.loads((lab.path / f"runs/{rate}.json.run/metrics.json").read_text()) for rate in (0.1, 0.0001))
    assert fast["loss"] < 0.01 < slow["loss"]
    assert (lab.path / "runs/0.1.json.run/weights.pt").stat().st_size


@pytest.mark.slow
def test_search_pdfs(lab, example):
    pages = ["Trains run on rails. " * 80, "The honey bee feeds on nectar and pollen.", "Granite is a rock."]
    put(lab, "papers", {"a.pdf": pdf(pages[:2]), "b.pdf": pdf(pages[2:])})
    assert example("search_pdfs.py").stdout.startswith(f"a.pdf, page 2: {pages[1]}\n")


@pytest.mark.slow
def test_objects_in_video(lab, example):
    photos = (Image.open(files("skimage.data") / name).resize((300, 300)) for name in ("chelsea.png", "astronaut.png"))
    write_video(lab.path / "videos/a.mp4", [np.asarray(photo) for photo in photos for _ in range(5)], 5)
    assert {"a.mp4: cat at 0 s", "a.mp4: person at 1 s"} <= set(example("objects_in_video.py").stdout.splitlines())


@pytest.mark.slow
def test_folder_script(lab, example):
    put(
        lab,
        "photos",
        {name: files("skimage.data").joinpath(name).read_bytes() for name in ("coffee.png", "chelsea.png")},
    )
    example("folder_script.py")
    assert (lab.path / "labels/coffee.png.txt").read_text() == "espresso"
    assert "cat" in (lab.path / "labels/chelsea.png.txt").read_text()


@pytest.mark.slow
def test_boxes_to_species(lab, example):
    (lab.path / "photos").mkdir()
    Image.new("RGB", (300, 200), "white").save(lab.path / "photos/blank.png")
    put(lab, "photos", {"cat.png": files("skimage.data").joinpath("chelsea.png").read_bytes()})
    example("boxes_to_species.py")
    blank, cat = csv.DictReader((lab.path / "species.csv").read_text("utf-8-sig").splitlines())
    assert (blank["item"], blank["label"], cat["kind"]) == ("blank.png", "", "cat")
    assert "cat" in cat["label"] or "tabby" in cat["label"]


def test_fasta_records(lab, example):
    records = (f">p{at} a protein\n{'M' * at}\nKV\n\n" for at in range(1, 121))
    (lab.path / "proteins.fasta").write_text("".join(records))
    example("fasta_records.py")
    found = [
        (each["id"], (lab.path / "lengths" / each["result"]).read_text()) for each in results(lab.path / "lengths")
    ]
    assert found == [(f"p{at}", f"{at + 2}\n") for at in range(1, 121)]


def test_hdf5_rows(lab, example):
    with h5py.File(lab.path / "spectra.h5", "w") as file:
        file["spectra"] = spectra = np.random.default_rng(0).random((2500, 40))
    example("hdf5_rows.py")
    rows = csv.DictReader((lab.path / "peaks.csv").read_text("utf-8-sig").splitlines())
    assert [(int(row["part"]), int(row["peak"])) for row in rows] == list(enumerate(spectra.argmax(1)))


def test_stitch_slide(lab, example):
    (lab.path / "slides").mkdir()
    tifffile.imwrite(
        lab.path / "slides/a.tif", slide := np.random.default_rng(0).integers(150, 256, (700, 1100, 3), "u1")
    )
    example("stitch_slide.py")
    assert np.array_equal(tifffile.imread(lab.path / "masks/a.tif.tif"), slide.mean(2) < 200)
