"""`shardrun collect`."""

from pathlib import Path

import click

from shardrun.cli.options import local_file
from shardrun.errors import UsageError, printable


@click.command()
@click.argument("out", type=click.Path(readable=False))
@click.argument("file", type=click.Path(readable=False), callback=local_file)
@click.option("--partial", is_flag=True, help="Take what there is, although the job is not finished.")
@click.option("--openai", is_flag=True, help="For a job that ran an OpenAI batch file: write that API's output format.")
def collect(out: str, file: Path, partial: bool, openai: bool) -> None:
    """Gather all results in one .jsonl, .csv or .parquet FILE."""
    from shardrun.console import messages
    from shardrun.formats.export import write_records
    from shardrun.formats.openai_batch import batch_lines
    from shardrun.job.ops.input_guard import refuse_if_input
    from shardrun.job.ops.results import kept_types, read_results
    from shardrun.job.ops.status import read_status
    from shardrun.job.protocol.manifest import Manifest
    from shardrun.storage import open_output
    from shardrun.util.humanize import counted

    if openai and file.suffix.lower() != ".jsonl":
        raise UsageError("--openai writes JSON Lines, so end the file's name in .jsonl.")
    storage = open_output(out)
    manifest = Manifest.require(storage)
    refuse_if_input(file, storage, manifest)
    if openai and not (manifest.is_llm and manifest.unit == "row" and "-o prompt" not in manifest.model):
        raise UsageError("--openai is for a job that ran a batch file: --model llm:NAME with --split, and no prompt.")
    now = read_status(storage)
    if not partial and not now["complete"]:
        measure, unit = (now["rows"], now["unit"]) if now["rows"] and now["rows"]["total"] else (now, "item")
        settled, total = measure["done"] + measure["failed"], measure["total"]
        counts = f": {settled:,} of {counted(total, unit)} are done or have failed" if settled < total else ""
        lines = [f"The job is not finished{counts}.", *now["unfinished_runs"][:3]]
        raise UsageError("\n".join([*lines, "Run it to its end, or take what there is with --partial."]))
    with messages():
        records = read_results(storage, manifest)
        count = write_records(batch_lines(records) if openai else records, file, lambda: kept_types(storage))
    errors = (now["rows"] or now)["failed"]
    note = f" Some hold an error in place of a result ({errors:,} failed)." if errors else ""
    click.echo(f"Wrote {counted(count, 'record')} to {printable(str(file))}.{note}", err=True)
