"""When a runner saves the lines that its workers have finished, on a clock that the test moves."""

import pytest

from shardrun.errors import StorageError
from shardrun.job.sinks.checkpoint_file import encode_line
from shardrun.job.sinks.checkpoint_writer import INTERVAL, CheckpointWriter
from shardrun.job.sinks.checkpoints import Checkpoints, Tally
from shardrun.storage import open_output


def record(part):
    return encode_line(part, {"row": part, "result": part})[0]


class Runner:
    def __init__(self, out):
        self.out, self.now, self.published = out, 0.0, set()
        storage = open_output(str(out), False)
        self.checkpoints = Checkpoints(storage, "me")
        self.writer = CheckpointWriter(storage, self.checkpoints, self.published.__contains__, lambda: self.now)

    def add(self, part, output="a"):
        return self.writer.add(output, "plan", record(part), 1)

    def wait(self, seconds):
        self.now += seconds
        self.writer.tend()

    def saved(self, output="a", plan="plan"):
        return list(self.checkpoints.read(output, plan).lines)

    def files(self):
        return sorted(path.name for path in self.out.glob(".*.checkpoint*"))


@pytest.fixture
def runner(tmp_path):
    return Runner(tmp_path)


def test_a_pieces_lines_are_saved_together_once_its_oldest_has_waited_the_interval(runner):
    runner.add(0)
    runner.wait(INTERVAL - 1)
    runner.add(1), runner.add(0, "b")
    assert (runner.files(), runner.writer.unsaved("a")) == ([], record(0) + record(1))
    runner.wait(1)
    assert (runner.saved(), runner.saved("b"), runner.writer.unsaved("a")) == ([0, 1], [], b"")
    runner.wait(10 * INTERVAL)
    assert runner.files() == [".a.checkpoint1", ".b.checkpoint1"]


def test_many_bytes_are_saved_early(runner):
    runner.writer.most_unsaved = len(record(0))
    for part, saved in enumerate([[], [0, 1]]):
        runner.add(part)
        runner.wait(0)
        assert runner.saved() == saved


def test_a_quick_piece_writes_no_checkpoint(runner):
    runner.add(0)
    runner.writer.published("a")
    runner.wait(INTERVAL)
    runner.writer.close("a")
    assert runner.files() == []


def test_a_released_piece_is_saved_at_once_and_forgotten(runner):
    runner.add(0)
    runner.writer.close("a")
    assert (runner.saved(), runner.writer.plan_of("a")) == ([0], None)


def test_a_header_counts_the_whole_piece_and_publishing_removes_every_runners_checkpoints(runner):
    error = {"item": "a", "error": "no good"}
    runner.checkpoints.add("a", "plan", Tally(1), record(0), 0)
    runner.writer.resume("a", "plan", Tally(1), 1)
    runner.writer.add("a", "plan", b"", 0, (error,))
    assert runner.add(2) == Tally(2, 1, (error,))
    runner.wait(INTERVAL)
    assert (runner.saved(), runner.checkpoints.tally("a", 2)) == ([0, 2], Tally(2, 1, (error,)))
    runner.published.add("a")
    runner.writer.published("a")
    runner.wait(0)
    assert runner.files() == []


def test_the_waiting_lines_of_an_input_that_has_changed_are_dropped(runner):
    runner.add(0)
    runner.wait(INTERVAL)
    runner.add(1)
    runner.writer.resume("a", "later", Tally(), 0)
    assert (runner.writer.unsaved("a"), runner.writer.plan_of("a"), runner.add(5)) == (b"", "later", Tally(1))
    runner.wait(INTERVAL)
    assert (runner.saved(), runner.saved(plan="later")) == ([0], [5])


@pytest.mark.parametrize(("is_published", "saved"), [(False, [0, 1]), (True, [])])
def test_a_runner_that_was_taken_for_dead_replaces_nothing_and_leaves_no_litter(runner, is_published, saved):
    runner.add(0)
    runner.checkpoints.add("a", "plan", Tally(1), record(1), 0)
    if is_published:
        runner.published.add("a")
    runner.wait(INTERVAL)
    assert (runner.saved(), len(runner.files())) == (saved, len(saved))


def test_a_line_is_always_in_a_checkpoint_or_offered_to_the_next_worker(runner, monkeypatch):
    write, offered = runner.checkpoints.add, []

    def write_while_a_line_comes(*arguments):
        offered.append(runner.writer.unsaved("a"))
        runner.add(1)
        return write(*arguments)

    monkeypatch.setattr(runner.checkpoints, "add", write_while_a_line_comes)
    runner.add(0)
    runner.wait(INTERVAL)
    assert (offered, runner.saved(), runner.writer.unsaved("a")) == ([record(0)], [0], record(1))


def test_lines_that_could_not_be_written_are_kept(runner, monkeypatch):
    def refuse(*_):
        raise StorageError("The disk is full.")

    monkeypatch.setattr(runner.checkpoints, "add", refuse)
    runner.add(0)
    with pytest.raises(StorageError):
        runner.wait(INTERVAL)
    assert runner.writer.unsaved("a") == record(0)
