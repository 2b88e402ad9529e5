import os
import sys

import pytest

from shardrun.errors import UsageError
from shardrun.inputs.filelist import read_file_list
from shardrun.storage import open_input


@pytest.fixture
def read(lab):
    lab.inputs(["a.jpg", "sub/café.jpg", "x, y.jpg", " space.jpg", "back\\slash.jpg"])

    def read(data):
        (lab.path / "list").write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_file_list(str(lab.path / "list"), open_input(str(lab.inp)))

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_list_is_read_however_it_was_saved(read, lab, encoding, ending):
    lines = ["a.jpg", "", "sub\\café.jpg", "./a.jpg  ", '"x, y.jpg"', str(lab.inp / "sub/café.jpg"), " "]
    assert read(ending.join(lines).encode(encoding)) == {"": ["a.jpg", "x, y.jpg"], "sub": ["café.jpg"]}


def test_a_name_that_exists_as_typed_is_taken_as_typed(read):
    assert read(" space.jpg\nback\\slash.jpg\n") == {"": [" space.jpg", "back\\slash.jpg"]}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_bytes_that_are_not_utf8_name_the_file_with_those_bytes(read, lab):
    [name] = lab.inputs([os.fsdecode(b"sub/caf\xe9.jpg")])
    assert read(os.fsencode(name) + b"\n") == {"sub": [os.path.basename(name)]}


@pytest.mark.parametrize("entry", ["../list", "sub/../../list", "/etc/hostname", "..\\list", "C:\\photos\\a.jpg"])
def test_an_entry_that_leaves_in_is_refused(read, entry):
    with pytest.raises(UsageError, match=r"Line 2 .* leads out of IN"):
        read(f"a.jpg\n{entry}\n")


def test_an_entry_that_is_not_there_is_refused_with_its_line(read):
    with pytest.raises(UsageError, match=r"Line 1 .*'path', is not a file .* Nor are 1 more"):
        read("path\na.jpg\nsub\n")
