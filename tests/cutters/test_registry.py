"""Which cutters a job's shape chooses, and how each finds the part that a line is from."""

import numpy as np
import pytest

import shardrun
from benchmarks.media import grey_frames, pdf, write_video
from shardrun.cutters import registry
from shardrun.cutters.registry import KINDS, VIDEO_GLOBS, CutterKind, Cutters, CutterSetup
from shardrun.inputs.items import BytesItem
from shardrun.inputs.split.splitter import References
from shardrun.storage import open_input

URLS = References(are_urls=True)


def make(name, folder, references=None, **shape):
    return KINDS[name].make(CutterSetup(shape, open_input(str(folder)), references or References()))


def test_unset_options_choose_no_cutter():
    cutters = Cutters({"split": 5, "frames": None, "pages": False})
    assert (bool(cutters), cutters.unit, cutters.takes, cutters.key_of({"page": 1})) == (False, None, (), ())


def test_from_gives_one_part_for_a_row_so_rows_are_still_counted():
    cutters = Cutters({"from_": "url"})
    assert (bool(cutters), cutters.splitting, cutters.unit, cutters.file_column) == (True, [], None, "url")


def test_the_models_cutter_comes_last_and_gives_the_unit():
    cutters = Cutters({"cut": "chunk", "pages": True, "from_": "file"})
    assert [kind.name for kind in cutters] == ["file", "page", "chunk"]
    assert (cutters.unit, cutters.text_field, cutters.place_fields) == ("chunk", "text", ("page", "start", "end"))
    assert cutters.key_of({"row": 1, "end": 9, "start": 4, "page": 2, "text": "x"}) == (2, 4, 9)
    assert cutters.key_of({"row": 1, "page": 2, "error": "It has no text."}) == (2,)


def test_a_cutter_that_is_not_registered_goes_by_a_field_of_its_own_name():
    cutters = Cutters({"frames": 1.0, "cut": "tile"})
    assert (cutters.unit, cutters.takes, cutters.key_of({"frame": 3, "tile": 5})) == ("tile", VIDEO_GLOBS, (3, 5))


def test_a_registered_cutter_is_chosen_by_its_option(monkeypatch):
    monkeypatch.setattr(registry, "KINDS", dict(KINDS))
    registry.register(CutterKind("tile", key=("x", "y"), option="tiles"))
    assert not Cutters({})
    assert [kind.name for kind in Cutters({"tiles": 64, "pages": True})] == ["page", "tile"]


def test_no_cutter_is_made_that_needs_the_model_or_a_download(tmp_path):
    assert make("chunk", tmp_path) is make("part", tmp_path) is make("file", tmp_path, URLS, from_="url") is None


def test_a_page_is_found_by_its_number(tmp_path):
    cutter, whole = make("page", tmp_path, dpi=20), BytesItem("a.pdf", pdf(["one", "two", "three"]))
    assert [part.line for part in cutter.cut(whole, "a.pdf", 1)] == [{"page": 2}, {"page": 3}]
    line, page = cutter.find(whole, "a.pdf", {"page": 2, "result": 1})
    assert (line, page.name, shardrun.read_text(page)) == ({"page": 2}, "a.pdf, page 2", "two")
    assert cutter.find(whole, "a.pdf", {"page": 4}) is None


def test_a_frame_is_found_by_its_number_in_the_video_and_not_among_the_chosen(tmp_path):
    whole = shardrun.Item(write_video(tmp_path / "a.mp4", grey_frames(20), 10), "a.mp4")
    cutter = make("frame", tmp_path, frames=0.6)
    assert [part.line["frame"] for part in cutter.cut(whole, "a.mp4", 1)] == [6, 12, 18]
    line, frame = cutter.find(whole, "a.mp4", {"time": 1.2, "frame": 12, "result": 1})
    assert line == {"time": 1.2, "frame": 12}
    assert np.mean(shardrun.read_image(frame)) == pytest.approx(120, abs=4)
    assert cutter.find(whole, "a.mp4", {"frame": 20}) is None
