"""The loop of `async def` and `llm:` against servers that fail, in virtual time."""

import asyncio
from collections import deque
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

import shardrun
from shardrun.config.settings import Settings
from shardrun.errors import UnavailableError, UnfinishedError, UsageError
from shardrun.models.llm.client import EngineClient
from shardrun.models.llm.handler import LlmHandler
from shardrun.models.llm.options import LlmOptions
from shardrun.util import event_loop
from shardrun.worker import tracebacks
from shardrun.worker.activity import ActivityBoard
from shardrun.worker.loops.async_calls import AsyncLoop
from shardrun.worker.work.base import Entry
from tests.remote.virtual_time import VirtualLoop
from tests.services.engine import HANG_UP, Reply, StandInEngine, refusal

PATIENCE = 40
OOPS = refusal(500, "Oops.")


class Rows:
    """Stands in for the pipeline around the loop. A row that fails is not given again."""

    ahead = backlog = loaded_count = 0
    awaited = None

    def __init__(self):
        self.results, self.errors = {}, {}

    def run(self, handler, values, concurrency=None, timeout=None, retries=1):
        settings = Settings(concurrency=concurrency, timeout=timeout, retries=retries)
        context = MagicMock(handler=handler, settings=settings, spend=lambda *_: None)
        context.config.model.is_served = False
        work = SimpleNamespace(context=context, ticket=SimpleNamespace(id=1))
        self._left = deque(Entry(work, str(at), part=at, value=value) for at, value in enumerate(values))
        self._count, self.queues, self.board = len(values), self, ActivityBoard()
        AsyncLoop(context, self).run()

    @property
    def stopping(self):
        return len(self.results) + len(self.errors) == self._count

    def take(self, _):
        return self._left.popleft() if self._left else None

    def succeeded(self, entries):
        self.results |= {entry.part: entry.value for entry in entries}

    def failed(self, entries, _, error):
        if isinstance(error, UsageError):
            raise error
        self.errors |= {entry.part: str(error) for entry in entries}


class Client(EngineClient):
    """Each request spends `seconds(body)` on its way, and `sent` has its time and how many were beside it."""

    in_flight = 0

    async def post(self, route, body):
        loop = asyncio.get_running_loop()
        self.sent.append((body.decode(), loop.time(), self.in_flight))
        self.in_flight += 1
        try:
            await asyncio.sleep(self.seconds(body.decode()))
            return await loop.in_no_time(super().post(route, body))
        finally:
            self.in_flight -= 1

    async def look_up(self, *_):
        return {}


@pytest.fixture(autouse=True)
def loop(monkeypatch):
    monkeypatch.setenv("_SHARDRUN_PATIENCE", str(PATIENCE))
    monkeypatch.setattr(event_loop._own, "loop", loop := VirtualLoop(monkeypatch), raising=False)
    yield loop
    loop.close()


@pytest.fixture
def rows():
    return Rows()


@pytest.fixture
def engine():
    with StandInEngine() as engine:
        yield engine


@pytest.fixture
def client(engine):
    client = event_loop.call_in_loop(lambda: Client(engine.url, ""))
    client.sent, client.seconds = [], lambda _: 0.1
    yield client
    event_loop.run(client.close())


@pytest.fixture
def ask(rows, client):
    def ask(count=20, **settings):
        handler = LlmHandler(LlmOptions("m", {"prompt": "{text}"}), client, None)
        rows.run(handler, [handler.load({"text": f"<{at}>"}) for at in range(count)], **settings)
        assert all(result["text"] == f"re: <{at}>" for at, result in rows.results.items())
        return rows.errors

    return ask


def beside(client, row):
    return [others for body, _, others in client.sent if f"<{row}>" in body]


def test_an_engine_that_is_away_for_a_while_fails_no_row_and_answers_none_twice(ask, engine, loop, caplog):
    loop.call_at(0.15, engine.go_away), loop.call_at(30, engine.come_back)
    assert (ask(concurrency=8), len(engine.asked), caplog.text.count("does not answer")) == ({}, 20, 1)


@pytest.mark.parametrize("reply", [refusal(503, "Loading."), OOPS, Reply(200, "<html>"), HANG_UP])
def test_an_engine_that_stays_broken_ends_the_run_and_blames_no_row(ask, rows, engine, loop, reply):
    engine.script = lambda _: reply if len(engine.asked) > 5 else None
    with pytest.raises(UnavailableError, match=r"Waited 40s\. Nothing was blamed"):
        ask(retries=0)
    assert (len(rows.results), rows.errors, PATIENCE - 8 < loop.time() < PATIENCE + 3) == (5, {}, True)


@pytest.mark.parametrize("reply", [OOPS, refusal(502, "Bad Gateway")])
def test_rows_that_met_a_passing_spell_of_faults_are_not_blamed(ask, engine, loop, reply):
    engine.script = lambda _: reply if loop.time() < 25 else None
    assert ask(3, retries=0) == {}
    assert any(each.is_trial for each in engine.asked)


def test_it_waits_as_told_and_goes_on_with_fewer(ask, engine, client):
    def script(asked):
        is_too_many = beside(client, asked.prompt.strip("<>"))[-1] >= 8
        return refusal(429, "Slow down.", Retry_After="3") if is_too_many else None

    engine.script = script
    assert ask(100, concurrency=32) == {}
    assert (len(client.sent) < 150, [at for _, at, _ in client.sent if 0.11 < at < 3.1]) == (True, [])


