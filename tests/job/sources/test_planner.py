"""What the planners of tables and of packs share: plans in OUT, which several runs may want to add at once."""

import json
import shutil
import threading

import pytest

from shardrun.errors import UnfinishedError, UsageError
from shardrun.inputs import tables
from shardrun.job.protocol import layout
from shardrun.job.protocol.session import Session
from shardrun.job.sources.plans import Plans

PIECE = "t.txt/part-00000"


def while_planning(monkeypatch, happen):
    """Let something happen once, when a planner holds the claim on the next plan and is about to read a table."""
    plan_table = tables.plan_table

    def interrupted(*given):
        monkeypatch.setattr(tables, "plan_table", plan_table)
        happen()
        return plan_table(*given)

    monkeypatch.setattr(tables, "plan_table", interrupted)


@pytest.mark.parametrize("option", ["pack", "split"])
def test_pieces_that_were_copied_without_their_plan_are_refused(folders, option):
    folders.write("b.txt", "1\n")
    folders.leave(min(folders.contents(**{option: 1})), "output")
    shutil.rmtree(folders.out / layout.HOME)
    folders.write("a.txt", "0\n")
    with pytest.raises(UsageError, match=r"-00000\.jsonl, but not the plan"):
        folders.contents(**{option: 1})
    assert folders.plans() == 0


@pytest.mark.parametrize(("name", "option"), [("loop.csv", "split"), ("loop.tar", "pack")])
def test_a_table_or_archive_that_cannot_be_looked_at_is_refused_by_name(folders, name, option):
    (folders.inp / name).symlink_to(name)
    with pytest.raises(UsageError, match=f"Cannot read {name}"):
        folders.contents(**{option: 5})


@pytest.mark.parametrize(
    "damage",
    [lambda text: text[:-9], lambda text: "{}", lambda text: json.dumps(json.loads(text) | {"folder": "../t"})],
    ids=["cut off", "empty entry", "leads out"],
)
def test_a_damaged_plan_is_refused_by_name(folders, damage):
    folders.write("t.txt", "a\n")
    folders.contents(split=2)
    plan = folders.out / layout.PLANS / "00000"
    plan.write_text(damage(plan.read_text()))
    with pytest.raises(UsageError, match="plans/00000 is damaged"):
        folders.contents(split=2)


def test_a_planner_waits_for_the_one_at_work_and_adds_only_what_that_left_out(folders, monkeypatch):
    folders.write("t.txt", "a\n")
    folders.write("u.txt", "b\n")
    first, second = folders.start(split=2, exclude=["u.txt"]), folders.start(split=2)
    is_waiting, is_planned, found = threading.Event(), threading.Event(), []
    second.context.stopped.wait = lambda seconds: is_waiting.set() or not is_planned.wait(60)
    waiter = threading.Thread(target=lambda: found.extend(second.plan()))
    while_planning(monkeypatch, lambda: (waiter.start(), is_waiting.wait(60)))
    assert first.plan() == [PIECE]
    is_planned.set()
    waiter.join()
    assert (is_waiting.is_set(), found, folders.plans()) == (True, [PIECE, "u.txt/part-00000"], 2)
    assert second.planner.piece_of(PIECE).plan == first.planner.piece_of(PIECE).plan


def test_a_planner_that_waits_gives_up_when_its_run_is_stopped(folders, monkeypatch):
    folders.write("t.txt", "a\n")
    second, found = folders.start(split=2), []
    second.context.stopped.set()

    def give_up():
        with pytest.raises(UnfinishedError) as stopped:
            second.plan()
        found.append(stopped)

    while_planning(monkeypatch, give_up)
    assert (folders.start(split=2).plan(), len(found)) == ([PIECE], 1)


@pytest.mark.parametrize("traces", [(), ("output",)])
def test_a_planner_that_was_taken_for_dead_goes_by_the_plan_of_its_successor(folders, monkeypatch, traces):
    folders.write("t.txt", "a\n")
    first, second = folders.start(split=2), folders.start(split=2)

    def take_over():
        first.session.leave()
        second.plan()
        folders.leave(PIECE, *traces)

    while_planning(monkeypatch, take_over)
    assert (first.plan(), folders.plans()) == ([PIECE], 1)
    assert first.planner.piece_of(PIECE).plan == second.planner.piece_of(PIECE).plan


def test_a_piece_may_be_published_after_its_table_has_grown_but_not_after_it_was_planned_again(folders):
    folders.write("t.txt", "a\n")
    (run := folders.start(split=2)).plan()
    plans, piece = Plans(run.session.storage), run.planner.piece_of(PIECE)
    folders.append("t.txt", "b\n")
    folders.contents(split=2)
    plans.require_current(piece)
    folders.write("t.txt", "x\n")
    folders.contents(split=2)
    with pytest.raises(UsageError, match=r"planned t\.txt again"):
        plans.require_current(piece)


def test_a_run_that_follows_holds_no_more_after_each_scan(folders, monkeypatch):
    folders.write("t.txt", "a\n")
    (run := folders.start(split=2)).plan()
    monkeypatch.setattr(Session, "claims_on", None)  # the session keeps each of these for good
    folders.write("u.txt", "b\n")
    assert run.plan() == [PIECE, "u.txt/part-00000"]
