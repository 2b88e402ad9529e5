"""`async def` handlers: many calls in flight, with the same timeouts, retries, blame and stopping as any other."""

import signal

import pytest

from tests.lab import numbered, until

ASYNC = """
import asyncio

async def gate(name="go"):
    while not (HERE / name).exists():
        await asyncio.sleep(0.01)
"""
HELD = (
    ASYNC
    + """
flying = 0

async def work(given):
    global flying
    flying += 1
    note(flying)
    await gate()
    flying -= 1
    return {"text": given.read_text()} if isinstance(given, pathlib.Path) else given["id"]
"""
)


@pytest.mark.parametrize(("options", "calls"), [((), 16), (("--concurrency", 40), 40)])
def test_so_many_files_are_in_flight_and_no_more(lab, options, calls):
    names = lab.inputs(100)
    lab.handler(HELD)
    run = lab.start(*options)
    until(lambda: len(lab.notes()) >= calls, "the calls to start")
    lab.open_gate()
    run.wait()
    lab.assert_complete(names)
    assert (max(map(int, lab.notes())), len(lab.notes())) == (calls, 100)


def test_calls_are_in_flight_across_pieces_and_slow_ones_hold_up_no_others(lab):
    lab.inputs({"t.csv": numbered(200)})
    lab.handler(
        ASYNC
        + """
async def work(row):
    note(row["id"])
    if int(row["id"]) % 10 == 0:
        await gate()
    return row["id"]
"""
    )
    run = lab.start("--split", 10, "--concurrency", 21)
    until(lambda: len(lab.notes()) == 200, "every row to start, with one of each piece still in flight")
    assert lab.outputs() == []
    lab.open_gate()
    run.wait()
    assert [record["result"] for record in lab.collected()] == [str(at) for at in range(200)]
    assert len(lab.notes()) == 200


def test_a_worker_holds_few_pieces_so_that_other_machines_get_theirs(lab):
    lab.inputs({"t.csv": numbered(20_000)})
    lab.handler(HELD)
    run = lab.start("--split", 100)
    until(lambda: len(lab.notes()) == 16)
    assert len(lab.placeholders()) == 1
    run.signal(signal.SIGTERM)
    run.wait(143)


@pytest.mark.parametrize("options", [(), ("--debug",), ("--pack", 2)])
def test_a_class_has_one_loop_from_init_to_close(lab, options):
    lab.inputs(3)
    lab.handler(
        ASYNC
        + """
class Work(shardrun.Handler):
    def __init__(self, end):
        self.loop, self.end = asyncio.get_running_loop(), end

    def load(self, item):
        return item.name

    async def predict(self, name):
        assert asyncio.get_running_loop() is self.loop
        return name + self.end

    async def close(self):
        note(asyncio.get_running_loop() is self.loop)
"""
    )
    lab.run("-o", "end=!", *options)
    assert [record["result"] for record in lab.collected()] == ["00000.txt!", "00001.txt!", "00002.txt!"]
    assert lab.notes() == ["True"]


@pytest.mark.parametrize("raised", ["ValueError('odd')", "SystemExit(3)", "asyncio.CancelledError()"])
def test_a_call_that_raises_is_retried_and_then_fails_alone(lab, raised):
    lab.inputs({"t.csv": numbered(40)})
    lab.handler(
        ASYNC
        + f"""
seen = set()

async def work(row):
    note(row["id"])
    await asyncio.sleep(0)
    if row["id"] == "7" or (row["id"] == "9" and "9" not in seen):
        seen.add(row["id"])
        raise {raised}
    return 1
"""
    )
    lab.run("--split", 20, code=1)
    assert [(each["row"], each["error"].split(":")[0]) for each in lab.collected() if "error" in each] == [
        (7, raised.split("(")[0].split(".")[-1])
    ]
    assert {name: count for name, count in lab.counts().items() if count > 1} == {"7": 2, "9": 2}


