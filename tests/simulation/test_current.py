"""The promise that outputs are current, over many seeded schedules. `FileSchedule(SEED).play()` repeats one."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from shardrun.inputs.content import result_digest
from shardrun.job.content import file_check
from shardrun.job.content.adoption import Adoption, Age
from shardrun.job.content.file_check import FileCheck
from shardrun.job.content.file_reuse import FileReuse
from shardrun.job.content.piece_check import PieceCheck
from shardrun.job.content.records import Records
from shardrun.job.content.seeding import Seeding
from shardrun.job.content.vouching import Vouching
from shardrun.job.sinks import file as file_sink
from shardrun.job.sinks import outputs as piece_outputs
from shardrun.job.sources import files
from shardrun.job.sources.planner import PiecePlanner
from tests.simulation.checking_runner import MOMENTS, PUBLISHING, RESTORING, SETTING_ASIDE
from tests.simulation.current import FileSchedule, TableSchedule
from tests.simulation.world import Broken, play_for


def play(kind, seeds, how=FileSchedule.play):
    seen = Counter()
    for seed in seeds:
        try:
            seen += how(kind(seed)).seen
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    return seen


@pytest.mark.parametrize("kind", [FileSchedule, TableSchedule])
def test_outputs_end_up_current_whatever_the_order(kind):
    seen = play(kind, range(30))
    fates = [sum(seen[fate, moment] for moment in MOMENTS) for fate in ("kill", "freeze")]
    assert all([seen["reused"], seen["claimed again"], *fates]), f"too gentle: {seen}"


@pytest.mark.slow
@pytest.mark.parametrize("kind", [FileSchedule, TableSchedule])
def test_outputs_end_up_current_over_many_more_schedules(kind):
    seen = play(kind, range(30, 230))
    assert all(seen["kill", moment] + seen["freeze", moment] > 2 for moment in MOMENTS), f"too gentle: {seen}"


@pytest.mark.parametrize("kind", [FileSchedule, TableSchedule])
def test_outputs_end_up_current_when_runners_share_their_reviews(monkeypatch, kind):
    monkeypatch.setattr(kind, "is_crowded", True)
    assert play(kind, range(5))["reused"]


@pytest.mark.slow
@pytest.mark.parametrize("fate", ["kill", "freeze"])
@pytest.mark.parametrize(
    ("kind", "moment", "change"),
    [
        (FileSchedule, SETTING_ASIDE, "edit"),
        (FileSchedule, RESTORING, "swap"),
        (FileSchedule, PUBLISHING, "switch_folder"),
        (TableSchedule, SETTING_ASIDE, "edit"),
        (TableSchedule, RESTORING, "shuffle"),
    ],
)
def test_a_change_can_be_undone_whatever_befell_the_run_after_it(kind, moment, change, fate):
    seen = play(kind, range(30), lambda schedule: schedule.play_round_trip(fate, moment, change))
    assert seen[fate, moment], f"too gentle: {seen}"


@pytest.mark.parametrize("kind", [FileSchedule, TableSchedule])
def test_a_seed_repeats_its_schedule(kind):
    for seed in range(2):
        first, second = kind(seed).play(), kind(seed).play()
        assert (first.world.now, first.chance.getstate()) == (second.world.now, second.chance.getstate())


def no_blank_record(patch):
    add = Records.add
    patch.setattr(Records, "add", lambda self, records: add(self, (each for each in records if each.result)))


def any_record_vouching(patch):
    def vouching(records, usable):
        facts = list(dict.fromkeys(record._replace(after=0) for record in records))
        counts = Counter(fact.output for fact in facts)
        batch = list(zip(*(fact._replace(after=counts[fact.output] - 1) for fact in facts), strict=True))
        return Vouching(SimpleNamespace(batches=lambda: [batch] if batch else []), usable)

    patch.setattr(file_check, "Vouching", vouching)


def deleting_outputs(patch):
    patch.setattr(file_sink, "set_aside", lambda storage, output, file, *_: storage.remove(file))


def no_end_check(patch):
    patch.setattr(files._FilePlanner, "is_current", lambda self: True)


def adopting_by_the_outputs_time(patch):
    def age(self, item, written):
        return Age.CURRENT if self.changed_at(item) < written.changed else Age.DOUBTFUL

    patch.setattr(Adoption, "age", age)


def trusting_records_of_other_results(patch):
    def age(self, adoption, output, item, history, usable):
        result = self._storage.retry(result_digest, self._storage.raw, output)
        history = [each._replace(result=each.result and result) for each in history]
        return real(self, adoption, output, item, history, usable)

    real = FileCheck._age
    patch.setattr(FileCheck, "_age", age)


def restoring_whatever_is_there(patch):
    def copy_to_draft(source, key, result, storage, draft):
        if data := source.read(key):
            storage.retry(storage.raw.write_draft, draft, data)
        return bool(data)

    patch.setattr(file_sink, "copy_to_draft", copy_to_draft)


def never_restoring(patch):
    patch.setattr(FileReuse, "restore", lambda self, wanted: ())


def deleting_pieces(patch):
    patch.setattr(piece_outputs, "set_aside", lambda storage, output, file: storage.remove(file))


def no_end_check_of_pieces(patch):
    patch.setattr(PiecePlanner, "is_current", lambda self: True)


def trusting_pieces_of_other_plans(patch):
    real = PieceCheck._keys_of

    def keys_of(self, output, plan):
        return [name._replace(plan=plan) if plan else name for name in real(self, output, plan)]

    patch.setattr(PieceCheck, "_keys_of", keys_of)


def one_id_for_every_plan(patch):
    real = PiecePlanner._revise

    def revise(self, coverage):
        revised, anew = real(self, coverage)
        return revised, {place: replace(entry, id=self._plans.entries[place].id) for place, entry in anew.items()}

    patch.setattr(PiecePlanner, "_revise", revise)


def never_seeding(patch):
    patch.setattr(Seeding, "seed", lambda *_: 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sabotage", "promise", "aim"),
    [
        (FileSchedule, any_record_vouching, "current", ([None], None, ["switch_folder"])),
        (FileSchedule, deleting_outputs, "kept", ()),
        (FileSchedule, no_end_check, "current", (["freeze"], [PUBLISHING], ["edit"])),
        (FileSchedule, adopting_by_the_outputs_time, "current", (["freeze"], [PUBLISHING], ["edit"])),
        (FileSchedule, trusting_records_of_other_results, "current", ()),
        (FileSchedule, never_restoring, "once", ()),
        (TableSchedule, deleting_pieces, "kept", ()),
        (TableSchedule, no_end_check_of_pieces, "current", (["freeze"], [PUBLISHING], ["edit"])),
        (TableSchedule, trusting_pieces_of_other_plans, "current", (["freeze"], [PUBLISHING], ["edit"])),
        (TableSchedule, one_id_for_every_plan, "current", (["freeze"], [PUBLISHING], ["edit"])),
        (TableSchedule, never_seeding, "once", ()),
    ],
)
def test_a_sabotaged_check_is_caught(monkeypatch, kind, sabotage, promise, aim):
    """A rare race is aimed at, with the fates, the moments and the changes that it needs."""
    sabotage(monkeypatch)
    with pytest.raises(Broken, match=f"^{promise}: "):
        for seed in range(1000):
            play_for(promise, kind(seed).play, *aim)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sabotage", "trip"),
    [
        (no_blank_record, ("kill", PUBLISHING, "switch_folder")),
        (restoring_whatever_is_there, ("freeze", SETTING_ASIDE, "edit")),
    ],
)
def test_a_sabotage_that_shows_only_after_an_undone_change_is_caught(monkeypatch, sabotage, trip):
    sabotage(monkeypatch)
    with pytest.raises(Broken, match=r"^current: "):
        for seed in range(1000):
            play_for("current", FileSchedule(seed).play_round_trip, *trip)
