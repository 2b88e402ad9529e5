"""One call of `shardrun.map`: write the table, run the ordinary job, and read its results."""

import math
import os
import tempfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from shardrun.api import Location, execute, read_settings, unless_signalled
from shardrun.config.model import read_model
from shardrun.config.settings import DEFAULT_MODEL, OPTIONS, Settings
from shardrun.console import messages
from shardrun.errors import UnfinishedError, UsageError
from shardrun.job.kind import Job
from shardrun.job.protocol.manifest import Manifest
from shardrun.mapping.cache import CACHE, cached_job
from shardrun.mapping.columns import columns_read, file_column_of, names_read
from shardrun.mapping.data import Data
from shardrun.mapping.job_folder import JobFolder
from shardrun.mapping.joining import how_to_join
from shardrun.mapping.results import RowResults
from shardrun.mapping.table_file import write_table
from shardrun.models.spec import ModelSpec, parse_model
from shardrun.storage import open_output, scrub

_NOT_FOR_MAP = "include exclude files drop_extension strip delimiter encoding header sheet follow no_wait"


def map_rows(given: Any, out: Location | None, flat: bool, errors: str, options: dict[str, Any]) -> Any:
    if errors not in ("raise", "null"):
        raise UsageError(f'errors can be "raise" or "null", not {errors!r}.')
    if flat and not find_spec("pandas"):
        raise UsageError("flat=True needs pandas.\nInstall it with: pip install pandas")
    out = out if out is None else os.fsdecode(out)
    settings = read_settings(options | {"split": options.get("split") or 1})
    with messages(settings.quiet, settings.verbose):
        settings = _for_data(settings, data := Data(given), out)
        piece_size = int(options.get("split") or _piece_size(settings, data, out))
        spec, results = read_model(settings), RowResults(data.index, data.size)
        if settings.limit and (settings.has_parts or spec.cut):
            raise UsageError("With parts, shardrun.map cannot tell which rows limit= has finished. Use sample=.")
        if data.size:
            with tempfile.TemporaryDirectory(prefix="shardrun-") as folder:
                table = _write(Path(folder), data, settings := replace(settings, split=piece_size), spec, piece_size)
                if out is not None:
                    (job := JobFolder(out, table)).put_table()
                    _run(settings, job, results)
                else:
                    with cached_job(settings, spec, table) as (job, others):
                        _run(replace(settings, reuse=(*settings.reuse, *others)), job, results)
        if errors == "raise":
            results.raise_failures()
        return results.as_frame() if flat else results.as_list()


def _for_data(settings: Settings, data: Data, out: str | None) -> Settings:
    """Refuse what cannot apply, and take a list as files if it or the model says so."""
    for name in _NOT_FOR_MAP.split():
        if getattr(settings, name) != getattr(Settings(), name):
            raise UsageError(f"{OPTIONS[name].flag} does not go with shardrun.map, which runs the rows that it gets.")
    if (settings.accept_change or settings.recompute) and out is None:
        raise UsageError(f"accept_change and recompute need out=. To start afresh without, delete {CACHE}.")
    model = settings.model or DEFAULT_MODEL
    needs_files = isinstance(model, str) and not settings.command and parse_model(model, None, {}).reads_only_files
    if not (file_column_of(settings) or data.columns) and (needs_files or settings.has_parts or data.holds_files()):
        return replace(settings, from_="file")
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
    if not data.columns and len(names := names_read(settings, spec)) == 1:
        data.take_list([{names[0]: each} for each in data.values])
    names = columns_read(settings, spec, list(data.columns))
    return write_table(folder, data, names, file_column_of(settings), piece_size)


def _run(settings: Settings, job: JobFolder, results: RowResults) -> None:
    job.tidy()
    summary = execute(job.source, job.out, settings, owns_process=False, invitation=how_to_join(settings, job))
    if unless_signalled(summary).exit_code == UnfinishedError.exit_code:
        raise UnfinishedError(f"Stopped by {summary.stopped_by}, with rows left. The next call does only those.")
    results.read(job, settings.sample)
    if not job.has_table():
        raise UnfinishedError(f"Another call has put its own table in {scrub(job.out)} meanwhile.")
    if results.missing and not (summary.stopped_by or settings.sample):
        raise UnfinishedError("Another call has begun to try the failed rows again meanwhile. Repeat this one.")
