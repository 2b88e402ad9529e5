"""What is noted about pieces, so that no one has to read them: their errors, their sizes, and what was cut."""

import json
from collections.abc import Container, Iterable
from dataclasses import asdict, dataclass

from shardrun.formats.piece_file import Line
from shardrun.job.protocol import layout
from shardrun.storage import RetryingStorage

FORMATS = (".jsonl", ".parquet")
ERRORS_NOTED = 100


def agreed_format(storage: RetryingStorage) -> str | None:
    agreed = (storage.read(layout.PIECE_FORMAT) or b"").decode("ascii", "replace")
    return agreed if agreed in FORMATS else None


def _key_of_wholes(output: str) -> str:
    return f"{layout.SIZES}/{layout.digest(output)}-wholes"


@dataclass(frozen=True)
class ErrorNote:
    """The errors in one piece. It is valid only if the piece has its size, since another runner's piece may win."""

    output: str
    file: str
    size: int
    count: int
    lines: list[Line]
    """The first of them, as `Piece.describe_error` gives them."""
    made_from: str = ""
    """For a piece that is one file, what its checkpoints had in place of a plan's id."""

    @property
    def key(self) -> str:
        return f"{layout.ROW_ERRORS}/{layout.digest(self.output)}-{self.size}"


class Notes:
    def __init__(self, storage: RetryingStorage, runner: str = "") -> None:
        self._storage = storage
        self._runner = runner

    def write(self, note: ErrorNote) -> bool:
        """Return whether anything changed. With no errors, remove the note of an earlier piece of the same size."""
        record = {key: value for key, value in asdict(note).items() if value != ""}
        wanted = layout.dump(record) if note.count else None
        if self._storage.read(note.key) == wanted:
            return False
        if wanted:
            self._storage.put(layout.draft(self._runner, note.output), note.key, wanted, replace=True)
        else:
            self._storage.remove(note.key)
        return True

    def errors(self, among: Container[str] | None = None, fresh: bool = False, sweep: bool = False) -> list[ErrorNote]:
        """Return the notes of published pieces that hold errors. With `sweep`, remove those of other versions."""
        storage = self._storage

        def read(name: str) -> ErrorNote | None:
            try:
                note = ErrorNote(**(layout.parse(storage.peek(key := f"{layout.ROW_ERRORS}/{name}")) or {}))
            except TypeError:
                return None
            if note.file.removeprefix(note.output) not in FORMATS or not layout.is_inside(note.file):
                return None
            if (among is not None and note.output not in among) or not (info := storage.info(note.file)):
                return None
            if sweep and info.size != note.size:
                storage.remove_if_allowed(key)
            return note if info.size == note.size else None

        notes = storage.map(read, storage.list(layout.ROW_ERRORS, fresh).files)
        return sorted(filter(None, notes), key=lambda note: note.file)

    def write_size(self, output: str, parts: int) -> None:
        """Note a piece's number of lines in the name of an empty file, so that one listing gives every size."""
        self._storage.create(f"{layout.SIZES}/{layout.digest(output)}-{parts}", b"")

    def sizes(self, fresh: bool = False) -> dict[str, list[int]]:
        """Return the pieces' numbers of lines, by their names' digests. One that grew in a retry has several."""
        found: dict[str, list[int]] = {}
        for digest, _, size in (name.partition("-") for name in self._storage.list(layout.SIZES, fresh).files):
            if size.isdecimal():
                found.setdefault(digest, []).append(int(size))
        return found

    def write_wholes(self, output: str, wholes: list[Line]) -> None:
        """Note the start of each row or file that was cut for a piece, since one without parts leaves no line there."""
        data = json.dumps({"wholes": wholes}).encode()
        self._storage.put(layout.draft(self._runner, output), _key_of_wholes(output), data, replace=True)

    def wholes(self, output: str) -> list[Line]:
        return list((layout.parse(self._storage.read(_key_of_wholes(output))) or {}).get("wholes", ()))

    def forget(self, outputs: Iterable[str]) -> None:
        digests, storage = set(map(layout.digest, outputs)), self._storage
        for folder in (layout.ROW_ERRORS, layout.SIZES):
            names = [name for name in storage.list(folder, fresh=True).files if name.partition("-")[0] in digests]
            storage.map(storage.remove, [f"{folder}/{name}" for name in names])
