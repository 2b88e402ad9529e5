"""Whether an input has changed, as far as its size and time can tell."""

import os

import pytest

from shardrun.inputs.version import MISSING, Version
from shardrun.storage import open_input


@pytest.fixture
def version_of(tmp_path):
    return lambda name: Version.of(open_input(str(tmp_path)), name)


def put(path, text, modified=100.5):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    os.utime(path, (modified, modified))


def test_a_files_version_is_its_size_and_time(tmp_path, version_of):
    put(tmp_path / "a", "abc")
    (tmp_path / "link").symlink_to("nothing")
    assert [version_of(name) for name in ("a", "b", "link")] == [Version(3, 100.5), MISSING, MISSING]


def test_the_id_that_checkpoints_hold_keeps_every_digit():
    assert Version(3, 1700000000.1234567).id == "3 1700000000.1234567"


@pytest.mark.parametrize(
    ("name", "text", "modified", "has_changed"),
    [
        ("sub/a", "abc", 100.5, False),
        ("sub/a", "abcd", 100.5, True),
        ("sub/a", "xyz", 101, True),
        ("empty and old", "", 1, True),
        (".lock", "held", 200, False),
        ("sub/.lock", "held", 200, False),
    ],
)
def test_a_folders_version_moves_with_its_visible_files(tmp_path, version_of, name, text, modified, has_changed):
    put(tmp_path / "folder/sub/a", "abc")
    before = version_of("folder")
    put(tmp_path / "folder" / name, text, modified)
    assert version_of("folder").replaces(before) == has_changed


def test_a_folder_that_links_to_itself_has_a_version(tmp_path, version_of):
    put(tmp_path / "folder/a", "abc")
    (tmp_path / "folder/again").symlink_to(".")
    assert version_of("folder") == version_of("folder") != MISSING


@pytest.mark.parametrize(
    ("now", "earlier", "has_changed"),
    [
        (Version(3, 5.0), Version(3, 5.0), False),
        (Version(4, 5.0), Version(3, 5.0), True),
        (Version(3, 4.0), Version(3, 5.0), True),
        (MISSING, Version(3, 5.0), False),
        (Version(3, 5.0), MISSING, True),
        (Version(3, 5.0), Version.before(5.0), False),
        (Version(3, 5.1), Version.before(5.0), True),
        (MISSING, Version.before(-1.0), False),
    ],
)
def test_replaces(now, earlier, has_changed):
    assert now.replaces(earlier) == has_changed


def test_versions_resemble_each_other_to_the_second():
    others = Version(3, 5.0), Version(3, 6.0), Version(4, 5.9)
    assert [Version(3, 5.9).resembles(other) for other in others] == [True, False, False]
