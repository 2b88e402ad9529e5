"""`shardrun redo`."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from shardrun.cli.options import confirm
from shardrun.errors import UsageError, printable
from shardrun.inputs.globs import Globs
from shardrun.util.humanize import counted

if TYPE_CHECKING:
    from shardrun.job.ops.reset import Reset

_SHOWN = 10


@click.command()
@click.argument("out", type=click.Path(readable=False))
@click.option("--match", multiple=True, metavar="GLOB", help="The outputs whose own or whose inputs' names match.")
@click.option(
    "--changed",
    is_flag=True,
    help="The outputs that are older than their inputs, even if only copied. "
    "It skips tables, archives, and inputs that have no time, as under zip:// or on some web servers.",
)
@click.option("--orphans", is_flag=True, help="Set aside the outputs and failures whose inputs are gone.")
@click.option("--in", "source", metavar="IN", type=click.Path(), help="Where IN is, if it has moved.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
def redo(out: str, match: tuple[str, ...], changed: bool, orphans: bool, source: str | None, yes: bool) -> None:
    """Remove outputs, so that the next run makes them again."""
    from shardrun.job.ops.reset import Reset
    from shardrun.storage import open_output

    if not (match or changed or orphans):
        raise UsageError("Say which outputs to remove: --match GLOB, --changed or --orphans.")
    if changed and orphans:
        raise UsageError("--changed does not go with --orphans. Give one, and then the other.")
    reset = Reset(open_output(out))
    reset.require_no_runner()
    globs = Globs(match)
    said = _remove_orphans(reset, globs, source, yes) if orphans else _remove(reset, globs, changed, source, yes)
    click.echo(said, err=True)


def _remove(reset: "Reset", match: Globs, changed: bool, location: str | None, yes: bool) -> str:
    from shardrun.inputs.root import open_root

    outputs = reset.matching(match) if match else []
    if changed:
        with _finding_in():
            root = open_root(location or reset.job.manifest.input)
        older = reset.older_than_inputs(root)
        outputs = sorted(set(older).intersection(outputs)) if match else older
    if not outputs:
        hint = " A GLOB starts below OUT or IN, as in sub/a.jpg." if match else ""
        hint += " --changed skips tables and archives, whose changes a run finds by itself." if changed else ""
        return f"There is no such output to remove.{hint}"
    _confirm(outputs, yes)
    reset.remove(outputs)
    return f"Removed {counted(len(outputs), 'output')}. Run the job again to remake them."


def _remove_orphans(reset: "Reset", match: Globs, location: str | None, yes: bool) -> str:
    with _finding_in():
        found = reset.orphans(location, trusts_empty=bool(match))
    found = [each for each in found if not match or any(map(match.match_with_folders, (each.output, each.item)))]
    orphans = [each for each in found if not each.is_shared]
    shared = len(found) - len(orphans)
    left = f" The results of {counted(shared, 'missing file')} stay, in packs with other files." if shared else ""
    if not orphans:
        hint = "" if match else " An empty folder may be a disk that is not mounted, so it counts only with --match."
        return f"There is no output whose inputs are gone.{left}{hint}"
    if not any(reset.job.sink.endings) and reset.job.manifest.first_format < 3:
        click.echo(
            "This job's outputs have no suffix, so files and folders of your own in OUT are listed too.", err=True
        )
    _confirm(outputs := sorted({each.output for each in orphans}), yes, "Set aside")
    reset.remove_orphans(orphans)
    return f"Set aside {counted(len(outputs), 'output')}, until `shardrun clean`.{left}"


@contextlib.contextmanager
def _finding_in() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{error}\nIf it has moved, say where it is now with --in.") from None


def _confirm(outputs: list[str], yes: bool, verb: str = "Remove") -> None:
    for output in outputs[:_SHOWN]:
        click.echo(f"  {printable(output)}", err=True)
    if len(outputs) > _SHOWN:
        click.echo(f"  and {len(outputs) - _SHOWN:,} more", err=True)
    confirm(f"{verb} {counted(len(outputs), 'output')}?", yes)
