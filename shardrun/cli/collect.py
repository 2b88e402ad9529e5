"""`shardrun collect`."""

from pathlib import Path

import click

from shardrun.cli.options import local_file
from shardrun.errors import UsageError, printable
from shardrun.util.humanize import counted


@click.command()
@click.argument("out", type=click.Path(readable=False))
@click.argument("file", type=click.Path(readable=False), callback=local_file)
@click.option("--flat", is_flag=True, help="A column for each key of a result, and a row for each dict in its list.")
@click.option(
    "--top", type=click.IntRange(1), metavar="N", help="With --flat, only N of each such list: the best, by score."
)
@click.option("--partial", is_flag=True, help="Take the results so far, although the job is not finished.")
@click.option("--with-input", is_flag=True, help="Begin each record with every column of its row in the input table.")
@click.option("--prefix", default="", metavar="TEXT", help="With --with-input, put this before the results' names.")
@click.option("--openai", is_flag=True, help="For a job that ran an OpenAI batch file: write that API's output format.")
def collect(
    out: str, file: Path, flat: bool, top: int | None, partial: bool, with_input: bool, prefix: str, openai: bool
) -> None:
    """Gather all results in one .jsonl, .csv or .parquet FILE."""
    from shardrun.formats.export import write_records
    from shardrun.formats.openai_batch import batch_lines
    from shardrun.job.ops.collect import Collector
    from shardrun.job.ops.overwrite_guard import refuse_if_taken

    if openai and (flat or with_input):
        other = "--flat" if flat else "--with-input"
        raise UsageError(f"{other} does not go with --openai, which has a format of its own.")
    if openai and file.suffix.lower() != ".jsonl":
        raise UsageError("--openai writes JSON Lines, so end the file's name in .jsonl.")
    collector = Collector(out, with_input, prefix, as_json=True)
    refuse_if_taken(file, job := collector.job)
    if openai and not (job.manifest.is_llm and job.unit == "row" and "-o prompt" not in job.manifest.model):
        raise UsageError("--openai is for a job that ran a batch file: --model llm:NAME with --split, and no prompt.")
    records = collector.records(partial, flat, top, file.parent)
    types, beside = (given.types, given.beside) if (given := collector.input) else (job.source.kept_types, None)
    count = write_records(batch_lines(records) if openai else records, file, types, flat, beside)
    note = f' {counted(collector.failed, job.unit)} failed: see "{prefix}error".' if collector.failed else ""
    click.echo(f"Wrote {counted(count, 'record')} to {printable(str(file))}.{note}", err=True)
