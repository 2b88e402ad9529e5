"""`shardrun cancel`."""

import click


@click.command()
@click.argument("out", type=click.Path(readable=False))
def cancel(out: str) -> None:
    """Cancel the tasks that `submit` queued for this job. Finished results are kept."""
    from shardrun.cluster.cancelling import cancel_all
    from shardrun.cluster.records import Submission
    from shardrun.job.protocol.manifest import Manifest
    from shardrun.job.protocol.runners import read_runners
    from shardrun.storage import open_output

    storage = open_output(out)
    if not Submission.all(storage):
        Manifest.require(storage)
    if not cancel_all(storage):
        click.echo("No submitted task is queued or running.", err=True)
        for beat in (each.beat for each in read_runners(storage) if each.is_alive):
            click.echo(f"Stop runner {beat.id} where it was started, with Ctrl-C or a signal.", err=True)
