"""From heartbeats to the figures that the charts draw."""

import pytest

from shardrun.job.protocol.heartbeat import Beat
from shardrun.job.protocol.runners import RunnerStatus
from shardrun.report import charts
from shardrun.report.timeline import Timeline
from tests.report.pages import beat


def timeline(*beats):
    return Timeline([RunnerStatus(each, each.state, 0) for each in beats])


def test_days_without_a_runner_take_no_room():
    job = timeline(beat("a", 1000, 100, 500), beat("b", 1050, 100, 500), beat("c", 1150 + 5 * 86400, 50, 500))
    assert [(lane.start, lane.end) for lane in job.lanes] == [(0, 100), (50, 150), (150, 200)]
    axis = charts.Axis(job)
    assert axis.pauses == [(axis.x(150), "5d00h pause")]
    assert [tick.label for tick in axis.ticks] == ["0", "30s", "1m", "1m30s", "2m", "2m30s", "3m"]


def test_throughput_adds_up_runners_and_loses_no_item():
    rates = timeline(beat("a", 0, 120, 1200), beat("b", 60, 60, 3000)).throughput()
    assert rates == pytest.approx([10] * 60 + [60] * 60)


def test_gpu_use_is_the_mean_of_those_that_report_it():
    job = timeline(beat("a", 0, 120, 999, utilisation=90), beat("c", 0, 120, 9), beat("b", 60, 60, 9, utilisation=30))
    assert job.gpu_use() == pytest.approx([90] * 60 + [60] * 60)
    assert timeline(beat("a", 0, 120, 999)).gpu_use() is None


def test_a_takeover_is_marked_when_it_happened():
    assert timeline(beat("a", 0, 10, 9), beat("b", 4, 10, 9, takeovers=3)).lanes[1].takeovers == [(9, 3)]


@pytest.mark.parametrize("seconds", [0, 0.01, 59, 3600, 500 * 86400])
def test_a_runner_with_no_history_still_charts(seconds):
    job = timeline(Beat("a", 60, seconds=seconds))
    assert 1 <= len(charts.Axis(job).ticks) <= 9
    assert len(charts.area(job.throughput(), 160).levels) > 1
