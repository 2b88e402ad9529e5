import errno
import subprocess
import sys
import threading

import pytest

from shardrun.job.protocol import layout
from shardrun.job.protocol.completion import Completion
from shardrun.job.protocol.drafts import clear_void_drafts
from shardrun.job.protocol.failures import Failure
from shardrun.job.protocol.selection import Filter, Selection


def lose_the_reply(runner, method, meanwhile=lambda: None):
    real = getattr(runner.raw, method)

    def call(*arguments):
        setattr(runner.raw, method, real)
        real(*arguments)
        meanwhile()
        raise OSError(errno.EIO, "no reply")

    setattr(runner.raw, method, call)


def test_an_item_has_one_holder_until_it_is_released(protocol):
    first, second = protocol.runner(), protocol.runner()
    held = first.claim("a")
    assert second.claim("a") is None
    assert second.take_over("a") is None
    first.claims.release(held)
    assert second.claim("a")


def test_an_item_settled_just_before_the_claim_is_not_computed_again(protocol):
    quick, late = protocol.runner(), protocol.runner()
    late.before("create_marker", ".a.json.claim", lambda: quick.publish(quick.claim("a")))
    assert late.claim("a") is None
    late.before("create_marker", ".b.json.claim", lambda: quick.claims.fail(quick.claim("b"), Failure("b", "bad")))
    assert late.claim("b") is None
    assert protocol.files() == [".b.json.failed", "a.json"]


def test_late_owner_cannot_replace_a_finished_output(protocol):
    frozen, rescuer = protocol.runner(), protocol.runner()
    held = frozen.claim("a")
    assert rescuer.take_over("a") is None
    protocol.now += 60
    assert rescuer.publish(rescuer.take_over("a"), b"first")
    assert not frozen.publish(held, b"late")
    assert (protocol.output("a"), protocol.files()) == (b"first", ["a.json"])


def test_of_two_takers_one_wins(protocol):
    dead, first, second = protocol.runner(), protocol.runner(), protocol.runner()
    dead.claim("a")
    dead.die()
    second.before("create_marker", ".a.json.claim2", lambda: first.take_over("a"))
    assert second.take_over("a") is None
    assert first.claims.held["a.json"].number == 2


def test_an_item_that_changed_hands_while_its_owner_was_judged_is_not_taken(protocol):
    leaver, heir, judge = protocol.runner(), protocol.runner(), protocol.runner()
    leaver.claim("a")
    judge.before("read", layout.heartbeat(leaver.name), lambda: (leaver.end(), heir.claim("a")))
    assert judge.take_over("a") is None
    assert protocol.files() == [".a.json.claim"]


def test_a_taker_backs_off_if_the_owner_woke_and_passed_the_item_on(protocol):
    frozen, heir, judge = protocol.runner(), protocol.runner(), protocol.runner()
    frozen.claim("a")
    judge.take_over("a")
    protocol.now += 60
    judge.before("create_marker", ".a.json.claim2", lambda: (frozen.end(), heir.claim("a")))
    assert judge.take_over("a") is None
    assert protocol.files() == [".a.json.claim"]


@pytest.mark.parametrize("item", ["a", "é" * 124])
def test_dead_owners_placeholders_stay_until_there_is_an_output(protocol, item):
    for number in (1, 2):
        runner = protocol.runner()
        assert runner.take_over(item).number == number
        runner.die()
    last = protocol.runner()
    last.claims.release(last.take_over(item))
    assert len(protocol.files()) == 2
    last.publish(last.take_over(item))
    assert protocol.files() == [f"{item}.json"]


def test_a_placeholder_that_names_no_one_is_kept_while_its_maker_may_live(protocol):
    maker, judge = protocol.runner(), protocol.runner()
    (protocol.path / ".a.json.claim").touch()
    for _ in range(2):
        assert judge.take_over("a") is None
        protocol.now += 30
        maker.heartbeat.beat()
    assert judge.take_over("a").number == 2


def test_a_placeholder_that_names_no_one_is_taken_at_once_if_no_one_else_lives(protocol):
    maker, judge = protocol.runner(), protocol.runner()
    (protocol.path / ".a.json.claim").touch()
    maker.die()
    assert judge.take_over("a") or judge.take_over("a")


