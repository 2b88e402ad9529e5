"""`shardrun report`."""

from pathlib import Path

import click

from shardrun.cli.options import local_file
from shardrun.errors import printable
from shardrun.util.humanize import size


@click.command()
@click.argument("out", type=click.Path(readable=False))
@click.argument("file", metavar="FILE.html", type=click.Path(readable=False), callback=local_file)
@click.option("--in", "source", metavar="IN", type=click.Path(readable=False), help="Where IN is, if it has moved.")
def report(out: str, file: Path, source: str | None) -> None:
    """Write one web page about a job.

    It shows the labels, some results beside their inputs, the failures and the speed. It needs no network.
    """
    from shardrun.report import write_report

    written = write_report(out, file, source)
    click.echo(f"Wrote {printable(str(file))} ({size(written)}).", err=True)
