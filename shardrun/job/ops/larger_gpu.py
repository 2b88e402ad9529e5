"""At the start of a run, retry the rows of published pieces that ran out of memory on a smaller GPU than its own."""

from collections.abc import Callable
from dataclasses import replace

from shardrun.inputs.globs import Globs
from shardrun.job.content.checks import Checks
from shardrun.job.kind import Job
from shardrun.job.protocol import layout
from shardrun.job.protocol.completion import await_outputs
from shardrun.job.protocol.failures import may_fit
from shardrun.job.protocol.selection import Filter, Selection
from shardrun.job.sinks.outputs import PieceOutputs
from shardrun.job.sinks.retry import RowRetry
from shardrun.job.sources.source import RunContext
from shardrun.storage import join, split


def retry_rows_that_may_fit(run: RunContext, chosen: Filter, gpu_gib: Callable[[], int]) -> None:
    """Only a run of the latest selection does so, and like `retry`, only while no other is at work."""
    session, storage = run.session, run.session.storage
    job = Job(storage, run.manifest, session.id)
    if not (isinstance(outputs := job.sink.outputs, PieceOutputs) and (latest := Selection.read(storage))):
        return
    if run.settings.sample or run.settings.limit or replace(latest.filter, source=chosen.source) != chosen:
        return
    notes = [note for note in outputs.notes.errors(latest.sizes) if any(may_fit(each, gpu_gib) for each in note.lines)]

    def retry() -> int:
        folders = list(outputs.survey_each(sorted({split(note.output)[0] for note in notes}), fresh=True))
        rows = RowRetry(storage, outputs, job.source.piece, folders, Globs(()), lambda line: may_fit(line, gpu_gib))
        checks.require_turn()
        if rows.notes:
            await_outputs(storage, session.id, [note.output for note in rows.notes])
        joins = [join(folder, stem) for folder, survey in folders for stem in survey.failures if stem[:5] == "join-"]
        storage.map(storage.remove, map(layout.failure_record, joins if job.cutters.split_files else ()))
        return rows.forget_errors()

    if notes and not (checks := Checks(session, run.stopped)).others_are_at_work():
        checks.share(["rows", gpu_gib()], retry)
