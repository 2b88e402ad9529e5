"""`shardrun doctor`."""

import sys

import click

from shardrun.errors import printable
from shardrun.util.humanize import counted

_COLOURS = {"ok": "green", "note": "yellow", "problem": "red"}
_LEVEL, _TOPIC = 8, 17


@click.command()
@click.argument("out", required=False, type=click.Path(readable=False))
def doctor(out: str | None) -> None:
    """Check the GPUs, the runtimes, the scheduler and OUT's storage.

    OUT need not exist yet, and nothing is left in it. The exit status is 1 if there is a problem.
    """
    from shardrun.cluster import current_task
    from shardrun.devices import Grant
    from shardrun.doctor import examine

    grant, name = Grant(), None
    if task := current_task():
        parts = (("job", task.job), ("task", task.index))
        grant = task.grant
        name = ", ".join([task.scheduler, *(f"{word} {value}" for word, value in parts if value is not None)])
    problems = 0
    for finding in examine(grant, name, out):
        problems += finding.level == "problem"
        level = click.style(finding.level.ljust(_LEVEL), fg=_COLOURS[finding.level])
        click.echo(f"{level} {printable(finding.topic):{_TOPIC}} {printable(finding.text)}")
        for line in finding.fix.splitlines():
            click.echo(" " * (_LEVEL + _TOPIC + 2) + printable(line))
    click.echo(f"\n{counted(problems, 'problem')}." if problems else "\nNo problems.")
    sys.exit(int(problems > 0))
