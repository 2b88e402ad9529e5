"""`llm:` against a stand-in engine in another process: how full it is kept, what a row costs, and the peers."""

import contextlib
import http.client
import json
import resource
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from benchmarks.bench import ROOT, SHARDRUN, Bench, Words
from benchmarks.contests import Contest, Entrant
from benchmarks.limits import Figure, peak_memory
from benchmarks.peers.llm_work import PROMPT
from tests.services.engine import StandInEngine

_BUSY = ("--slots", "128", "--seconds", "0.2", "--slow-one-in", "20")
_ROWS = 30_000
_PEERS = {"Daft": ("llm_daft", 256, 1), "datatrove": ("llm_datatrove", 256), "Ray Data": ("llm_ray", 256, 2048)}
"""The module, the requests in flight, and the rows in a batch."""


@contextlib.contextmanager
def _engine(*options: str) -> Iterator[str]:
    words = [sys.executable, str(ROOT / "tests/services/engine.py"), *options]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield process.stdout.readline().split()[-1]
        finally:
            process.kill()


def _stats(url: str) -> dict[str, Any]:
    """Since the last call."""
    with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
        connection.request("GET", "/stats")
        return dict(json.load(connection.getresponse()))


def _table(bench: Bench, rows: int) -> Path:
    with (table := bench.fresh(".csv")).open("w") as file:
        file.write("id,title,text\n")
        file.writelines(f"r{row},Film {row},{'It was as good as the last one. ' * 6}{row}\n" for row in range(rows))
    return table


def _ours(url: str, table: Path, out: Path) -> Words:
    model = ("--model", "llm:m", "--endpoint", url, "-o", f"prompt={PROMPT}")
    return [*SHARDRUN, table, out, *model, "--split", 100, "--keep", "id"]


def _answers(out: Path) -> dict[str, Any]:
    files = [*out.glob("*.json*"), *out.glob("*.csv/*.jsonl")]
    lines = (json.loads(line) for file in files for line in file.read_text().splitlines())
    return {line["id"]: {"text": line["answer"] if "answer" in line else line["result"]["text"]} for line in lines}


def llm_contest(bench: Bench) -> Contest:
    contest = Contest("Rows through an engine of 128 slots", bench.count(_ROWS), 1.0, tuple(_PEERS))
    table = _table(bench, contest.items)
    with _engine(*_BUSY) as url:

        def peer(module: str, *tuning: int) -> Entrant:
            program = (sys.executable, "-m", f"benchmarks.peers.{module}")
            return lambda out: bench.time([*program, url, table, out, *tuning])

        entrants: dict[str, Entrant] = {"shardrun": lambda out: bench.time(_ours(url, table, out))}
        return contest.hold(bench, entrants | {name: peer(*how) for name, how in _PEERS.items()}, _answers)


def llm_limits(bench: Bench) -> Iterator[Figure]:
    count, shares, costs = bench.count(_ROWS), [], []
    table = _table(bench, count)
    with _engine(*_BUSY) as url:
        for _ in range(bench.repeats):
            bench.time(_ours(url, table, bench.fresh()))
            shares.append(_stats(url)["full"])
    full = statistics.median(shares)
    yield Figure(f"{count:,} rows through an engine: its 128 slots are full", f"{full:.1%}", "95 %", full >= 0.95)
    with _engine() as url:
        for _ in range(bench.repeats):
            before = _cpu_of_children()
            bench.time(_ours(url, table, bench.fresh()))
            costs.append((_cpu_of_children() - before) / count * 1000)
        few, many = (peak_memory(bench, _ours(url, each, bench.fresh())) for each in (table, _table(bench, 10 * count)))
    cost = statistics.median(costs)
    yield Figure("an engine that answers at once: CPU time for a row", f"{cost:.2f} ms", "under 1 ms", cost < 1)
    what, measured = "the same: peak memory, and at ten times the rows", f"{few / 1e6:.0f} MB, {many / 1e6:.0f} MB"
    yield Figure(what, measured, "within 1.25 x", many <= 1.25 * few)


def shared_rate(bench: Bench) -> Iterator[Figure]:
    """Runners join after 0, 5 and 10 s. One is stopped after 25 s, and another is killed after 40 s."""
    rate, times, table, out = 50, list[float](), _table(bench, 10_000), bench.fresh()
    with StandInEngine(lambda _: times.append(time.monotonic()), seconds=0.2) as engine:
        runners = []
        for pause in (5, 5, 15):
            runners.append(bench.start([*_ours(engine.url, table, out), "--rate", f"{rate}/s"]))
            time.sleep(pause)
        for runner, number in zip(runners, (signal.SIGTERM, signal.SIGKILL, signal.SIGTERM), strict=True):
            runner.send_signal(number)
            runner.wait()
            time.sleep(15 * (runner is not runners[-1]))
    starts = [start for start in times if start + 10 <= times[-1]]
    shares = [sum(start <= each < start + 10 for each in times) / (10 * rate) for start in starts]
    what = f"Three runners that come and go at `--rate {rate}/s`: of that, in any ten seconds"
    yield Figure(what, f"{min(shares):.1%} to {max(shares):.1%}", "90 to 100 %", 0.9 <= min(shares) <= max(shares) <= 1)


def _cpu_of_children() -> float:
    """Of those that have ended, so not the engine's."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
