import pytest

from shardrun.inputs.globs import Globs


@pytest.mark.parametrize(
    ("glob", "path", "matches"),
    [
        ("*.jpg", "a/b/C.JPG", True),
        ("*.jpg", "a.jpg/b.png", False),
        ("*.jpg", "line\nbreak.jpg", True),
        ("cats/*", "cats/old/a.jpg", True),
        ("cats/*", "dogs/cats/a.jpg", False),
        ("**/*.jpg", "a.jpg", True),
        ("./cats/", "cats", True),
        ("a[1].jpg", "a[1].jpg", True),
        ("a[12].jpg", "a2.jpg", True),
        ("a.jpg", "aa.jpg", False),
    ],
)
def test_globs(glob, path, matches):
    folder, _, name = path.rpartition("/")
    globs = Globs([glob])
    assert globs.match(path) == bool(globs.select(folder, [name])) == matches
    assert bool(globs.select(folder, [name], matching=False)) != matches
