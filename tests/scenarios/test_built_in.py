"""The built-in models, through the whole command."""

import json
from importlib.resources import files

import numpy as np
import pytest

from tests.lab import SHARED
from tests.models.vision_files import onnx_classifier, picture

PHOTOS = SHARED / "data/photos"
needs_photos = pytest.mark.skipif(not PHOTOS.is_dir(), reason="the shared photos are not here")


def assert_timms_answers(lab, model, most=0.02):
    """The same label for every photo, and scores within `most` of timm's, and 0.01 on average."""
    answers, errors = json.loads((PHOTOS / f"{model}.json").read_text()), []
    assert lab.files() == sorted(f"{name}.json" for name in answers)
    for name, answer in answers.items():
        best = lab.result(name)["predictions"][0]
        assert (best["index"], best["score"]) == (answer["top5"][0], pytest.approx(answer["scores"][0], abs=most)), name
        errors.append(abs(best["score"] - answer["scores"][0]))
    assert np.mean(errors) <= 0.01


def put_coffee(lab):
    lab.inputs({"coffee.png": files("skimage.data").joinpath("coffee.png").read_bytes()})


@pytest.mark.slow
@needs_photos
@pytest.mark.parametrize("options", [(), ("-o", "precision=fp32")])
def test_the_main_job_as_typed_gives_timms_answers(lab, options):
    lab.inp.symlink_to(PHOTOS)
    run = lab.command("--workers-per-gpu", 2, *options, "in/", "out/", env={"SHARDRUN_GPUS": None})
    assert "timm:resnet50.a1_in1k" in run.stderr
    in_half = not options and "Switching to" in run.stderr  # which promises only the mean
    assert_timms_answers(lab, "resnet50.a1_in1k", most=0.25 if in_half else 0.02)


@pytest.mark.slow
@needs_photos
def test_resnet18_in_onnx_gives_timms_answers(lab):
    import timm
    import torch

    net = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    free = [{0: torch.export.Dim.AUTO}]
    torch.onnx.export(net, (torch.zeros(2, 3, 224, 224),), lab.path / "r.onnx", dynamic_shapes=free, external_data=True)
    assert (lab.path / "r.onnx.data").exists()
    lab.inp = PHOTOS
    lab.run("--workers-per-gpu", 2, "--model", "r.onnx", "-o", "preprocess=timm:resnet18.a1_in1k")
    assert_timms_answers(lab, "resnet18.a1_in1k")


@pytest.mark.torch
def test_a_timm_model_labels_photos_and_a_broken_one_fails_by_name(lab):
    put_coffee(lab)
    lab.inputs({"cut.png": (lab.inp / "coffee.png").read_bytes()[:9000], "notes.txt": "not a photo"})
    model = ("--model", "timm:resnet18.a1_in1k")
    lab.run(*model, code=1)
    assert lab.result("coffee.png")["predictions"][0]["label"] == "espresso"
    assert list(lab.failures()) == ["cut.png"]
    assert "task=classify, and this run has task=embed" in lab.run(*model, "--task", "embed", code=2).error


def test_onnx_needs_its_preprocessing_stated_and_its_side_file_counts_as_the_model(lab):
    lab.inp.mkdir()
    for at in range(3):
        picture(lab.inp / f"{at}.png", seed=at)
    onnx_classifier(lab.path / "net.onnx", side_file=True)
    assert "preprocess" in lab.run("--model", "net.onnx", code=2).error
    options = ("--model", "net.onnx", "-o", "size=32", "-o", "mean=0.5", "-o", "std=0.5")
    lab.run(*options)
    assert len(lab.result("0.png")["predictions"]) == 5
    lab.command("in", "vectors", *options, "--task", "embed")
    assert np.load(lab.path / "vectors/0.png.npy").dtype == np.float32
    assert "--suffix .npy, and this run has --suffix .json" in lab.command("in", "vectors", *options, code=2).error
    [side_file] = (path for path in lab.path.iterdir() if path.is_file() and path.name != "net.onnx")
    side_file.write_bytes(side_file.read_bytes()[::-1])
    assert "another net.onnx" in lab.run(*options, code=2).error


@pytest.mark.slow
def test_a_text_model_reads_a_column(lab):
    lab.inputs({"t.csv": "id,Review\n1,I loved it\n2,Dreadful and dull\n"})
    model = ("--model", "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english", "--split", 10)
    assert "Did you mean 'Review'?" in lab.run(*model, "-o", "column=Reviews", code=2).error
    lab.run(*model, "-o", "column=review")
    rows = [json.loads(line) for line in (lab.out / "t.csv/part-00000.jsonl").read_text().splitlines()]
    assert [row["result"]["predictions"][0]["label"] for row in rows] == ["POSITIVE", "NEGATIVE"]


def test_an_option_for_another_kind_of_input_is_refused(lab):
    lab.inputs({"a.txt": b"good", "b.csv": b"text\ngood\n"})
    model = ("--model", "hf:nobody/never-fetched")
    assert "needs --split" in lab.run(*model, "-o", "column=text", code=2).error
    assert "--encoding" in lab.run(*model, "--split", 9, "-o", "encoding=cp1252", code=2).error
