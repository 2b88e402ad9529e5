"""Parts that the user's code has cut are drawn from what their lines say, since the report runs none of that code."""

import io
import json

import numpy as np
import pytest
from PIL import Image

import shardrun
from benchmarks.media import pdf, write_video
from tests.report.pages import report
from tests.report.test_samples import png
from tests.runner.threads import run  # noqa: F401

CORNERS = {"xmin": 100, "ymin": 20, "xmax": 180, "ymax": 60}
SIZED = {"x": 100, "y": 20, "width": 80, "height": 40}
WHOLE = "the whole that it is a part of"


def scene(grey=200):
    """Black, but for the box."""
    pixels = np.zeros((100, 200, 3), np.uint8)
    pixels[20:60, 100:180] = grey
    return pixels


def cutting(*fields, result=1):
    class Cut(shardrun.PartsHandler):
        def parts(self, item):
            return ((each, "content") for each in fields)

        def load(self, part):
            return 0

        def predict(self, batch):
            return [result] * len(batch)

    return Cut


def shown(lab):
    pictures = [picture for sample in report(lab).samples().values() for picture in sample.pictures()]
    return [(picture.size, round(np.mean(picture) / 10) * 10) for picture in pictures]


@pytest.mark.parametrize("options", [{}, {"pack": 2}, {"split": 2, "from_": "file"}])
def test_each_way_to_give_a_box_draws_that_crop(lab, run, options):
    lab.inputs({"a.png": png(scene()), "t.csv": "file\na.png\n"})
    boxes = [CORNERS, SIZED, (100, 20, 180, 60), np.float32([180, 60, 100, 20]), [0.5, 0.2, 0.9, 0.6]]
    source = lab.inp / ("t.csv" if "split" in options else "a.png")
    run(cutting(CORNERS, SIZED, *({"box": box} for box in boxes)), source, **options)
    assert shown(lab) == [((80, 40), 200)] * 7


def test_a_part_that_cannot_be_placed_is_not_shown_as_a_crop(lab, run):
    lab.inputs({"a.png": png(scene())})
    found = [{"label": "fox", "score": 1, "box": CORNERS}]
    run(cutting({"x": 3, "y": 4}, {"box": [1, 2, "3", 4]}, {"box": [300, 0, 400, 50]}, result=found))
    unplaced, odd, outside = report(lab).samples().values()
    for sample in (unplaced, odd):
        assert WHOLE in sample.text and sample.pictures()[0].size == (200, 100) and not sample.all("span", "box")
    assert "covers nothing of the image, which is 200 by 100" in outside.text


def test_boxes_that_are_found_in_a_crop_are_placed_in_the_crop(lab, run):
    lab.inputs({"a.png": png(scene())})
    run(cutting(SIZED, result=[{"label": "eye", "score": 1, "box": [20, 10, 40, 400]}]))
    assert report(lab).all("span", "box")[0]["style"].endswith("inset: 25.0% 50.0% 0.0% 25.0%")


@pytest.mark.parametrize("is_own", [False, True])
def test_a_crop_is_from_its_own_frame_or_page(lab, run, is_own):
    scenes = [scene(100), scene(200)]
    write_video(lab.inp / "a.mp4", scenes, 1)
    first, second = map(Image.fromarray, scenes)
    first.save(file := io.BytesIO(), "TIFF", save_all=True, append_images=[second])
    lab.inputs({"a.tif": file.getvalue()})
    for name, field, start, option in (("a.mp4", "frame", 0, {"frames": "all"}), ("a.tif", "page", 1, {"pages": True})):
        lab.out = lab.path / field
        own = cutting(*({field: start + at} | SIZED for at in range(2)))
        run(own if is_own else cutting(SIZED), lab.inp / name, **({} if is_own else option))
        assert shown(lab) == [((80, 40), 100), ((80, 40), 200)]


def test_a_pdfs_page_is_cropped_only_if_its_resolution_is_known(lab, run):
    lab.inputs({"a.pdf": pdf(["x"])})
    run(cutting(SIZED), pages=True)
    assert shown(lab)[0][0] == (80, 40)
    lab.out = lab.path / "own"
    run(cutting({"page": 1} | SIZED, {"page": 0}))
    drawn, missing = report(lab).samples().values()
    assert drawn.pictures()[0].height == 360 and WHOLE in drawn.text and "has no page 0" in missing.text


def test_files_without_parts_take_no_place_among_the_examples(lab, run):
    class Rare(cutting(SIZED)):
        def parts(self, item):
            return super().parts(item) if item.name.startswith("rare") else ()

    lab.inputs(dict.fromkeys([*(f"{at}.png" for at in range(40)), "rare1.png", "rare2.png"], png(scene())))
    run(Rare)
    assert list(report(lab).samples()) == ["rare1.png (part=0)", "rare2.png (part=0)"]


def test_a_result_that_is_a_file_is_shown_as_one(lab, run):
    lab.inputs({"a.png": png(scene())})
    run(cutting(SIZED, result="a.png/000000.png"))
    (lab.out / "a.png").mkdir()
    (lab.out / "a.png/000000.png").write_bytes(png(np.tile(np.uint8(np.arange(80) >= 60), (40, 1))))
    assert len(report(lab).pictures()) == 1
    line = json.loads((lab.out / "a.png.jsonl").read_text())
    (lab.out / "a.png.jsonl").write_text(json.dumps(line | {"result_digest": "0"}))
    (sample,) = report(lab).samples().values()
    assert sample.text == "0: 75 % 1: 25 %" and sample.pictures()[1].getpixel((9, 9)) == pytest.approx([200] * 3, abs=3)
