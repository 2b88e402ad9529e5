"""Read the rows or files of a piece as a worker would, but only for their keys."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from functools import partial

from shardrun.cutters.registry import Cutters
from shardrun.errors import ItemError
from shardrun.formats.piece_file import Line
from shardrun.inputs.content import Content, content_of
from shardrun.inputs.split.splitter import NAME_COPY
from shardrun.item import Item
from shardrun.job.content.checks import read_each
from shardrun.job.content.keys import Given, given_digest
from shardrun.job.sources.piece import Piece
from shardrun.job.sources.source import RunContext

Whole = tuple[Line, str, tuple[str, str, str] | None]
"""The start of its lines; the digest of what the model is given, or ""; and its file, as in a `Basis`."""
_Unread = tuple[Line, tuple[str, str | None] | None]


def whole_of(line: Line) -> Hashable:
    """Return what tells the lines of one row or file from the others of its piece."""
    return line["row"] if "row" in line else (line.get("item"), line.get(NAME_COPY))


def wholes_of(run: RunContext, given: Given, piece: Piece, cutters: Cutters) -> list[_Unread]:
    """Return none for a piece that cannot be read to its end. A worker will say why."""
    splitter, found, seen = piece.splitter, list[_Unread](), Counter[str]()
    try:
        for line, subject in splitter.parts(run.root.storage, lambda name: Item(name, name)):
            if cutters.splitting and "row" not in line:
                seen[name := splitter.name_of(line)] += 1
                line |= {NAME_COPY: seen[name]} if seen[name] > 1 else {}
            found.append((line, given.of(subject, splitter)))
    except (ItemError, OSError):
        return []
    return found


def read_files(
    run: RunContext, wholes: list[_Unread], known: Callable[[list[str]], Iterable[Content | None]]
) -> list[Whole]:
    """Complete the wholes with their files' contents. Those for which `known` gives None are read."""
    paths = list(dict.fromkeys(given[1] for _, given in wholes if given and given[1]))
    contents = dict(zip(paths, known(paths), strict=True))
    unread = [path for path, content in contents.items() if content is None]
    contents.update(
        zip(unread, read_each(run.session.storage, partial(content_of, run.root.storage), unread), strict=True)
    )

    def complete(line: Line, given: tuple[str, str | None] | None) -> Whole:
        if not (given and given[1] and (content := contents[given[1]])):
            return line, given_digest(given[0]) if given else "", None
        return line, content.digest and given_digest(given[0], content.digest), (given[1], *content)

    return [complete(*whole) for whole in wholes]
