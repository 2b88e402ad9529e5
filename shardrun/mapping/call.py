"""One call of `shardrun.map`: write the table, run the ordinary job, and read its results."""

import contextlib
import math
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardrun.api import Location, execute, read_settings
from shardrun.config.model import read_model
from shardrun.config.settings import DEFAULT_MODEL, OPTIONS, Settings
from shardrun.console import in_a_call, messages
from shardrun.errors import UnfinishedError, UsageError
from shardrun.job.kind import Job
from shardrun.job.protocol.manifest import Manifest
from shardrun.mapping.cache import cached_job
from shardrun.mapping.columns import columns_read, file_column_of, names_read
from shardrun.mapping.data import Data
from shardrun.mapping.job_folder import JobFolder
from shardrun.mapping.joining import how_to_join
from shardrun.mapping.results import RowResults, pandas
from shardrun.mapping.table_file import write_table
from shardrun.models.spec import ModelSpec, parse_model
from shardrun.storage import open_output

_ABOUT_FILES = ("include", "exclude", "files", "drop_extension", "strip", "delimiter", "encoding", "header", "sheet")
_FILE_COLUMN = "file"
_NOISE = r"Planning the pieces of |rows\.\w+ has [\d,]+ (new )?row|Worker \d+ .* is ready|See why with "
"""Messages about a table that the caller never named, and advice that is for the command."""


def map_rows(given: Any, out: Location | None, flat: bool, raises: bool, options: dict[str, Any]) -> Any:
    out = out if out is None else os.fsdecode(out)
    settings = read_settings(options | {"split": options.get("split") or 1})
    with messages(settings.quiet, settings.verbose):
        if flat:
            pandas()
        data = Data(given)
        settings = _for_data(settings, data, out)
        piece_size = int(options.get("split") or _piece_size(settings, data, out))
        spec, results = read_model(settings), RowResults(data.index, data.size)
        if settings.limit and (settings.has_parts or spec.cut):
            raise UsageError("With parts, shardrun.map cannot tell which rows limit= has finished. Use sample=.")
        with contextlib.ExitStack() as stack:
            if data.size:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="shardrun-")))
                settings = replace(settings, split=piece_size)
                table = _write(folder, data, settings, spec, piece_size)
                if out is None:
                    job, others = stack.enter_context(cached_job(settings, spec, table))
                    settings = replace(settings, reuse=(*settings.reuse, *others))
                else:
                    (job := JobFolder(out, table)).put_table()
                _run(settings, job, results)
        if raises:
            results.raise_failures()
        return results.as_frame() if flat else results.as_list()


def _for_data(settings: Settings, data: Data, out: str | None) -> Settings:
    """Refuse what cannot apply, and take a list as files if it or the model says so."""
    for name in _ABOUT_FILES:
        if getattr(settings, name) != getattr(Settings(), name):
            raise UsageError(f"{OPTIONS[name].flag} is for the files in IN, and does not go with shardrun.map.")
    if settings.accept_change and out is None:
        raise UsageError("accept_change needs out=: in the cache, each model has a folder of its own.")
    model = settings.model or DEFAULT_MODEL
    needs_files = isinstance(model, str) and not settings.command and parse_model(model, None, {}).reads_only_files
    if not (file_column_of(settings) or data.names()) and (needs_files or settings.has_parts or data.holds_files()):
        return replace(settings, from_=_FILE_COLUMN)
    if not settings.has_rows:
        raise UsageError("With parts, shardrun.map needs from_='COLUMN', to name the files that are cut.")
    return settings


def _piece_size(settings: Settings, data: Data, out: str | None) -> int:
    """Make enough pieces for many workers. An OUT keeps its first size, so there it must suit a larger table too."""
    if out is not None and (job := Manifest.read(storage := open_output(out))):
        return Job(storage, job).source.piece_size or 1
    if file_column_of(settings):
        least = 1 if out is None or settings.has_parts else 10
    else:
        least = math.isqrt(data.size) if out is None else 100
    return min(max(least, math.ceil(data.size / 100), 1), 10_000)


def _write(folder: Path, data: Data, settings: Settings, spec: ModelSpec, piece_size: int) -> Path:
    """A list's values go under the one name that the options read, if they read one."""
    if not data.names() and len(names := names_read(settings, spec)) == 1:
        data.values = [{names[0]: each} for each in data.values]
    return write_table(folder, data, columns_read(settings, spec, data.names()), file_column_of(settings), piece_size)


def _run(settings: Settings, job: JobFolder, results: RowResults) -> None:
    job.tidy()
    with in_a_call(_NOISE, how_to_join(settings, job)):
        summary = execute(job.source, job.out, settings, owns_process=False)
    if summary.exit_code > 128:
        raise KeyboardInterrupt if summary.exit_code == 130 else SystemExit(summary.exit_code)
    if summary.exit_code == UnfinishedError.exit_code:
        raise UnfinishedError(
            f"Stopped by {summary.stopped_by}, with rows left. What is done is kept for the next call."
        )
    results.read(job, settings.sample)
    job.require_table()
    if results.missing and not (summary.stopped_by or settings.sample):
        raise UnfinishedError("Another call has begun to try the failed rows again meanwhile. Repeat this one.")