def test_a_claim_whose_reply_was_lost_is_still_won(protocol):
    runner = protocol.runner()
    lose_the_reply(runner, "create_marker")
    assert runner.claim("a")


def test_a_release_whose_reply_was_lost_spares_the_next_owner(protocol):
    leaver, heir = protocol.runner(), protocol.runner()
    held = leaver.claim("a")
    lose_the_reply(leaver, "remove", lambda: heir.claim("a"))
    leaver.claims.release(held)
    assert (protocol.path / ".a.json.claim").read_text() == f"{heir.name}\n"


def test_two_threads_that_release_one_claim_spare_the_next_owner(protocol):
    leaver, heir = protocol.runner(), protocol.runner()
    held = leaver.claim("a")
    stopping = threading.Thread(target=leaver.claims.release_all)

    def stop_meanwhile():
        stopping.start()
        stopping.join(0.3)
        heir.claim("a")

    leaver.before("remove", ".a.json.claim", stop_meanwhile)
    leaver.claims.release(held)
    stopping.join()
    assert protocol.files() == [".a.json.claim"] * len(heir.claims.held)


def test_a_released_item_that_another_runner_finished_is_not_computed_again(protocol):
    returning, other = protocol.runner(), protocol.runner()
    real, lookups = returning.raw.exists, {}
    returning.raw.exists = lambda key: lookups.setdefault(key, real(key))  # as NFS remembers "no such file"
    returning.raw.refresh = lambda folder: lookups.clear()
    returning.claims.release(returning.claim("a"))
    other.publish(other.claim("a"))
    assert returning.claim("a") is None
    assert protocol.files() == ["a.json"]


def test_nothing_is_claimed_after_everything_was_released(protocol):
    runner = protocol.runner()
    runner.claim("a")
    runner.claims.release_all()
    assert runner.claim("b") is None
    assert protocol.files() == []


def test_a_late_failure_leaves_no_record_beside_an_output(protocol):
    frozen, rescuer = protocol.runner(), protocol.runner()
    held = frozen.claim("a")
    frozen.die()

    def finish_the_job():
        rescuer.publish(rescuer.take_over("a"))
        clear_void_drafts(rescuer.storage, rescuer.outputs, rescuer.name, [""])

    frozen.before("publish", ".a.json.failed", finish_the_job)
    frozen.claims.fail(held, Failure("a", "bad"))
    assert protocol.files() == ["a.json"]


def test_only_drafts_of_items_with_outputs_are_cleared(protocol):
    frozen, rescuer = protocol.runner(), protocol.runner()
    void, wanted = frozen.draft(frozen.claim("a"), b"late"), frozen.draft(frozen.claim("b"), b"needed")
    frozen.die()
    rescuer.publish(rescuer.take_over("a"), b"first")
    clear_void_drafts(rescuer.storage, rescuer.outputs, rescuer.name, [""])
    assert not (protocol.path / void).exists()
    assert not frozen.outputs.publish(void, "a.json", 1)
    assert frozen.outputs.publish(wanted, "b.json", 1)
    assert (protocol.output("a"), protocol.output("b")) == (b"first", b"needed")


def test_two_runners_can_finalise_at_once(protocol):
    first, second = protocol.runner(), protocol.runner()

    def clear():
        clear_void_drafts(second.storage, second.outputs, second.name, [""])
        assert protocol.files(f"{layout.DRAFTS}/{first.name}") == []

    Selection(total=3).write(second.storage, second.name)
    first.before("publish", layout.COMPLETE, clear)
    Completion(first.storage, first.peers, first.name, Filter()).finish(Selection(total=3), [], first.outputs)
    assert (protocol.path / layout.COMPLETE).read_text() == "3\n"


def test_forked_workers_of_one_runner_never_share_a_draft():
    code = "import os; from shardrun.job.protocol import layout; os.fork(); print(layout.draft('r', 'k') + ' ')"
    assert len(set(subprocess.check_output([sys.executable, "-c", code]).split())) == 2
