"""`shardrun collect`."""

from pathlib import Path

import click

from shardrun.cli.options import local_file
from shardrun.errors import UsageError, printable


@click.command()
@click.argument("out", type=click.Path(readable=False))
@click.argument("file", type=click.Path(readable=False), callback=local_file)
@click.option("--partial", is_flag=True, help="Take what there is, although the job is not finished.")
def collect(out: str, file: Path, partial: bool) -> None:
    """Gather all results in one .jsonl, .csv or .parquet FILE."""
    from shardrun.display import messages
    from shardrun.export import write_records
    from shardrun.job.record import Record
    from shardrun.job.results import read_results
    from shardrun.job.status import read_status
    from shardrun.storage import open_output
    from shardrun.words import counted

    storage = open_output(out)
    now = read_status(storage)
    settled = now["done"] + now["failed"]
    if not partial and (settled < now["total"] or not now["complete"]):
        counts = f": {settled:,} of {now['total']:,} are settled" if settled < now["total"] else ""
        raise UsageError(f"The job is not finished{counts}.\nRun it to its end, or take what there is with --partial.")
    with messages():
        count = write_records(read_results(storage, Record.require(storage)), file)
    errors = now["failed"] + now["failed_rows"]
    note = f" Some hold an error in place of a result ({errors:,} failed)." if errors else ""
    click.echo(f"Wrote {counted(count, 'record')} to {printable(str(file))}.{note}", err=True)
