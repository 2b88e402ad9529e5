"""`make bench`, or `python -m benchmarks --help`."""

import compileall
import tempfile
from pathlib import Path

import click

from benchmarks import published, show, speech
from benchmarks.bench import ROOT, Bench
from benchmarks.changes import changed_table, keys_of_photos
from benchmarks.contests import CONTESTS
from benchmarks.limits import LIMITS
from benchmarks.llm import llm_contest, llm_limits, shared_rate
from benchmarks.mapping import unchanged_call
from benchmarks.parts import joins_and_files, shared_film
from benchmarks.rows import flat_rows, free_rows
from benchmarks.scale import thousand_runners

ALL_CONTESTS = CONTESTS | {"llm": llm_contest} | published.CONTESTS | speech.CONTESTS
FIGURES = LIMITS | {"rows": free_rows, "flat": flat_rows, "engine": llm_limits, "long": published.long_files}
FIGURES |= {"changed": changed_table, "keys": keys_of_photos, "film": shared_film, "joins": joins_and_files}
FIGURES |= {"recording": speech.long_recording, "map": unchanged_call, "rate": shared_rate, "scale": thousand_runners}


@click.command()
@click.option("--photos", type=click.Path(exists=True, file_okay=False, path_type=Path), help="A folder of JPEGs.")
@click.option("--only", multiple=True, type=click.Choice([*ALL_CONTESTS, *FIGURES]), help="Run just these.")
@click.option("--repeats", default=3, type=click.IntRange(1), help="Runs of each; the median counts.")
@click.option("--scale", default=1.0, type=click.FloatRange(0, min_open=True), help="Multiplies the counts of items.")
@click.option(
    "--scratch",
    type=click.Path(exists=True, file_okay=False),
    help="The disk to work on. It takes 10 GB and 3 million inodes.",
)
@click.option("--chart", default="bench.svg", type=click.Path(path_type=Path), show_default=True)
@click.option("--baseline", default="d2d7a24", show_default=True, help="The git revision that `rows` compares with.")
def main(
    photos: Path | None,
    only: tuple[str, ...],
    repeats: int,
    scale: float,
    scratch: str | None,
    chart: Path,
    baseline: str,
) -> None:
    """Time shardrun against its peers and its own targets."""
    for package in ("shardrun", "benchmarks"):  # as pip has done for the peers' libraries
        compileall.compile_dir(ROOT / package, quiet=1)
    with tempfile.TemporaryDirectory(prefix="shardrun-bench-", dir=scratch) as folder:
        bench = Bench(Path(folder).absolute(), repeats, scale, photos, baseline)
        click.echo(f"{bench.cores} cores, {len(bench.gpus)} GPUs, {repeats} runs each\n")
        if contests := [hold(bench) for name, hold in ALL_CONTESTS.items() if name in only or not only]:
            chart.write_text(show.chart(contests))
            click.echo("\n".join(show.contest_table(contests)) + f" The chart is {chart}.\n")
        if figures := [each for name, take in FIGURES.items() if name in only or not only for each in take(bench)]:
            click.echo("\n".join(show.limit_table(figures)))


main()
