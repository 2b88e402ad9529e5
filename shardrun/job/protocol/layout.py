"""Where everything in an OUT folder lives, and what it is called."""

import hashlib
import json
import os
import random
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from shardrun.errors import UsageError
from shardrun.storage import join, split

FORMAT = 3
"""The newest that is known. `job/migrate.py` knows the earlier ones."""

HOME = ".shardrun"
JOB = f"{HOME}/job"
SELECTION = f"{HOME}/selection"
COMPLETE = f"{HOME}/complete"
UNFINISHED = f"{HOME}/unfinished"
OTHER_INPUTS = f"{HOME}/inputs"
SOURCES = f"{HOME}/sources"
RUNNERS = f"{HOME}/runners"
DRAFTS = f"{HOME}/tmp"
LOGS = f"{HOME}/logs"
EMPTY_RESULTS = f"{HOME}/empty"
PLANS = f"{HOME}/plans"
PIECE_FORMAT = f"{HOME}/piece-format"
PART_FILES = f"{HOME}/part-files"
ROW_ERRORS = f"{HOME}/errors"
SIZES = f"{HOME}/sizes"
CONTENTS = f"{HOME}/contents"
SIDES = f"{HOME}/sides"
RECORDS = f"{HOME}/records"
KEYS = f"{HOME}/keys"
ASIDE = f"{HOME}/aside"
CHECKS = f"{HOME}/checks"
SCANS = f"{HOME}/scans"
REVIEWS = f"{HOME}/reviews"
TABLE = f"{HOME}/table"
BUDGET = f"{HOME}/budget"
RATE = f"{HOME}/rate"
SAMPLES = f"{HOME}/samples"
GPUS = f"{HOME}/gpus"
SCRIPTS = f"{HOME}/scripts"
SUBMISSIONS = f"{HOME}/submissions"
ON_END = f"{HOME}/on-end"

MARKER = re.compile(
    r"\.(?P<stem>.+)\.(?:claim(?P<number>[1-9][0-9]*)?|over(?P<gib>[1-9][0-9]*)|(?P<kind>failed|side|cut-off))",
    re.DOTALL,
)
"""The name of a placeholder, a size mark, a failure record, a side file's tag or the mark of a cut-off result."""
CHECKPOINT = re.compile(r"\.(?P<stem>.+)\.checkpoint(?P<number>[1-9][0-9]*)", re.DOTALL)

_LONGEST_STEM = 243  # with its dot and ".claim99999", the 255 bytes that a name may have
_chance = random.Random()  # not the shared one, which a handler may seed alike in every worker
os.register_at_fork(after_in_child=_chance.seed)  # two processes with one draft would publish each other's records


def digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]


def stem(name: str) -> str:
    """What stands for an output's name in its placeholders and its failure record."""
    return name if len(name) * 4 <= _LONGEST_STEM or len(os.fsencode(name)) <= _LONGEST_STEM else digest(name)


def placeholder(output: str, number: int = 1) -> str:
    return _marker(output, "claim" if number == 1 else f"claim{number}")


def failure_record(output: str) -> str:
    return _marker(output, "failed")


def size_mark(output: str, gib: int) -> str:
    """An empty file, which says that the item did not fit in so much GPU memory."""
    return _marker(output, f"over{gib}")


def cut_mark(output: str) -> str:
    return _marker(output, "cut-off")


def side_tag(key: str) -> str:
    return _marker(key, "side")


def checkpoint(piece: str, number: int) -> str:
    folder, name = split(piece)
    return join(folder, f".{checkpoint_stem(name)}.checkpoint{number}")


def checkpoint_stem(name: str) -> str:
    """As `stem`, with room for the longer ending."""
    return name if len(os.fsencode(name)) <= _LONGEST_STEM - len("point") - 1 else digest(name)


def _marker(output: str, kind: str) -> str:
    folder, slash, name = output.rpartition("/")
    return f"{folder}{slash}.{stem(name)}.{kind}"


def heartbeat(runner: str) -> str:
    return f"{RUNNERS}/{runner}"


def draft(runner: str, key: str, extension: str = "") -> str:
    """A new name under which `runner` writes what will become `key`. It starts with the key's digest."""
    return f"{DRAFTS}/{runner}/{digest(key)}-{_chance.getrandbits(32):08x}{extension}"


def record_draft(runner: str) -> str:
    """A draft for a record that comes and goes. It is named after `selection`, so whoever finishes clears it."""
    return draft(runner, SELECTION)


def is_inside(key: str) -> bool:
    """Whether a key read from OUT stays under its root."""
    return not key.startswith("/") and ".." not in key.split("/")


def dump(record: dict[str, Any]) -> bytes:
    return json.dumps(record, indent=1).encode() + b"\n"


def parse(data: bytes | None) -> dict[str, Any] | None:
    """Parse a JSON object. Return None if it is missing or invalid."""
    try:
        record = json.loads(data or b"")
    except ValueError:
        return None
    return record if isinstance(record, dict) else None


@dataclass(frozen=True)
class Naming:
    """How an input's name becomes its output's."""

    suffix: str
    drop_extension: bool = False
    strip: str = ""

    @property
    def loses_endings(self) -> bool:
        return bool(self.strip or self.drop_extension)

    def output(self, item: str) -> str:
        """Name the output of an item, given by its name alone or with its folder."""
        if self.strip and item.endswith(self.strip) and split(item)[1] != self.strip:
            item = item.removesuffix(self.strip)
        elif self.drop_extension:
            item = os.path.splitext(item)[0]
        return item + self.suffix

    def outputs(self, items: Iterable[str]) -> Iterable[str]:
        if self.loses_endings:
            return map(self.output, items)
        suffix = self.suffix
        return (item + suffix for item in items)

    def check(self, folder: str, names: Sequence[str], subfolders: Sequence[str]) -> None:
        """Refuse two inputs of one folder that need the same name in OUT."""
        taken = {name: f"{name}/" for name in subfolders if name.endswith(self.suffix)}
        if not (taken or self.loses_endings):
            return
        for name, output in zip(names, self.outputs(names), strict=True):
            if (other := taken.setdefault(output, name)) != name:
                raise UsageError(
                    f"{join(folder, other)} and {join(folder, name)} would both become {join(folder, output)}.\n"
                    "Rename one or leave it out with --exclude, or name outputs so that they differ."
                )
