"""A saver's handling of one group of results, step by step and without threads."""

import errno
import os
from types import SimpleNamespace

import pytest

from shardrun.errors import StorageError
from shardrun.handler import Handler
from shardrun.inputs.root import InputRoot
from shardrun.job.protocol.claims import Claim
from shardrun.job.protocol.outputs import Outputs
from shardrun.models.spec import ModelSpec
from shardrun.models.traits import traits_of
from shardrun.storage import RetryingStorage, mounts, posix, retrying
from shardrun.worker import queues
from shardrun.worker.activity import ActivityBoard
from shardrun.worker.batch_size import Sizes
from shardrun.worker.messages import Ticket, WorkerConfig
from shardrun.worker.saver import Saver
from shardrun.worker.work.base import Context, Entry
from shardrun.worker.work.file import FileWork


class Saving:
    def __init__(self, folder):
        self.out, self.reported = folder / "out", []
        self.out.mkdir()
        self.raw = posix.PosixStorage(str(self.out))
        storage, config = RetryingStorage(self.raw), WorkerConfig("me", "in", "out", ModelSpec("object"))
        traits = traits_of(handler := Handler(), config.model)
        self.context = Context(config, handler, traits, InputRoot(self.raw), storage, Outputs(storage, "me"))

    def outcomes(self, entries, outcomes):
        self.reported += [outcome.ticket for outcome in outcomes]

    def failed(self, entries, stage, error):
        raise error

    def save(self, count):
        works = [FileWork(self.context, Ticket(at, Claim(str(at), str(at)))) for at in range(count)]
        read = SimpleNamespace(reading=SimpleNamespace(content=lambda: ("1", "a")), forget=lambda: None)
        entries = [Entry(work, work.ticket.claim.item, read, value=[1]) for work in works]
        Saver(self.context, ActivityBoard(), self.outcomes, self.failed).save(entries)

    def published(self):
        return sorted(int(path.name) for path in self.out.iterdir() if path.is_file())

    def before(self, step, action):
        real = getattr(self.raw, step)
        setattr(self.raw, step, lambda *arguments: action() or real(*arguments))


@pytest.fixture
def now(monkeypatch):
    clock = [1.0]
    for module in ("saver", "queues"):
        monkeypatch.setattr(f"shardrun.worker.{module}.time", SimpleNamespace(monotonic=lambda: clock[0]))
    return clock


@pytest.fixture
def make_saver(tmp_path, monkeypatch, now):
    def make(filesystem="ext4"):
        monkeypatch.setattr(mounts, "filesystem_of", lambda path: filesystem)
        return Saving(tmp_path)

    monkeypatch.setattr(retrying, "_PAUSES", ())
    return make


def test_results_that_fitted_are_published_when_the_disk_fills(make_saver):
    saver, room = make_saver(), [None] * 3

    def fill():
        if not room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        room.pop()

    saver.before("start_draft", fill)
    with pytest.raises(StorageError):
        saver.save(5)
    assert saver.published() == saver.reported == [0, 1, 2]


@pytest.mark.parametrize("step", ["start_draft", "flush_draft"])
def test_a_group_that_turns_out_slow_is_published_and_reported_as_it_goes(make_saver, now, step):
    saver, seen = make_saver(), []

    def take_a_second():
        seen.append((len(saver.published()), len(saver.reported)))
        now[0] += 1

    saver.before(step, take_a_second)
    saver.save(3)
    assert seen == [(0, 0), (1, 1), (2, 2)]
    assert saver.published() == saver.reported == [0, 1, 2]


def test_on_a_network_a_draft_is_opened_once_and_flushed(make_saver, monkeypatch):
    saver, calls = make_saver("nfs4"), []
    saver.raw.draft_path(".shardrun/tmp/me/any")
    for name in ("open", "fsync", "link"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *given, name=name, real=real: calls.append(name) or real(*given))
    saver.save(1)
    assert calls == ["open", "fsync", "link"]


@pytest.mark.parametrize(("seconds", "wakings"), [(0.001, 0), (60, 1)])
def test_only_the_results_of_quick_calls_are_left_to_gather(now, seconds, wakings):
    waiting, woken = queues.Queues(Sizes(1, None), True, lambda *_: None), []
    waiting._to_save = SimpleNamespace(notify=lambda: woken.append(True))
    waiting.loaded(0, [Entry(None, str(at)) for at in range(5)])
    batch = waiting.next_batch()
    now[0] += seconds
    waiting.predicted(batch)
    assert len(woken) == wakings
