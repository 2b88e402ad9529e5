"""`shardrun retry`."""

import click

from shardrun.util.humanize import counted


@click.command()
@click.argument("out", type=click.Path(readable=False))
@click.option("--match", multiple=True, metavar="GLOB", help="Only the items whose names match.")
def retry(out: str, match: tuple[str, ...]) -> None:
    """Clear failures, so that the next run tries them again.

    Where an output has many lines, only the rows, files, frames or pages that failed are tried again.
    """
    from shardrun.inputs.globs import Globs
    from shardrun.job.ops.reset import Reset
    from shardrun.storage import open_output

    reset = Reset(open_output(out))
    cleared = zip(reset.retry(Globs(match)), ("failure", f"failed {reset.job.unit}"), strict=True)
    if said := [counted(count, noun) for count, noun in cleared if count]:
        click.echo(f"Cleared {' and '.join(said)}. Run the job again to retry.", err=True)
    else:
        click.echo("No failure matches." if match else "There are no failures.", err=True)
