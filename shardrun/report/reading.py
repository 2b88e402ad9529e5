"""Choose outputs from all over a job for the report to read. The same outputs always give the same choice."""

import itertools
import math
import random

from shardrun.job.kind import Job
from shardrun.job.protocol import layout
from shardrun.job.protocol.selection import Selection
from shardrun.job.sinks.file import MOST_SAMPLED
from shardrun.storage import join, split
from shardrun.util.spread import spread

_MOST_FOLDERS = 2000


def choose_outputs(job: Job) -> list[str]:
    """Return a shuffled share of each folder's outputs. The folders take turns, so the first few are from many."""
    if selection := Selection.read(job.storage):
        folders = spread(list(filter(layout.is_inside, selection.folders)), _MOST_FOLDERS)
        surveys = job.sink.outputs.survey_each(folders)
    else:
        surveys = job.sink.own_folders.walk(job.sink.outputs)
    listed, suffix, rng = [], job.source.naming.suffix, random.Random(0)
    for folder, survey in surveys:
        mirrors = [name for at, name in map(split, selection.mirrors) if at == folder] if selection else survey.folders
        if names := [
            name
            for name in job.sink.with_results(survey).difference(mirrors)
            if name.endswith(suffix) and name[0] != "."
        ]:
            listed.append((folder, sorted(names)))
    rng.shuffle(listed)
    share = min(1.0, MOST_SAMPLED / max(1, sum(len(names) for _, names in listed)))
    shares = [[join(at, name) for name in rng.sample(names, math.ceil(share * len(names)))] for at, names in listed]
    return [output for turn in itertools.zip_longest(*shares) for output in turn if output]
