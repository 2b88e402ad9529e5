"""`shardrun [run]`."""

import contextlib
import os
import sys
from typing import Any

import click

from shardrun._version import __version__
from shardrun.api import execute, read_settings
from shardrun.cli.options import JobCommand, given
from shardrun.errors import ItemError, ShardrunError


@click.command(cls=JobCommand)
@click.version_option(__version__, message="shardrun %(version)s")
def run(source: str, out: str, **options: Any) -> None:
    """Do the job. This is the command if none is named."""
    debug = False
    try:
        settings = read_settings(given(options))
        debug = settings.debug
        code = execute(source, out, settings, owns_process=True).exit_code
    except Exception as error:
        if isinstance(error, ShardrunError) and not isinstance(error, ItemError):
            raise
        sys.excepthook(type(error), error, error.__traceback__)
        if debug and sys.stdin.isatty():
            import pdb

            pdb.post_mortem(error.__traceback__)
        code = 1 if debug else 75  # never 1 for a fault of ours: that says that every item is settled
    if debug:
        sys.exit(code)
    # Everything is closed. Freeing a million names takes time, and a thread may be stuck on a dead mount.
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code)
