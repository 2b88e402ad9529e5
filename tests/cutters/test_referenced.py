"""`--from`: which file a cell gives. Nothing is fetched here."""

import io
import os
import unicodedata
from types import SimpleNamespace

import pytest

from shardrun.cutters import referenced
from shardrun.cutters.cells import holds_urls, likely_column, web_hosts
from shardrun.cutters.referenced import Referenced
from shardrun.errors import ItemError
from shardrun.inputs.split.splitter import References
from shardrun.storage import open_input

DOWNLOADS = SimpleNamespace(ahead=9, item=lambda url, public_host: (url, public_host))
BUCKET = SimpleNamespace(location="s3://bucket/in", open=lambda key: io.BytesIO(key.encode()))


def cutter_for(storage, **references):
    return Referenced("file", References("sub", **references), storage, lambda: DOWNLOADS)


def item_for(cell, storage=BUCKET, **references):
    [(line, item)] = cutter_for(storage, **references).cut({"id": 1, "File": cell}, "t.csv, row 0")
    assert line == {}
    return item


def read(item):
    item.wait()
    with item.open() as file:
        return file.read()


@pytest.fixture
def local(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/a.txt").write_text("beside")
    (tmp_path / "a.txt").write_text("above")
    return open_input(str(tmp_path))


def test_a_path_counts_from_the_tables_folder(local, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    cells = [" a.txt ", {"path": "a.txt", "bytes": None}, "../a.txt", str(tmp_path / "a.txt"), "~/a.txt"]
    assert [read(item_for(cell, local)) for cell in cells] == [b"beside"] * 2 + [b"above"] * 3


def test_a_row_of_plain_text_is_its_own_cell_and_the_report_finds_its_file(local):
    assert read(cutter_for(local).find("a.txt", "t.txt, row 0", {"row": 0, "result": 1}).subject) == b"beside"


def test_bytes_need_no_file():
    bare, named = item_for(b"data"), item_for({"bytes": b"data", "path": "a.png"}, are_urls=True)
    assert (read(bare), bare.name, read(named), named.name) == (b"data", "t.csv, row 0", b"data", "a.png")


def test_a_file_that_cannot_be_read_fails_with_a_hint(local, tmp_path):
    (tmp_path / "sub" / unicodedata.normalize("NFD", "é.txt")).touch()
    os.mkfifo(tmp_path / "sub/pipe")
    hints = {"b.txt": "from the table's own folder", "a\0": "does not exist", "pipe": "a device or a pipe"}
    if not (tmp_path / "sub/é.txt").exists():  # macOS takes the two for one name
        hints["é.txt"] = "Unicode's NFD"
    for cell, hint in hints.items():
        with pytest.raises(ItemError, match=hint):
            item_for(cell, local).wait()


def test_a_path_in_a_bucket_is_a_key_under_in():
    assert read(item_for("../x/./a.txt")) == b"x/a.txt"


def test_web_urls_are_fetched_ahead_and_the_download_knows_if_the_list_is_public():
    assert (cutter_for(BUCKET, are_urls=True).ahead, cutter_for(BUCKET).ahead) == (9, 0)
    assert item_for("http://127.0.0.1/a", are_urls=True, hosts=("127.0.0.1",)) == ("http://127.0.0.1/a", "")


def test_a_list_from_the_public_web_cannot_read_the_users_buckets(monkeypatch):
    monkeypatch.setattr(referenced, "_bucket", lambda location: BUCKET)
    monkeypatch.setattr(referenced, "is_public", "public.test".__eq__)
    assert read(item_for("s3://bucket/x/a.jpg", are_urls=True)) == b"x/a.jpg"
    with pytest.raises(ItemError, match="is in a bucket"):
        item_for("s3://bucket/x/a.jpg", are_urls=True, hosts=("localhost", "public.test"))


@pytest.mark.parametrize(
    ("cell", "are_urls", "message"),
    [
        (None, False, "its file is empty"),
        (" ", False, "its file is empty"),
        ({"bytes": b"", "path": None}, False, "its file is empty"),
        (7, False, "is of type int"),
        ("../../a.txt", False, "lies outside s3://bucket/in"),
        ("/a.txt", False, "lies outside s3://bucket/in"),
        ("http://me:hunter2@127.0.0.1/a", False, "holds paths, and this is a URL"),
        ("me:hunter2@127.0.0.1/a", True, "holds URLs, and this is not one"),
        ("file:///a.txt", True, "is not fetched"),
        ("s3://me:hunter2@bucket/a", True, "is not fetched"),
        ("s3://bucket", True, "is not fetched"),
    ],
)
def test_a_cell_that_gives_no_file_fails_its_row_and_shows_no_password(cell, are_urls, message):
    with pytest.raises(ItemError, match=message) as failure:
        item_for(cell, are_urls=are_urls)
    assert "hunter2" not in str(failure.value)


def test_one_url_among_the_first_cells_makes_a_column_of_urls():
    rows = [{"file": cell} for cell in (None, "a.jpg", "http://localhost/a", "s3://b/a", "https://localhost/b")]
    assert (holds_urls(rows[:2], "file"), holds_urls(rows, "file")) == (False, True)
    assert web_hosts(rows, "file") == ("localhost",)


def test_the_likely_column_names_a_file_of_the_right_type():
    assert likely_column({"image": "cat", "url": "http://localhost/", "x": "a.jpg?v=1"}, ["*.jpg"]) == "x"
    assert likely_column({"id": 1, "label": "cat"}, ["*.jpg"]) is None
