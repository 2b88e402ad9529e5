"""A built-in model's result follows its photo, whatever the photo's name and times."""

import random

import pytest

from shardrun.runner import runner
from tests.job.content.file_jobs import job, swap  # noqa: F401
from tests.models.vision_files import onnx_classifier, picture
from tests.runner.threads import run  # noqa: F401
from tests.scenarios.edit_chaos import SEEDS

OPTIONS = {"size": 32, "mean": 0.5, "std": 0.5}


class Album:
    def __init__(self, lab, job, monkeypatch):
        self.lab, self.job, self._monkeypatch = lab, job, monkeypatch
        job.model, job.options = onnx_classifier(lab.path / "net.onnx"), {"option": OPTIONS}
        (lab.inp / "sub").mkdir(parents=True)
        for at in range(6):
            picture(lab.inp / f"{at}.png", seed=at)
        job.run()
        self.labels = {path.read_bytes(): lab.result(path.name) for path in lab.inp.glob("*.png")}
        assert len({str(label) for label in self.labels.values()}) == 6

    def run_with_no_model(self, **options):
        with self._monkeypatch.context() as patch:
            patch.setattr(runner, "WorkerProcess", lambda *_: pytest.fail("a worker was started"))
            self.job.run(**options)
        return self.job.summary.reused

    def assert_each_label_is_its_photos(self):
        photos = {str(path.relative_to(self.lab.inp)): path.read_bytes() for path in self.lab.inp.rglob("*.png")}
        assert self.lab.files() == sorted(f"{name}.json" for name in photos)
        assert all(self.lab.result(name) == self.labels[photo] for name, photo in photos.items())
        assert (self.lab.status()["complete"], self.lab.status()["total"]) == (True, len(photos))


@pytest.fixture
def album(lab, job, monkeypatch):
    return Album(lab, job, monkeypatch)


def test_photos_are_swapped_moved_and_copied_and_the_command_computes_nothing(lab, album):
    swap(lab.inp / "0.png", lab.inp / "1.png")
    (lab.inp / "2.png").rename(lab.inp / "sub/moved.png")
    album.job.copy_inputs()
    words = [word for name, value in OPTIONS.items() for word in ("-o", f"{name}={value}")]
    said = lab.run("--model", "net.onnx", *words, env={"SHARDRUN_MODEL": None}).stderr
    assert "It kept 3, reused 3 and computed 0." in said and "Worker" not in said
    album.assert_each_label_is_its_photos()


def test_photos_are_renumbered_and_then_numbered_back(lab, album):
    for step, numbers in [(1, range(5, -1, -1)), (-1, range(1, 7))]:
        for at in numbers:
            (lab.inp / f"{at}.png").rename(lab.inp / f"{at + step}.png")
        assert album.run_with_no_model() == 6
        album.assert_each_label_is_its_photos()


def test_a_renamed_folder_of_photos_costs_nothing(lab, album):
    for path in list(lab.inp.glob("*.png")):
        path.rename(lab.inp / "sub" / path.name)
    assert album.run_with_no_model() == 6
    (lab.inp / "sub").rename(lab.inp / "other")
    assert album.run_with_no_model() == 6
    album.assert_each_label_is_its_photos()


def test_a_photo_that_is_moved_over_another_brings_its_label(lab, album):
    (lab.inp / "0.png").replace(lab.inp / "1.png")
    assert album.run_with_no_model() == 1
    album.assert_each_label_is_its_photos()


def test_another_job_takes_the_labels_under_other_names(lab, album):
    other, lab.out = lab.out, lab.path / "second"
    (lab.inp / "0.png").rename(lab.inp / "sub/moved.png")
    assert album.run_with_no_model(reuse=str(other)) == 6
    album.assert_each_label_is_its_photos()


@pytest.mark.parametrize("is_copied", [False, True])
def test_redo_computes_a_photo_whose_label_is_aside_under_its_former_name(lab, album, is_copied):
    (lab.inp / "0.png").rename(lab.inp / "moved.png")
    album.run_with_no_model()
    album.job.command("redo", "--match", "moved.png", "-y")
    album.job.copy_inputs() if is_copied else None
    album.job.run()
    assert (album.job.summary.computed, album.job.summary.reused) == (1, 0)


def test_labels_that_are_swapped_by_hand_along_with_their_photos_stay_right(lab, album):
    swap(lab.inp / "0.png", lab.inp / "1.png")
    swap(lab.out / "0.png.json", lab.out / "1.png.json")
    album.job.run()
    album.assert_each_label_is_its_photos()


@pytest.mark.parametrize("seed", SEEDS)
def test_no_order_of_swaps_moves_and_copies_costs_anything(lab, album, seed):
    chance, names = random.Random(seed), [f"{folder}{at}.png" for folder in ("", "sub/") for at in range(6)]
    picture(lab.inp / "sub/kept.png", seed=6)  # an empty folder would pass for a disk that is not mounted
    picture(lab.inp / "kept.png", seed=7)
    album.job.run()
    album.labels |= {(lab.inp / name).read_bytes(): lab.result(name) for name in ("kept.png", "sub/kept.png")}
    for _ in range(8):
        for _ in range(3):
            one = chance.choice([path for name in names if (path := lab.inp / name).exists()])
            other = lab.inp / chance.choice(names)
            swap(one, other) if other.exists() and other != one else one.rename(other)
        if chance.random() < 0.3:
            album.job.copy_inputs()
        if chance.random() < 0.2:
            album.job.command("clean", "-y")
        album.run_with_no_model()
        album.assert_each_label_is_its_photos()
