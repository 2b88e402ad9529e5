"""`--budget`, `--price` and `--rate`, judged by the engine's own count."""

import asyncio
import json
import random
import signal
import time

import pytest

from tests.lab import numbered, until
from tests.services.engine import HANG_UP, StandInEngine, answer, refusal
from tests.services.s3 import s3, s3_server  # noqa: F401

ROWS = ("--split", 20, "-o", "prompt={text}", "-o", "max_tokens=40")


class PaidEngine(StandInEngine):
    """It charges when a request comes, and often for all the tokens that its answer may have."""

    def __init__(self):
        super().__init__(self._answer)
        self.prompt_tokens = self.completion_tokens = self.hidden_prompt = self.thinking = self.refused = 0
        self.delay, self.mishap, self.times = 0.0, lambda asked: None, []

    @property
    def tokens(self):
        return self.prompt_tokens + self.completion_tokens

    def cost(self, prompt, completion):
        return (prompt * self.prompt_tokens + completion * self.completion_tokens) / 1e6

    async def _answer(self, asked):
        self.times.append(time.monotonic())
        reply = answer("ok", prompt_tokens=len(asked.prompt) + 100 + self.hidden_prompt)
        usage, mishap = reply.body["usage"], self.mishap(asked)
        usage["completion_tokens"] = min(asked.body.get("max_tokens", 40), random.Random(asked.prompt).randint(1, 80))
        usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"] + self.thinking
        if mishap and 400 <= mishap.status < 500:
            self.refused += 1
        else:
            self.prompt_tokens += usage["prompt_tokens"]
            self.completion_tokens += usage["completion_tokens"] + self.thinking
        await asyncio.sleep(self.delay)
        return mishap or reply


@pytest.fixture
def engine(lab):
    with PaidEngine() as engine:
        lab.env |= {"SHARDRUN_MODEL": "llm:m", "SHARDRUN_ENDPOINT": engine.url, "SHARDRUN_GPUS": None}
        lab.inputs({"t.csv": numbered(400)})
        yield engine


def test_the_budget_is_the_whole_jobs_and_a_higher_one_goes_on(lab, engine):
    lab.run(*ROWS, "--sample", 30)
    said = lab.run(*ROWS, "--budget", "20k", "--workers-per-gpu", 2, code=75).stderr
    assert 19_000 < engine.tokens <= 20_000
    assert f"Stopped by --budget: {len(engine.asked)} of 400 rows done" in said and "A higher --budget" in said
    assert f"has spent {engine.tokens:,} tokens of its budget of 20,000 tokens" in said
    assert lab.status()["budget"] == {"limit": 20_000, "spent": engine.tokens, "is_money": False}
    said = lab.run(*ROWS, "--budget", "0.25", "--price", "2.5,15", code=75).stderr
    cost = engine.cost(2.5, 15)
    assert 0.245 < cost <= 0.25 and lab.status()["cost"] == pytest.approx(cost) and "which cost 0." in said
    assert "which cost 0.25\nSpent or reserved: 0.25 of a budget of 0.25" in lab.command("status", "out").stdout
    assert "has had a --budget" in lab.run(*ROWS, "--limit", 1).stderr
    lab.run(*ROWS, "--budget", "1M")
    assert len(engine.asked) == 400 and lab.status()["budget"]["spent"] == engine.tokens


def test_a_refusal_is_free_and_a_lost_reply_costs_its_worst_case(lab, engine):
    chance = random.Random(0)
    engine.mishap = lambda asked: chance.choice([None] * 18 + [HANG_UP, refusal(429, "slow", Retry_After="0")])
    assert "budget" not in lab.command("in", "other", *ROWS, "--limit", 100, "--concurrency", 2).stderr
    engine.prompt_tokens = engine.completion_tokens = 0
    assert "got no answer" in lab.run(*ROWS, "--budget", "30k", code=75).stderr
    assert 25_000 < engine.tokens < lab.status()["budget"]["spent"] <= 30_000


