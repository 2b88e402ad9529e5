"""`shardrun submit`."""

import os
from dataclasses import fields
from functools import partial
from typing import Any

import click

from shardrun.api import read_settings
from shardrun.cli.options import JobCommand, given, option
from shardrun.console import messages

_array = partial(option, "Array")
_resource = partial(option, "Resources of each task")


@click.command(cls=JobCommand)
@_array("--array", metavar="N", required=True, help="How many tasks to queue. Any number can finish the job.")
@_array("--scheduler", type=click.Choice(["torque", "pbs", "slurm", "sge"]), help="Default: the one that is found.")
@_array("--dry-run", is_flag=True, help="Print the job script. Nothing is queued, written or downloaded.")
@_array(
    "--until-done", is_flag=True, help="Queue the array again and again, while work is left and each round does some."
)
@_array(
    "--rounds",
    metavar="N",
    help="With --until-done, how many to queue now. Default: 2, or 10 where it seems that nodes cannot submit.",
)
@_array("--after", metavar="JOB", multiple=True, help="Start once this job has ended, whether well or not.")
@_array("--setup", metavar="COMMAND", multiple=True, help="Shell code for each task to run first: 'module load cuda'.")
@_array("--directive", metavar="TEXT", multiple=True, help="One more #SBATCH, #PBS or #$ line.")
@_resource("--walltime", metavar="TIME", help="Such as 4h or 04:00:00. Tasks stop cleanly just before it.")
@_resource("--gpus-per-task", metavar="N", help="0 for none. Default: one worker's.")
@_resource("--cpus-per-task", metavar="N", help="Default: the site's, usually 1.")
@_resource("--memory", metavar="SIZE", help="Such as 16G. Default: the site's.")
@_resource("--queue", metavar="NAME", help="The queue, or Slurm's partition.")
@_resource("--account", metavar="NAME", help="The account to charge.")
def submit(source: str, out: str, scheduler: str | None, dry_run: bool, **options: Any) -> None:
    """Queue the job as an array on Slurm, Torque, PBS Pro or Grid Engine.

    The new job's id goes to standard output. Submitting again continues the job.
    """
    from shardrun.cluster.checks import agree_on_gpus
    from shardrun.cluster.resources import Resources
    from shardrun.cluster.submission import submit_job

    typed = {each.name: options.pop(each.name) for each in fields(Resources)}
    resources = Resources.read(typed)
    settings = read_settings(given(options))
    with messages(settings.quiet, settings.verbose):
        settings, resources = agree_on_gpus(settings, resources, typed["gpus_per_task"] is not None)
        text = submit_job(source, out, settings, resources, scheduler, dry_run)
        click.echo(os.fsencode(text), nl=not dry_run)
