"""Gather what the page says, and fill in its template."""

import time
from typing import Any

import jinja2

from shardrun._version import __version__
from shardrun.errors import printable
from shardrun.inputs.split.splitter import describe_part
from shardrun.job.kind import Job
from shardrun.job.ops import bottleneck
from shardrun.job.ops.status import add_up, read_status
from shardrun.job.protocol.failures import by_cause
from shardrun.job.protocol.runners import read_runners
from shardrun.report import charts, pictures
from shardrun.report.samples import show_results
from shardrun.report.timeline import Timeline
from shardrun.storage import Storage
from shardrun.util import humanize
from shardrun.util.spread import spread

_MAX_GROUPED = 20_000


def render(job: Job, root: Storage | None) -> str:
    storage = job.storage
    status, timeline = read_status(storage), Timeline(read_runners(storage), job.unit)
    failures = spread(status["failures"], _MAX_GROUPED)
    return _template().render(
        status=status,
        state=_state(status),
        noun=job.source.claimed_unit,
        out=storage.location,
        source=root.location if root else job.manifest.input,
        settings=_settings(job),
        timeline=timeline,
        causes=by_cause(failures),
        grouped=len(failures),
        results=show_results(job, root),
        version=__version__,
        now=time.time(),
        **_figures(timeline),
    )


def _figures(timeline: Timeline) -> dict[str, Any]:
    beats = [lane.runner.beat for lane in timeline.lanes]
    seconds = add_up("seconds", beats)
    lanes, gpu_use, at_work = charts.shown_lanes(timeline.lanes), timeline.gpu_use(), timeline.runners_at_work()
    return {
        "axis": charts.Axis(timeline),
        "lanes": lanes,
        "throughput": charts.area(timeline.throughput(), 160),
        "at_work": charts.area(at_work, 96) if len(lanes) < len(beats) else None,
        "gpu_use": gpu_use and charts.area(gpu_use, 96, top=100),
        "stages": bottleneck.shares(seconds),
        "seconds": seconds,
        "made": sum(lane.counts.done for lane in timeline.lanes),
        "hosts": len({beat.host for beat in beats}),
        "deaths": sum(lane.died for lane in timeline.lanes),
        "takeovers": sum(lane.points[-1].takeovers for lane in timeline.lanes),
        "last_beat": max((beat.started + beat.seconds for beat in beats), default=None),
    }


def _state(status: dict[str, Any]) -> str:
    if status["complete"]:
        return "finished with failures" if status["failed"] or status["failed_rows"] else "finished"
    return "running" if any(each["state"] in ("running", "waiting") for each in status["runners"]) else "stopped"


def _settings(job: Job) -> list[str]:
    """Return the settings that affect the results, as command-line flags."""
    facts = job.manifest.model
    task = [f"--task {facts['task']['text']}"] if "task" in facts else []
    return task + [f"{label}={fact['text']}" for label, fact in facts.items() if label.startswith("-o ")] + job.flags


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("shardrun.report"),
        autoescape=True,
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(WIDTH=charts.WIDTH, LEFT=charts.LEFT, RIGHT=charts.RIGHT)
    environment.filters.update(
        name=lambda value: printable(str(value)),
        part=describe_part,
        number="{:,}".format,
        percent=lambda share: f"{100 * share:.0f} %" if share >= 0.005 or not share else "<1 %",
        brief=lambda seconds: f"{1000 * seconds:.3g} ms" if seconds < 0.9995 else humanize.duration(seconds),
        date=lambda seconds: time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds)),
        counted=humanize.counted,
        duration=humanize.duration,
        rate=humanize.rate,
        size=humanize.size,
        data_url=pictures.data_url,
    )
    return environment.get_template("page.html")


def _visible(value: Any) -> Any:
    """Spell out control characters and undecodable bytes in all text, before it is escaped. Markup is trusted."""
    return value if hasattr(value, "__html__") else printable(str(value), keep="\n\t")
