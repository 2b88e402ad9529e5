"""`shardrun [run]`."""

import contextlib
import os
import sys
from typing import Any

import click

from shardrun._version import __version__
from shardrun.api import execute, read_settings
from shardrun.cli.options import JobCommand, given, show_error
from shardrun.cluster import SUBMISSION_VARIABLE
from shardrun.errors import ItemError, ShardrunError


@click.command(cls=JobCommand)
@click.version_option(__version__, message="shardrun %(version)s")
def run(source: str, out: str, **options: Any) -> None:
    """Do the job. This is the command if none is named."""
    debug, summary, message = False, None, None
    submission = os.environ.pop(SUBMISSION_VARIABLE, None)  # a command that this run starts is no task
    try:
        settings = read_settings(given(options))
        debug = settings.debug
        summary = execute(source, out, settings, owns_process=True)
        code = summary.exit_code
    except Exception as error:
        if isinstance(error, ShardrunError) and not isinstance(error, ItemError):
            code, message = error.exit_code, str(error)
            show_error(message)
        else:
            sys.excepthook(type(error), error, error.__traceback__)
            if debug and sys.stdin.isatty():
                import pdb

                pdb.post_mortem(error.__traceback__)
            code = 1 if debug else 75  # never 1 for a fault of ours: that says that every item is settled
    if submission:
        from shardrun.cli.task import step

        code = step(out, submission, options["on_end"], code, summary, message)
    if debug:
        sys.exit(code)
    # Everything is closed. Freeing a million names takes time, and a thread may be stuck on a dead mount.
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code)