def test_trials_and_canaries_of_a_run_without_a_budget_count_later(lab, engine):
    lab.run(*ROWS, "--limit", 20)
    engine.mishap = lambda asked: None if asked.is_trial or int(asked.prompt[5:]) < 20 else refusal(400, "No.")
    lab.run(*ROWS, "--limit", 40, "--concurrency", 1, code=1)
    assert any(each.is_trial for each in engine.asked) and len(engine.prompts) > 20 + engine.refused
    assert sum(lab.status()["tokens"].values()) == engine.tokens


def test_several_answers_for_each_row_stay_within_the_budget_and_the_rate(lab, engine):
    lab.run(*ROWS, "-o", "n=3", "-o", "seed=1", "--budget", "8k", "--rate", "40/s", code=75)
    assert 7_500 < engine.tokens <= 8_000 and most_within(engine.times, 2) <= 82
    assert lab.status()["rows"]["done"] >= len(engine.asked) // 3 - 2


@pytest.mark.parametrize("added", ["hidden_prompt", "thinking"])
def test_what_an_engine_adds_is_learned_from_the_first_request_and_kept(lab, engine, added):
    setattr(engine, added, 900)
    engine.delay = 0.05
    assert "more is now reserved" in lab.run(*ROWS, "--budget", "30k", code=75).stderr
    assert 27_500 < engine.tokens <= 30_000 and engine.asked[1].beside == 0
    lab.run(*ROWS, "--budget", engine.tokens + 800, code=75)
    assert engine.tokens <= 30_000 and sum(lab.status()["tokens"].values()) == engine.tokens


def test_money_that_is_spent_keeps_its_price(lab, engine):
    lab.run(*ROWS, "--price", "10,30", "--budget", "0.05", code=75)
    before, engine.prompt_tokens, engine.completion_tokens = engine.cost(10, 30), 0, 0
    lab.run(*ROWS, "--model", "llm:small", "--recompute", "--price", "1,3", "--budget", "0.06", code=75)
    assert 0.059 < (cost := before + engine.cost(1, 3)) <= 0.06 and lab.status()["cost"] == pytest.approx(cost)


def test_a_row_that_is_too_large_for_the_budget_lets_the_others_pass(lab, engine):
    lab.inputs({"t.csv": numbered(100).replace("word 21", "long " * 8000)})
    said = lab.run(*ROWS, "--budget", "30k", code=75).stderr
    assert "The request for t.csv, row 21 may take 40," in said and "99 of 100 rows done" in said


def test_waiting_for_the_budget_is_no_part_of_a_calls_time(lab, engine):
    lab.inputs({"t.csv": numbered(6).replace("word 3", "long " * 900)})
    engine.delay = 1.5
    lab.run(*ROWS, "--budget", "5750", "--timeout", "2.5", "--limit", 4)
    assert len(engine.asked) == 4


def test_a_signal_waits_for_the_answers_in_flight_and_gives_back_the_rest(lab, engine):
    engine.mishap = lambda asked: setattr(engine, "delay", 0 if len(engine.asked) <= 100 else 3)
    run = lab.start(*ROWS, "--budget", "1M", "--concurrency", 4)
    until(lambda: len(engine.asked) == 104)
    run.signal(signal.SIGTERM), run.wait(143)
    assert (lab.status()["budget"]["spent"], lab.status()["rows"]["done"]) == (engine.tokens, 104)


def test_a_kill_loses_a_quarter_of_the_budget_at_most(lab, engine):
    engine.mishap = lambda asked: setattr(engine, "delay", 0 if len(engine.asked) == 1 else 60)
    run = lab.start(*ROWS, "--budget", "20k")
    until(lambda: len(engine.asked) >= 16 and lab.status()["bottleneck"] == "limit")
    run.kill()
    assert engine.tokens < lab.status()["budget"]["spent"] <= 5_200


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("-o", "prompt={text}", "--budget", "5k"), "Add -o max_tokens=N"),
        ((*ROWS, "--budget", "5k", "--price", "1,2"), "With --price, --budget is money"),
        ((*ROWS, "--budget", "5k", "--debug"), "--debug does not go with --budget"),
        ((*ROWS, "--price", "0,15,0,60"), "such as 0.15,0.60"),
        ((*ROWS, "--budget", "5"), "For money, add --price"),
        ((*ROWS, "--rate", "500"), "such as 500/min"),
    ],
)
def test_what_cannot_be_kept_is_refused_before_any_request(lab, engine, options, message):
    assert message in lab.run("--split", 20, *options, code=2).error and not engine.asked


