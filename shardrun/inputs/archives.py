"""Read the files in a tar or zip archive one after another, without unpacking it."""

import stat
import struct
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, BinaryIO, Self, cast

from shardrun.errors import ItemError, printable
from shardrun.inputs.scan import without_litter
from shardrun.inputs.tables import streams
from shardrun.util.logs import log

ARCHIVE_GLOBS = ("*.tar", "*.tgz", *(f"*.tar{suffix}" for suffix in streams.COMPRESSED_SUFFIXES), "*.zip")
MAX_MEMBER_BYTES = 1 << 30

Member = tuple[str, bytes | ItemError]
_Entry = tuple[str, bool, int, Callable[[], bytes | ItemError]]
"""A member's path, whether it is a link, its size, and a function that reads it before the next one is listed."""
_ZIP_START, _ZIP_END = b"PK\x03\x04", b"PK\x05\x06"


def read_members(file: BinaryIO, name: str, wanted: Callable[[str], bool], skip: int = 0) -> Iterator[Member]:
    """Yield the path and content of each wanted regular file but the first `skip`, in the archive's order.

    A member that cannot be read has an `ItemError` as its content. If members may be missing, one is raised.
    """
    list_entries = _list_zip if streams.peek(file, 4) in (_ZIP_START, _ZIP_END) else _list_tar
    name = printable(name)
    with streams.reporting_damage(name, tarfile.TarError, zipfile.BadZipFile):
        for path, is_link, size, read in list_entries(file, name):
            parts = [part for part in path.split("/") if part != ".."]  # harmless here, where nothing is written
            if not path or without_litter(parts) != parts or not wanted(path):
                continue
            if is_link:
                message = "%s holds links, such as %s. They are left out."
                log.warning(message, name, printable(path), extra={"once": True})
            elif skip:
                skip -= 1
            elif size > MAX_MEMBER_BYTES:
                problem = f"{printable(path)} in {name} is larger than {MAX_MEMBER_BYTES / (1 << 30):g} GiB"
                yield path, ItemError(f"{problem}. Unpack it, and run it as a file.")
            else:
                yield path, read()


def _tidy(path: str) -> str:
    return "/".join(part for part in path.split("/") if part not in ("", "."))


def _strict_headers(name: str) -> type[tarfile.TarInfo]:
    """Return a header class that lets only zeros end an archive. tarfile takes any bad header for the end."""
    after_zeros = False

    class Header(tarfile.TarInfo):
        @classmethod
        def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
            nonlocal after_zeros
            try:
                header = super().fromtarfile(archive)
            except tarfile.HeaderError as error:
                kind = type(error).__name__  # the subclasses are not public
                if kind == "EOFHeaderError":
                    after_zeros = True
                elif not (kind == "EmptyHeaderError" and after_zeros):
                    cause = f"there is no tar header at byte {archive.offset}"
                    raise streams.damaged(name, cause if archive.offset else "it is neither tar nor zip") from None
                raise
            after_zeros = False
            return header

    return Header


def _list_tar(file: BinaryIO, name: str) -> Iterator[_Entry]:
    stream = streams.unpacked(file, streams.compression(file))
    # Reading on past zeros finds the rest of archives joined with `cat`, and reaches a compressed file's checksum.
    with tarfile.open(
        fileobj=stream, mode="r|", tarinfo=_strict_headers(name), ignore_zeros=True, encoding="utf-8"
    ) as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # or it would grow with every member
            if member.isreg() or member.islnk() or member.issym():
                yield _tidy(member.name), not member.isreg(), member.size, partial(_read_tar, archive, member)


def _read_tar(archive: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    return cast(IO[bytes], archive.extractfile(member)).read()


def _list_zip(file: BinaryIO, name: str) -> Iterator[_Entry]:
    stated = _stated_count(file)
    try:
        archive = zipfile.ZipFile(streams.buffered(file))
    except (ValueError, NotImplementedError) as error:
        raise streams.damaged(name, str(error)) from None
    with archive:
        members = archive.infolist()
        # A cut-off zip that holds another zip would otherwise pass for that one.
        starts_late = min((member.header_offset for member in members), default=0) != 0
        if starts_late or stated not in (len(members) % 0x10000, 0xFFFF):
            raise streams.damaged(name, "its list of members is incomplete")
        for member in members:
            if not member.filename.endswith(("/", "\\")):
                path, is_link = _zip_path(member), stat.S_ISLNK(member.external_attr >> 16)
                yield path, is_link, member.file_size, partial(_read_zip, archive, member, name, path)


def _stated_count(file: BinaryIO) -> int | None:
    """Return the number of members that a zip's last record states, which zipfile does not check."""
    file.seek(0, 2)
    file.seek(max(0, file.tell() - 0x10000 - 22))  # the last record, and the longest comment after it
    _, found, record = file.read().rpartition(_ZIP_END)
    return struct.unpack_from("<H", record, 6)[0] if found and len(record) >= 8 else None


def _zip_path(member: zipfile.ZipInfo) -> str:
    path = member.filename
    if not member.flag_bits & 0x800:  # macOS and Info-ZIP write UTF-8 without setting this flag for it
        try:
            path = path.encode("cp437").decode()
        except UnicodeError:
            path = member.filename
    return _tidy(path.replace("\\", "/") if member.create_system == 0 else path)  # as older Windows tools write it


def _read_zip(archive: zipfile.ZipFile, member: zipfile.ZipInfo, name: str, path: str) -> bytes | ItemError:
    where = f"{printable(path)} in {name}"
    if member.flag_bits & 1:
        return ItemError(f"{where} needs a password. Unpack the archive first.")
    try:
        with streams.reporting_damage(where, zipfile.BadZipFile, ValueError), archive.open(member) as content:
            return content.read(member.file_size + 1)  # a size bounds the memory, whatever the data unpacks to
    except NotImplementedError:
        return ItemError(f"{where} is compressed in a way that Python cannot read. Unpack the archive first.")
    except ItemError as error:
        return error