@pytest.mark.parametrize("when_cancelled", ["raise", "return 'half an answer'"])
def test_a_timeout_cancels_the_call_and_spares_the_worker(lab, when_cancelled):
    lab.inputs(20)
    lab.handler(
        ASYNC
        + f"""
async def work(path):
    note(os.getpid())
    try:
        await asyncio.sleep(1000 * (path.name == "00003.txt"))
    except asyncio.CancelledError:
        {when_cancelled}
    return 1
"""
    )
    lab.run("--timeout", 0.5, code=1)
    assert [(item, each["error"]) for item, each in lab.failures().items()] == [
        ("00003.txt", "Timed out: predict took longer than --timeout 0.5s")
    ]
    assert len(lab.counts()) == 1


@pytest.mark.parametrize(
    ("deed", "error"), [("time.sleep(1000)", "Timed out"), ("os.kill(os.getpid(), signal.SIGKILL)", "SIGKILL")]
)
def test_a_row_that_blocks_the_loop_or_crashes_is_found_among_those_in_flight(lab, deed, error):
    lab.inputs({"t.csv": numbered(60)})
    lab.handler(
        ASYNC
        + f"""
async def work(row):
    await asyncio.sleep(0.01)
    if row["id"] == "25":
        {deed}
    return 1
"""
    )
    lab.run("--split", 10, "--timeout", 0.5, "--retries", 0, code=1)
    records = lab.collected()
    assert (len(records), [(each["row"], error in each["error"]) for each in records if "error" in each]) == (
        60,
        [(25, True)],
    )


def test_a_handler_that_fails_on_everything_blames_nothing(lab):
    lab.inputs(200)
    lab.handler("async def work(path):\n    raise ImportError('no libfoo')\n")
    assert "no libfoo" in lab.run(code=2).error
    assert lab.files() == []


def test_after_sigterm_only_the_calls_in_flight_are_repeated(lab):
    lab.inputs({"t.csv": numbered(100)})
    lab.handler(
        ASYNC
        + """
async def work(row):
    note(row["id"])
    try:
        if int(row["id"]) % 25 == 3:
            await gate()
    except asyncio.CancelledError:
        return "cut short"
    return row["id"]
"""
    )
    run = lab.start("--split", 50)
    until(lambda: len(lab.notes()) == 100)
    run.signal(signal.SIGTERM)
    assert "96 of 100 rows done" in run.wait(143).stderr
    lab.open_gate()
    lab.run("--split", 50)
    assert [record["result"] for record in lab.collected()] == [str(at) for at in range(100)]
    assert sorted(int(row) for row, count in lab.counts().items() if count > 1) == [3, 28, 53, 78]


@pytest.mark.parametrize(
    ("load", "predict", "advice"), [(0.02, 0, "waited"), (0, 0.1, "more than 4 at once, try --concurrency 16")]
)
def test_the_bottleneck_is_named(lab, load, predict, advice):
    lab.inputs(40)
    lab.handler(
        ASYNC
        + f"""
class Work(shardrun.Handler):
    def load(self, item):
        time.sleep({load})

    async def predict(self, _):
        await asyncio.sleep({predict})
"""
    )
    script = "import shardrun.cli, shardrun.runner.metrics.reporter as r; r._SHORT_RUN = 0.01; shardrun.cli.main()"
    run = lab.start_python("-c", script, "in", "out", "--loaders", 1, "--concurrency", 4)
    assert advice in run.wait().stderr
    assert lab.status()["bottleneck"] == ("load" if load else "predict")


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("def work(path): pass", ("--concurrency", 2), "--concurrency is for `async def`, which work is not"),
        ("async def work(path): pass", ("--batch-size", 2), "--batch-size does not go with work, which is async"),
        ("async def work(path): pass", ("--concurrency", 5000), "it must be at most 4096"),
        ("class W:\n async def load(s, i): pass\n async def predict(s, v): pass", (), "W.load cannot be async"),
    ],
)
def test_what_belongs_to_the_other_loop_is_refused(lab, source, options, message):
    lab.inputs(1)
    lab.handler(source)
    assert message in lab.run(*options, code=2).error
