"""Each job on the README's first screen, as typed, from a built wheel with just the extras that it names."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from importlib.resources import files

import numpy as np
import pytest
from PIL import Image

import shardrun
from benchmarks.media import pdf, write_video
from tests.cluster.standin import Site
from tests.formats.test_export import load
from tests.lab import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

BLOCK = re.search(r"<!-- jobs -->\n```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
PHOTOS = files("skimage.data")
# Compiling all of torch takes longer than compiling what is imported.
QUICK = {"PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": "", "PIP_COMPILE": "0"}


def photos(lab):
    [row] = load(lab.path / "labels.csv")
    assert (row["item"], row["label"], float(row["score"]) > 0.5) == ("coffee.png", "espresso", True)


def table(lab):
    assert [(row["id"], bool(row["text"])) for row in rows(lab, "answers")] == [("007", True), ("008", True)]


def pdfs(lab):
    [row] = rows(lab, "vectors")
    assert (row["page"], row["text"], row["result"].shape) == (1, "Bees feed on nectar.", (384,))


def videos(lab):
    assert any(row["label"] == "cat" and row["box.xmax"] > row["box.xmin"] for row in rows(lab, "boxes"))


def speech(lab):
    assert re.search(r"(?is) --> .*hello", (lab.path / "subtitles/a.wav.srt").read_text())


def own_code(lab):
    assert rows(lab, "counts") == [{"item": "a.txt", "words": 3}]


def cluster(lab):
    assert rows(lab, "labels")[0]["label"] == "espresso"


def rows(lab, out):
    return list(shardrun.results(lab.path / out, flat=True))


def put_inputs(lab):
    lab.inp = lab.path
    lab.inputs({"photos/coffee.png": (PHOTOS / "coffee.png").read_bytes(), "texts/a.txt": "one two three"})
    lab.inputs({"reviews.csv": "id,text\n007,I loved it\n008,Awful\n", "papers/a.pdf": pdf(["Bees feed on nectar."])})
    write_video(lab.path / "videos/a.mp4", [np.asarray(Image.open(PHOTOS / "chelsea.png").resize((300, 300)))] * 2, 5)
    (lab.path / "recordings").mkdir()
    subprocess.run(["espeak-ng", "-s", "130", "-w", lab.path / "recordings/a.wav", "Hello, world."], check=True)


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
def test_each_job_works_as_typed(lab):
    def do(script):
        environment = os.environ | QUICK | {"PATH": lab.env["PATH"]}
        done = subprocess.run(
            ["bash", "-ec", script], cwd=lab.path, env=environment, stdout=subprocess.PIPE, check=True
        )
        return done.stdout.decode()

    @contextlib.contextmanager
    def installed(command):
        """What it adds is removed afterwards, so that the next job cannot lean on it."""
        before = set(do("pip list --format freeze").split())
        do(command.replace("pip install '.", f"pip install -q '{wheel}"))
        yield
        names = {each.partition("==")[0] for each in before}
        added = {each.partition("==")[0] for each in do("pip list --format freeze").split()} - names
        do(f"pip uninstall -qy {' '.join(added)}")

    put_inputs(lab)
    shutil.copytree(ROOT / "examples", lab.path / "examples")
    site = Site(lab)
    site.install("slurm")
    site.hide_real_commands()
    # No other Python's programs are on the PATH, or they would be found as the engine.
    lab.env |= QUICK | {"PATH": f"{lab.path}/venv/bin:{site.bin}:/usr/bin:/bin", "SHARDRUN_GPUS": "none"}
    do(f"'{sys.executable}' -m build --wheel --outdir dist '{ROOT}' && '{sys.executable}' -m venv venv")
    [wheel] = (lab.path / "dist").iterdir()
    try:
        do(f"pip install -q '{wheel}'")
        assert list((lab.path / "venv").glob("lib/*/site-packages/shardrun/py.typed"))
        (lab.path / "net.onnx").write_bytes(b"x")
        assert (
            "shardrun[onnx"
            in lab.start_program("venv/bin/shardrun", "--model", "net.onnx", "photos", "o").wait(2).error
        )
        for job, check in zip(
            BLOCK.split("\n\n"), (photos, table, pdfs, videos, speech, own_code, cluster), strict=True
        ):
            named = re.search(r"pip install .*", job)
            if check is cluster:
                shutil.rmtree(lab.path / "labels")
            with installed(named[0]) if named else contextlib.nullcontext():
                do(job)
            if check is cluster:
                site.start_task(env={"SHARDRUN_GPUS": "none"}).wait()
            check(lab)
        do(f"pip uninstall -qy shardrun && pip install -q 'git+file://{ROOT}' && shardrun status labels")
    finally:
        do("rm -rf venv")  # several gigabytes
