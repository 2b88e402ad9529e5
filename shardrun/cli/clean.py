"""`shardrun clean`."""

import click

from shardrun.cli.options import confirm
from shardrun.util.humanize import counted, size


@click.command()
@click.argument("out", type=click.Path(readable=False))
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
def clean(out: str, yes: bool) -> None:
    """Delete the results that were set aside."""
    from shardrun.job.ops.clean import Cleaning
    from shardrun.storage import open_output

    cleaning = Cleaning(open_output(out))
    if not cleaning.count:
        click.echo("Nothing has been set aside.", err=True)
        return
    click.echo(f"Set aside: {counted(cleaning.count, 'output')}, {size(cleaning.size())} in all.", err=True)
    confirm("Delete them? An input that changes back will then be computed again.", yes)
    cleaning.delete()
    click.echo("Deleted.", err=True)
