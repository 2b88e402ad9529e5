"""What the page shows of a job's results: their labels, the least sure, and a few beside their inputs."""

from dataclasses import dataclass

from shardrun.errors import ShardrunError
from shardrun.inputs.root import open_root
from shardrun.job.kind import Job
from shardrun.job.sinks.part_files import file_in
from shardrun.job.sinks.sink import Found
from shardrun.job.sources.listings import input_locations
from shardrun.report.given import Inputs
from shardrun.report.labels import Chart, summarise
from shardrun.report.reading import choose_outputs
from shardrun.report.views import View, Viewer, of_value
from shardrun.storage import Storage
from shardrun.util.logs import log

_EXAMPLES = 12
_PARTS_APART = 50
"""Neighbouring frames look alike, so parts are taken from further apart than rows are."""


@dataclass(frozen=True)
class ShownResult:
    name: str
    given: View | None
    result: View


@dataclass(frozen=True)
class ShownResults:
    read: int
    """How many the charts and the least sure are taken from."""
    charts: list[Chart]
    least_sure: list[ShownResult]
    samples: list[ShownResult]


def find_input(job: Job, moved_to: str | None) -> Storage | None:
    if moved_to is not None:
        return open_root(moved_to).storage
    cause = ""
    for location in input_locations(job.storage, job.manifest):
        try:
            return open_root(location).storage
        except ShardrunError as error:
            cause = cause or str(error).partition("\n")[0]
    log.warning("%s Results are shown alone; if IN has moved, say where with --in.", cause)
    return None


def show_results(job: Job, root: Storage | None) -> ShownResults:
    storage, outputs, inputs = job.storage, choose_outputs(job), Inputs(job, root)
    overview = summarise(job.sink.sample(outputs))
    masks = job.manifest.model.get("task", {}).get("text") == "segment" or None

    def show(found: Found) -> ShownResult:
        line, name = found.line or {}, inputs.name_of(found)
        if "error" in line:
            return ShownResult(name, inputs.view(found, ()), View(error=str(line["error"])[:600]))
        file = (file_in(line) or "") if line else found.output
        result = Viewer(masks=masks).stored(storage.raw, file) if file else of_value(line["result"])
        given = inputs.view(found, result.predictions)
        if result.legend and given and given.picture:
            result = Viewer(given.picture, masks).stored(storage.raw, file)
        return ShownResult(name, given, result)

    unsure = {(found.output, found.at) for found in overview.least_sure}
    examples = job.sink.examples(outputs, _EXAMPLES, _PARTS_APART if job.cutters.splitting else 1)
    others = [found for found in examples if (found.output, found.at) not in unsure]
    others.sort(key=lambda found: "error" not in (found.line or ()))
    return ShownResults(overview.read, overview.charts, list(map(show, overview.least_sure)), list(map(show, others)))