def test_a_batch_row_without_a_limit_is_never_sent_under_a_budget(lab, engine):
    row = {"custom_id": "a", "body": {"messages": [{"role": "user", "content": "hi"}]}}
    lab.inputs({"b.jsonl": json.dumps(row) + "\n"})
    options = ("--split", 5, "--include", "*.jsonl", "--budget", "5k")
    assert "Add -o max_tokens=N" in lab.run(*options, code=2).error and not engine.asked
    lab.run(*options, "-o", "max_tokens=5")


def test_limits_are_for_the_models_that_can_keep_them(lab):
    lab.handler(), lab.inputs(3)
    assert "--budget is for --model llm:NAME" in lab.run("--budget", "5k", code=2).error
    assert "--rate is for `async def`" in lab.run("--rate", "5/s", code=2).error
    assert "--rate is for llm: and `async def`" in lab.run("--rate", "5/s", "--", "cat", "{in}", code=2).error


def most_within(times, seconds):
    return max(sum(start <= each < start + seconds for each in times) for start in times)


def test_an_async_function_is_called_at_the_rate_and_the_wait_is_no_timeout(lab):
    lab.handler("async def work(path):\n    note(time.monotonic())\n    return 1\n"), lab.inputs(20)
    lab.run("--rate", "600/min", "--timeout", 1)
    times = sorted(map(float, lab.notes()))
    assert len(times) == 20 and times[-1] - times[0] > 1.7 and lab.status()["bottleneck"] == "limit"


def test_waiting_out_refusals_is_named_as_the_bottleneck(lab, engine):
    engine.mishap = lambda asked: refusal(429, "slow", Retry_After="2") if len(engine.asked) == 10 else None
    lab.run(*ROWS, "--limit", 40, "--concurrency", 2)
    assert lab.status()["bottleneck"] == "limit"


@pytest.mark.slow
def test_three_runners_share_the_rate_and_one_takes_it_all_when_the_others_leave(lab, engine):
    runs = [lab.start(*ROWS, "--rate", "20/s") for _ in range(3)]

    def shares():
        versions = sorted(lab.out.glob(".shardrun/rate/0*"))
        return [share for share, _ in json.loads(versions[-1].read_text())["record"].values()] if versions else []

    until(lambda: shares() == pytest.approx([20 / 3] * 3) and len(engine.asked) > 150)
    runs[0].kill(), runs[1].signal(signal.SIGTERM)
    until(lambda: shares() == [20])
    runs[2].wait()
    assert most_within(engine.times, 10) <= 202  # each bucket may hold one


def eight_runners(lab, engine, out, chance):
    """With a `chance`, runners are killed and frozen, and others take the places of the dead."""
    engine.delay, options = 0.1, (*ROWS, "--budget", "150k", "--stale-after", 4, "--concurrency", 4)
    lab.inputs({"t.csv": numbered(3000)})
    runs, frozen = [lab.start_command("in", out, *options) for _ in range(8)], []
    for tokens in range(10_000, 130_000, 12_000) if chance else ():
        until(lambda tokens=tokens: engine.tokens > tokens or not any(run.is_running for run in runs))
        run = runs.pop(chance.randrange(len(runs)))
        if chance.random() < 0.5:
            run.kill()
        else:
            run.signal(signal.SIGSTOP), frozen.append(run)
        runs.append(lab.start_command("in", out, *options))
    for run in runs:
        run.wait(75)
    for run in frozen:  # they wake when the others have spent all the rest
        run.signal(signal.SIGCONT), run.wait(75)
    assert (75_000 if chance else 0.95 * 150_000) < engine.tokens <= 150_000


CHANCES = pytest.mark.parametrize("seed", [None, 1])


@CHANCES
@pytest.mark.slow
def test_eight_runners_never_pass_the_budget_on_a_local_disk(lab, engine, seed):
    eight_runners(lab, engine, "out", seed and random.Random(seed))


@CHANCES
@pytest.mark.service
def test_eight_runners_never_pass_the_budget_on_s3(lab, engine, s3, seed):
    eight_runners(lab, engine, s3.url, seed and random.Random(seed))
