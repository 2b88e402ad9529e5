"""The promises for pieces, over many seeded schedules. `PieceSchedule(SEED).play()` repeats one."""

from collections import Counter

import pytest

from shardrun.job.protocol import layout
from shardrun.job.protocol.outputs import Outputs
from shardrun.job.sinks.checkpoint_writer import CheckpointWriter
from shardrun.job.sinks.checkpoints import Checkpoints
from shardrun.job.sinks.outputs import PieceOutputs
from shardrun.job.sinks.retry import RowRetry
from tests.simulation.memory import Weather
from tests.simulation.pieces import PieceSchedule
from tests.simulation.world import Broken, play_for


def play(seeds):
    seen = Counter()
    for seed in seeds:
        try:
            seen += PieceSchedule(seed).play().seen
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    return seen


def test_the_promises_hold_whatever_the_order():
    seen = play(range(80))
    assert all(seen[what] > 6 for what in ("resumed", "retry", "retry killed")), f"too gentle: {seen}"


@pytest.mark.slow
def test_the_promises_hold_over_many_more_schedules():
    play(range(80, 880))


def replacing(self, output, plan, tally, records, after):
    key, header = layout.checkpoint(output, 1), b'{"plan": "%b"}\n' % plan.encode()
    self._storage.put(layout.draft(self._runner, output), key, header + records, replace=True)
    return 1


def removing_first(self, note):
    self._storage.remove(note.file)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "method", "sabotaged", "promise"),
    [
        (CheckpointWriter, "tend", lambda self: None, "saved"),
        (PieceOutputs, "vacate", Outputs.vacate, "saved"),
        (Checkpoints, "add", replacing, "saved"),
        (RowRetry, "_take_back", removing_first, "saved"),
        (PieceOutputs, "sweep", Outputs.sweep, "tidy"),
    ],
)
def test_a_sabotaged_protocol_is_caught(monkeypatch, owner, method, sabotaged, promise):
    monkeypatch.setattr(owner, method, sabotaged)
    with pytest.raises(Broken, match=f"^{promise}: "):
        for seed in range(3000):
            play_for(promise, PieceSchedule(seed).play)


def test_sweeping_the_checkpoint_that_retry_has_just_written_is_caught(monkeypatch):
    """Its race needs bad rows, and a run that starts while `retry` takes their piece back."""
    monkeypatch.setattr(Checkpoints, "are_void", lambda *_: True)
    with pytest.raises(Broken, match=r"^saved: "):
        for seed in range(3000):
            schedule = PieceSchedule(seed)
            schedule.weather, schedule.row_time, schedule.bad_rows = Weather(), 0.1, 0.3
            schedule.play([None])
