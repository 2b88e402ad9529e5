"""`shardrun.run`, `shardrun.status` and `shardrun.results`. The rest is imported only when they are called."""

import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from shardrun.console import messages
from shardrun.console.closing import summarise
from shardrun.errors import NoJobError, ShardrunError, UsageError
from shardrun.summary import Summary
from shardrun.util.logs import log

if TYPE_CHECKING:
    from shardrun.config.settings import Settings


Location = str | os.PathLike[str]


def run(input: Location, output: Location, **options: Any) -> Summary:
    """Do the job, as the `shardrun` command does, and return how it ended.

    The keywords are the command's options, with underscores: `workers_per_gpu=2`, `option={"top_k": 3}`. `model` may
    also be a function or a `Handler` class, and `command` is the words after `--`. Failed items are counted in the
    summary, not raised. It raises `UsageError` where the command would exit with 2, and `UnfinishedError` for a full
    disk or a broken device. After a signal it releases its claims, then raises `KeyboardInterrupt` or `SystemExit`.
    """
    return unless_signalled(execute(_source(input), os.fspath(output), read_settings(options), owns_process=False))


def unless_signalled(summary: Summary) -> Summary:
    if summary.exit_code > 128:
        raise KeyboardInterrupt if summary.exit_code == 130 else SystemExit(summary.exit_code)
    return summary


def status(output: Location) -> dict[str, Any]:
    """Return what `shardrun status --json` prints. Nothing is written."""
    from shardrun.cluster.task_states import read_submissions
    from shardrun.job.ops.status import before_any_run, read_status
    from shardrun.storage import open_output

    storage = open_output(os.fspath(output))
    try:
        now = read_status(storage)
    except NoJobError:
        if submissions := read_submissions(storage, []):
            return before_any_run() | {"submissions": submissions}
        raise
    return now | {"submissions": read_submissions(storage, now["runners"])}


def results(
    out: Location,
    flat: bool = False,
    top: int | None = None,
    partial: bool = False,
    with_input: bool = False,
    prefix: str = "",
) -> Iterator[dict[str, Any]]:
    """Yield the records that `shardrun collect` writes, as in `pandas.DataFrame(shardrun.results(out, flat=True))`.

    With `flat`, a result's keys are columns and each dict in its list is a row, of which `top` keeps the best so many.
    `with_input` puts the cells of its table's row before each record, whose own names then begin with `prefix`.
    Arrays come as NumPy's. It raises `UsageError` for a job that is not finished, unless `partial`.
    """
    from shardrun.job.ops.collect import Collector

    with messages():
        return Collector(os.fspath(out), with_input, prefix).records(partial, flat, top)


def _source(given: object) -> str:
    """Return IN as a path or URL. Data in memory is refused, since other machines could not read it."""
    if isinstance(given, str | os.PathLike):
        return os.fsdecode(given)
    if hasattr(given, "columns") or hasattr(given, "column_names"):
        fix = "For a table in memory, use shardrun.map(table, model=…)"
    else:
        fix = "For files, give their folder, and choose among them with include= or files='list.txt'. "
        fix += "For a list in memory, use shardrun.map(rows, model=…)"
    raise UsageError(f"IN is the path or URL of a folder or a file, not a {type(given).__name__}. {fix}.")


def read_settings(given: Mapping[str, Any]) -> "Settings":
    """Add the variables and the settings file to what was given, and say what was assumed."""
    from shardrun.config.loading import gather
    from shardrun.config.settings import DEFAULT_MODEL

    with messages():
        settings, file = gather(given)
    with messages(settings.quiet, settings.verbose):
        if file and file != os.devnull:
            log.info("Read settings from %s.", file)
        if settings.model is None and not settings.command:
            log.info("No --model was given, so images are classified with %s.", DEFAULT_MODEL)
    return settings


def execute(source: str, out: str, settings: "Settings", owns_process: bool, invitation: str | None = None) -> Summary:
    """Do one run and print its messages, for `run`, `map` and the command. `invitation` is as for `Console`."""
    from shardrun.cluster import current_task
    from shardrun.devices import Grant
    from shardrun.runner.runner import Runner
    from shardrun.storage import scrub

    task = current_task()
    place = {"scheduler": task.scheduler, "job": task.job, "task": task.index} if task else {}
    with messages(settings.quiet, settings.verbose, not settings.debug, invitation) as console:
        grant = task.grant if task else Grant()
        runner = Runner(source, out, settings, grant, place, console.show_progress, owns_process)
        log.addHandler(runner.log_file)
        try:
            summary = runner.run()
            console.close_bar()
            summarise(summary, scrub(out))
            summary = runner.on_end(summary)
        except ShardrunError as error:
            log.error("%s", error, extra={"file_only": True})
            raise
        finally:
            runner.leave()
    return summary
