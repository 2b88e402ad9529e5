"""One web page about a job, made from OUT alone, that needs no network and no script."""

from pathlib import Path

from shardrun.errors import UsageError
from shardrun.job.kind import Job
from shardrun.job.ops.overwrite_guard import refuse_if_taken
from shardrun.report.page import render
from shardrun.report.samples import find_input
from shardrun.storage import open_output
from shardrun.util.atomic_write import writing

__all__ = ["write_report"]


def write_report(out: str, file: Path, source: str | None = None) -> int:
    """Write the page atomically, and return its size. `source` is IN, if it has moved."""
    if file.suffix.lower() not in (".html", ".htm") or file.is_dir():
        raise UsageError(f"The report is one web page, and cannot be {file}. Name a file that ends in .html.")
    job = Job.open(open_output(out))
    refuse_if_taken(file, job)
    root = find_input(job, source)
    page = render(Job(job.storage, job.manifest, inputs=root), root).encode()
    try:
        with writing(file) as opened:
            opened.write(page)
    except OSError as error:
        raise UsageError(f"Cannot write {file}: {error.strerror}. Name a file in another folder.") from None
    return len(page)
