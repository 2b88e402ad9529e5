"""Reviews that one runner of a crowd makes for another, in a forced order."""

import errno

import pytest

from shardrun.job.protocol.layout import Naming
from shardrun.job.protocol.outputs import Outputs
from shardrun.job.protocol.session import Session
from shardrun.job.shared_backlog import SharedBacklog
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