def test_a_wait_that_is_longer_than_its_patience_ends_the_run_at_once(ask, engine, loop):
    engine.script = lambda _: refusal(429, "Daily limit.", Retry_After="7200")
    with pytest.raises(UnavailableError, match="It asks to wait 2h00m"):
        ask()
    assert loop.time() < 1


@pytest.mark.parametrize(("retries", "tries_alone"), [(0, 2), (1, 2), (3, 4)])
def test_a_500_is_retried_and_then_alone_before_the_row_is_blamed(ask, engine, client, retries, tries_alone):
    def script(asked):
        return OOPS if asked.prompt == "<3>" or (asked.prompt == "<5>" and len(beside(client, 5)) <= 3) else None

    engine.script, client.seconds = script, lambda body: 5 if "<0>" in body else 0.1
    assert ask(concurrency=8, retries=retries) == {3: "The engine failed. HTTP 500: Oops."}
    assert (beside(client, 3)[3:], beside(client, 5)[3:], min(beside(client, 3)[:3])) == ([0] * tries_alone, [0], 1)


@pytest.mark.parametrize("reply", [refusal(504, "Gateway Timeout"), HANG_UP])
def test_a_row_whose_request_is_always_dropped_does_not_hold_up_the_job(ask, engine, reply):
    engine.script = lambda asked: reply if asked.prompt == "<5>" else None
    assert list(ask()) == [5]


def test_a_request_that_never_ends_costs_its_row_after_a_try_alone(ask, client):
    client.seconds = lambda body: 1000 if "<3>" in body else 0.1
    assert ask(timeout=2) == {3: "Timed out: predict took longer than --timeout 2s"}
    assert len(beside(client, 3)) == 5


@pytest.mark.parametrize(("answers_first", "kind"), [(0, UsageError), (7, UnfinishedError)])
def test_what_is_wrong_with_the_job_stops_it_and_blames_no_row(ask, rows, engine, answers_first, kind):
    engine.script = lambda _: refusal(404, "No such model.") if len(engine.asked) > answers_first else None
    with pytest.raises(kind, match="No such model"):
        ask(concurrency=1)
    assert (len(rows.results), rows.errors) == (answers_first, {})


def test_when_the_quota_ends_the_requests_in_flight_are_awaited_and_no_others_are_sent(ask, rows, engine, client):
    engine.script = lambda asked: refusal(429, "Pay up.", "insufficient_quota") if asked.prompt == "<9>" else None
    client.seconds = lambda body: 0.1 if "<9>" in body else 5
    with pytest.raises(UnfinishedError, match="no quota left"):
        ask(concurrency=10)
    assert (sorted(rows.results), len(client.sent)) == (list(range(9)), 10)


def test_a_users_call_that_finds_its_service_away_backs_off_and_is_not_blamed(rows, loop):
    refused = []

    async def predict(number):
        await asyncio.sleep(0.1)
        if 0.15 < loop.time() < 30:
            refused.append(number)
            raise shardrun.UnavailableError("The service is away.", retry_after=10)
        return 1 / (number - 50)

    rows.run(SimpleNamespace(predict=predict), range(100))
    assert (list(rows.errors), len(rows.results), len(refused)) == ([50], 99, 16 + 2)


def test_a_users_service_that_stays_away_ends_the_run_and_shows_no_secret(rows, loop, monkeypatch, caplog):
    async def predict(_):
        raise shardrun.UnavailableError("It does not take hunter2hunter2 now")

    monkeypatch.setattr(tracebacks, "given_words", ["api_key=hunter2hunter2"])
    with pytest.raises(UnavailableError, match="Nothing was blamed") as raised:
        rows.run(SimpleNamespace(predict=predict), range(100))
    assert (rows.errors, PATIENCE - 8 < loop.time() < PATIENCE + 1) == ({}, True)
    assert "now. Waiting" in caplog.text and "hunter2" not in caplog.text + str(raised.value)


@pytest.mark.parametrize("when_cancelled", ["raise", "return"])
def test_a_users_call_is_cancelled_at_the_timeout(rows, when_cancelled):
    async def predict(number):
        try:
            await asyncio.sleep(1000 if number == 3 else 0)
        except asyncio.CancelledError:
            if when_cancelled == "raise":
                raise
        return "half an answer"

    rows.run(SimpleNamespace(predict=predict), range(20), timeout=2)
    assert rows.errors == {3: "Timed out: predict took longer than --timeout 2s"}


@pytest.mark.parametrize(
    "member", ["async def predict(self, _)", "def predict(self, _)", "def load(self, _)", "def parts(self, _)"]
)
def test_wherever_a_handler_says_that_its_service_is_away_the_command_exits_with_75(lab, member):
    lab.inputs(3)
    lab.handler(f"""
        class Work(shardrun.{"PartsHandler" if "parts" in member else "Handler"}):
            def predict(self, batch):
                return [1] * len(batch)

            {member}:
                raise shardrun.UnavailableError("The service is away.", retry_after=7200)
    """)
    assert "The service is away." in lab.run(code=75).error
    assert (lab.outputs(), lab.failures(), lab.placeholders()) == ([], {}, [])
