"""Reviews that one runner of a crowd makes for another, in a forced order."""

import errno
import threading

import pytest

from shardrun.errors import UsageError
from shardrun.inputs.root import open_root
from shardrun.job import shared_listings
from shardrun.job.protocol import layout
from shardrun.job.protocol.layout import Naming
from shardrun.job.protocol.outputs import Outputs
from shardrun.job.protocol.session import Session
from shardrun.job.shared_backlog import SharedBacklog
from shardrun.job.shared_listings import empty_scans, pack, shared_scan, turns
from shardrun.storage import open_output


@pytest.fixture
def join_crowd(tmp_path):
    sessions = []

    def join(name):
        sessions.append(session := Session(open_output(str(tmp_path)), name, 60, False, print))
        session.peers.is_crowded = True
        outputs = Outputs(session.storage, name)
        backlog = SharedBacklog(session, outputs, session.claims_on(outputs), Naming(".json"), 0.0, None, False)
        backlog.add([("", ["a", "b", "c"], ())])
        backlog.end_scan()
        return backlog, session.storage.raw

    yield join
    for session in sessions:
        session.leave()


def test_a_newcomer_takes_no_review_from_before_it_asked(join_crowd, tmp_path):
    (tmp_path / "a.json").touch()
    assert join_crowd("first")[0].done == 1
    (tmp_path / "a.json").unlink()
    assert join_crowd("second")[0].done == 0


def test_an_older_review_and_a_storage_error_do_not_win_a_held_item_again(join_crowd, monkeypatch):
    def fail(key, data):
        raise OSError(errno.EIO, "lost")

    backlog, storage = join_crowd("first")
    join_crowd("second")
    first = backlog.take(1)
    backlog.review()
    monkeypatch.setattr(storage, "create_marker", fail)
    assert sorted(claim.item for claim in first + backlog.take(9)) == ["a", "b", "c"]


def test_a_scan_from_before_the_job_was_tidied_never_passes_for_a_later_one(join_crowd):
    done, slow, early, late = (join_crowd(name)[0]._session for name in ("done", "slow", "early", "late"))

    def scans(session):
        return turns(session, threading.Event(), layout.SCANS, "in")

    def slow_scan():
        empty_scans(done)
        assert scans(early).poll("", lambda: "new") is None
        assert asking.poll("", lambda: "new") is None
        return "old"

    asking = scans(late)
    scans(done).share("", lambda: "old")
    scans(slow).share("", slow_scan)
    assert asking.share("", lambda: "new") == "new"


@pytest.mark.parametrize("group", [["../other", ["a"], []], ["", ["../a"], []], ["/etc", ["a"], []], ["", [".."], []]])
def test_a_shared_listing_cannot_lead_out_of_in(join_crowd, tmp_path, monkeypatch, group):
    backlog, _ = join_crowd("first")
    if not group[0]:
        with pytest.raises(UsageError, match="is damaged"):
            backlog._take_review(pack([{"": [[], group[1], [{}, [], [], {}], 0]}, [], {}]))
    monkeypatch.setattr(shared_listings, "pack", lambda listing: pack([[group], 0, False]))
    own = type("Scan", (list,), {"excluded": 0, "unreadable": []})([("", ["a"], [])])
    assert list(shared_scan(own, open_root(str(tmp_path)), backlog._session, threading.Event(), "")) == own


def test_an_item_that_a_larger_gpu_holds_does_not_keep_a_small_one_from_leaving(join_crowd, tmp_path):
    large, small = join_crowd("large")[0], join_crowd("small")[0]
    small._may_try = lambda too_small, gpu_gib=None: not too_small
    for claim in large.take(3):
        (tmp_path / f".{claim.output}.over15").touch()
    small.review()
    assert (small.claimable, small.blockers) == (False, set())
