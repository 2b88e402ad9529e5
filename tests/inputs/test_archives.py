import bz2
import gzip
import io
import lzma
import random
import tarfile
import zipfile

import pyarrow as pa
import pytest

from shardrun.errors import ItemError
from shardrun.inputs import archives
from shardrun.inputs.archives import read_members
from tests.inputs.tables.helper import Metered

FILES = {"b/2.jpg": b"two" * 300, "a.jpg": b"", "é/" + "long" * 40 + ".jpg": b"three", "1.cls": b"7"}


def as_tar(files, kinds=()):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for kind in kinds:
            member = tarfile.TarInfo(f"special{kind.decode()}.jpg")
            member.type, member.linkname = kind, "a.jpg"
            archive.addfile(member)
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def as_zip(files, method=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return file.getvalue()


FORMS = {
    "tar": as_tar,
    "tar.gz": lambda files: gzip.compress(as_tar(files)),
    "tar.bz2": lambda files: bz2.compress(as_tar(files)),
    "tar.xz": lambda files: lzma.compress(as_tar(files)),
    "tar.zst": lambda files: pa.compress(as_tar(files), "zstd", asbytes=True),
    "zip": as_zip,
    "deflated.zip": lambda files: as_zip(files, zipfile.ZIP_DEFLATED),
}


def members(data, wanted=lambda name: True):
    file = io.BytesIO(data)
    found = list(read_members(file, "shard", wanted))
    assert not file.closed
    return found


@pytest.mark.parametrize("form", FORMS)
def test_wanted_files_come_in_order_without_litter(form):
    litter = dict.fromkeys(["._a.jpg", "__MACOSX/a.jpg", "b/Thumbs.db", ".git/x.jpg"], b"x")
    data = FORMS[form](litter | {f"./{name}": content for name, content in FILES.items()})
    assert members(data) == list(FILES.items())
    assert members(data, lambda name: name.endswith(".cls")) == [("1.cls", b"7")]
    assert members(FORMS[form]({})) == []


def test_only_regular_files_are_members(caplog):
    assert dict(members(as_tar(FILES, [tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE]))) == FILES
    assert "holds links" in caplog.text
    assert dict(members(as_zip({"b/": b""} | FILES))) == FILES


@pytest.mark.parametrize("form", FORMS)
def test_an_archive_cut_anywhere_never_gives_a_shorter_list(form):
    data = FORMS[form](FILES)
    for size in {*range(0, len(data), 512), *random.Random(0).sample(range(len(data)), 60)}:
        try:
            found = members(data[:size])
        except ItemError as error:
            assert "damaged or cut off" in str(error)
        else:
            assert dict(found) == FILES  # only the padding was lost


def test_a_bad_header_in_the_middle_of_a_tar_is_not_its_end():
    with pytest.raises(ItemError, match="no tar header"):
        members(as_tar(FILES).replace(b"1.cls", b"X.cls"))


def test_joined_tars_are_read_to_the_end():
    assert members(as_tar({"a": b"1"}) + as_tar({"a": b"2"})) == [("a", b"1"), ("a", b"2")]


def test_a_wrong_gzip_checksum_is_noticed():
    data = gzip.compress(as_tar(FILES), compresslevel=0)
    with pytest.raises(ItemError, match="CRC"):
        members(data.replace(b"three", b"THREE"))


def test_a_cut_off_zip_does_not_pass_for_the_zip_inside_it():
    data = as_zip({"inner.zip": as_zip(FILES), "last": b"x" * 500})
    with pytest.raises(ItemError, match="incomplete"):
        members(data[:-300])


def test_a_damaged_zip_member_spares_its_neighbours():
    found = dict(members(as_zip(FILES).replace(b"twotwo", b"TWOtwo", 1)))
    assert "b/2.jpg in shard is damaged" in str(found.pop("b/2.jpg"))
    assert list(found.items()) == list(FILES.items())[1:]


@pytest.mark.parametrize(("at", "value", "message"), [(8, 1, "password"), (10, 9, "Python cannot read")])
def test_a_zip_member_that_cannot_be_opened_says_why(at, value, message):
    data = bytearray(as_zip({"a": b"1", "b": b"2"}))
    data[data.index(b"PK\x01\x02") + at] = value
    (_, error), other = members(bytes(data))
    assert message in str(error)
    assert other == ("b", b"2")


def test_names_from_other_systems_are_kept():
    assert members(as_zip({"XX.jpg": b"1"}).replace(b"XX", "é".encode())) == [("é.jpg", b"1")]
    assert members(as_tar({"\udcff.jpg": b"1", "../up.jpg": b"2"})) == [("\udcff.jpg", b"1"), ("../up.jpg", b"2")]


@pytest.mark.parametrize("form", ["tar", "zip"])
def test_a_member_past_the_limit_fails_alone(form, monkeypatch):
    monkeypatch.setattr(archives, "MAX_MEMBER_BYTES", 100)
    (_, error), *rest = members(FORMS[form](FILES))
    assert isinstance(error, ItemError)
    assert "larger than" in str(error)
    assert rest == list(FILES.items())[1:]


@pytest.mark.parametrize("form", ["tar", "zip"])
def test_members_are_read_lazily_and_in_large_blocks(form):
    file = Metered(FORMS[form]({f"{number}.bin": bytes(20_000) for number in range(600)}))
    found = read_members(file, "shard", lambda name: True)
    next(found)
    assert file.fetched < 5_000_000
    assert sum(1 for _ in found) == 599
    assert file.reads < 25
