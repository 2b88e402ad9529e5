"""All that is known of earlier formats and releases. Records are upgraded as they are read."""

import contextlib
import hashlib
import inspect
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from shardrun.errors import ShardrunError
from shardrun.job.protocol import layout
from shardrun.job.protocol.heartbeat import Beat
from shardrun.models.fingerprint import CODE, SERVED, VARIABLE, Facts, digest, is_fast_path, scripts_in, slow_hash
from shardrun.models.source_code import Sources
from shardrun.models.spec import ModelSpec
from shardrun.storage import HIDDEN, RetryingStorage, split
from shardrun.util.logs import log

if TYPE_CHECKING:
    from shardrun.inputs.tables import Table

Fact = dict[str, str]

_CLASS_NAME = re.compile(r'"<\w+>"')
"""What stood for an object among the values of a handler's option."""
_HASHED = re.compile("<([0-9a-f]{32})>")


def raise_format(storage: RetryingStorage, runner: str) -> None:
    """Call this before writing a plan or a checkpoint, which a release of format 1 would misread."""
    if (record := layout.parse(storage.read(layout.JOB))) and record.get("format") == 1:
        record["format"] = 2
        storage.put(layout.draft(runner, layout.JOB), layout.JOB, layout.dump(record), replace=True)


def dropped_facts(recorded: Mapping[str, Fact]) -> dict[str, Fact]:
    """Return what a built-in model's manifest holds although runs no longer record it: `-o precision=fp32`."""
    fact = recorded.get("-o precision")
    return {"-o precision": fact} if fact and is_fast_path("precision", fact["text"]) else {}


def source_digest(spec: ModelSpec, given: Any) -> str:
    """Digest the handler's source as formats 1 and 2 did: its bytes, and nothing that it imports."""
    if spec.command:
        return digest(scripts_in(spec.command).values())
    if spec.kind == "module":
        files = [path for _, path in Sources(spec.search_path).files_of(spec.target)]
        return digest(files[-1:]) if files else ""
    if spec.kind == "object":
        code = getattr(given, "func", given)
        with contextlib.suppress(OSError, TypeError):
            code = code if inspect.isroutine(code) or inspect.isclass(code) else type(code)
            return hashlib.sha256(inspect.getsource(code).encode()).hexdigest()[:32]
    return digest([spec.target]) if spec.kind == "file" else ""


def upgrade_facts(old: Facts, old_source: str, own: Facts, own_source: str) -> Facts:
    """Add to the facts of format 1 or 2 what it could not record, on the assumption that it is as this run has it.

    If the digest of the source has changed, that digest stands for the handler's former code.
    """
    facts = old | {label: fact for label, fact in own.items() if label.startswith((CODE, VARIABLE, SERVED))}
    handler = next((label for label in own if label.startswith(CODE)), None)
    for label in old.keys() & own:
        text, fact = old[label]["text"], own[label]
        had_objects = handler and any(name not in fact["text"] for name in _CLASS_NAME.findall(text))
        if had_objects or (fact.get("kind") == "folder" and fact["text"] == text):
            facts[label] = fact
    if handler and old_source and own_source and old_source != own_source:
        facts[handler] = own[handler] | {"content": old_source}
    return facts


def are_one_secret(*facts: Fact) -> bool:
    """Whether the facts hold one value, which one of them hides. Releases differ in what they take for a secret."""
    hashes = [
        fact.get("content") if fact["text"] == HIDDEN else (found := _HASHED.fullmatch(fact["text"])) and found[1]
        for fact in facts
    ]
    pairs = zip(hashes, facts, strict=True)
    return any(hashes) and len({(own or slow_hash(fact["text"]))[:32] for own, fact in pairs}) == 1


def upgrade_plan_entry(record: dict[str, Any], line: bytes) -> dict[str, Any]:
    """An entry of format 1 has no id, and one of format 2 may have a key that was there to make format 1 refuse it."""
    if "table" in record:
        dict.pop(record["table"]["dialect"], "planned_by_a_newer_shardrun", None)
    return record if "id" in record else record | {"id": layout.digest(line.decode())}


def lines_in(storage: RetryingStorage, file: str | None) -> int | None:
    """Count a published piece's lines, since format 1 did not note how many files an archive has."""
    from shardrun.formats.piece_file import count_lines

    with contextlib.suppress(OSError, ValueError, ShardrunError):
        if file:
            with storage.raw.open(file) as opened:
                return count_lines(opened, file)
    return None


def counts_parts(beat: Beat) -> bool:
    """Whether a runner on a job of pieces counted their rows. Those of format 1 counted only the pieces."""
    return beat.rows_done is not None or not beat.done


def is_lone_parquet(table: "Table | None") -> bool:
    """Whether format 1 planned the table, which took every Parquet file in IN and read each without its dataset."""
    return table is not None and table.format == "parquet" and table.added is None


def warn_of_missing_columns(name: str, table: "Table") -> None:
    from shardrun.inputs.tables.dataset import partition_folders

    if is_lone_parquet(table) and partition_folders(name):
        message = (
            "An earlier shardrun planned %s without the columns that its folders name, and its rows stay so. "
            "To have those columns, use another output folder."
        )
        log.warning(message, name, extra={"once": True})


def warn_of_stray_rows(tables: Iterable[tuple[str, "Table | None"]], location: str) -> None:
    """Say so if results were made from lone Parquet files that are no part of their dataset."""
    from shardrun.inputs.root import open_root
    from shardrun.inputs.tables.dataset import is_ignored
    from shardrun.inputs.tables.transaction_logs import TransactionLogs

    if not (names := [name for name, table in tables if is_lone_parquet(table)]):
        return
    if name := next(filter(is_ignored, names), None):
        message = (
            "The rows of %s are included, although a name that begins with _ is no part of a Parquet dataset. "
            "To drop them, remove their outputs with `shardrun redo --match`."
        )
        log.warning(message, name)
    with contextlib.suppress(ShardrunError):  # IN need not be within reach
        logs = TransactionLogs(open_root(location).storage)
        if logged := next(filter(None, (logs.table_of(split(name)[0]) for name in names)), None):
            log.warning("%s Such rows may be among these results.", logged.problem)
