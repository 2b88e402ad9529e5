"""A survey comes again, sorted and edited, and three machines share the difference."""

import itertools
import random
import time
from collections import Counter

import pytest

from tests.job.content.piece_jobs import table
from tests.lab import until
from tests.services.engine import StandInEngine, answer


@pytest.mark.slow
def test_three_runners_ask_only_about_the_new_texts_and_the_old_table_costs_nothing(lab):
    chance, numbers = random.Random(0), itertools.count()
    old = [{"id": f"id{at}", "text": f"reply {at}"} for at in range(2000)]
    new = chance.sample(old, 1900)
    new[:20] = [row | {"text": row["text"] + ", edited"} for row in new[:20]]
    new += [{"id": f"id{at}", "text": f"reply {at}"} for at in range(2000, 2050)]
    new = [row | {"region": chance.choice("NESW")} for row in chance.sample(new, len(new))]

    with StandInEngine(lambda asked: answer(f"{next(numbers)} {asked.prompt}")) as engine:
        options = ("--model", "llm:m", "--endpoint", engine.url, "--split", 100, "--keep", "id", "-o", "prompt={text}")

        def run_together(rows):
            """Return the requests that were made, and each text's answer."""
            lab.inputs({"survey.csv": table(rows)})
            before = len(engine.asked)
            for run in [lab.start(*options, env={"SHARDRUN_GPUS": None}) for _ in range(3)]:
                run.wait()
            lines = lab.collected()
            answers = [line["result"]["text"] for line in lines]
            assert [(line["row"], line["id"]) for line in lines] == [(at, row["id"]) for at, row in enumerate(rows)]
            assert [each.partition(" ")[2] for each in answers] == [row["text"] for row in rows]
            assert lab.files() == [f"survey.csv/part-{at:05}.jsonl" for at in range(20)]
            return Counter(each.prompt for each in engine.asked[before:]), answers

        asked, first = run_together(old)
        assert asked == Counter(row["text"] for row in old)

        asked, second = run_together(new)
        assert asked == Counter({row["text"] for row in new} - {row["text"] for row in old})
        assert (asked.total(), len({*first} & {*second})) == (70, 1880)

        assert run_together(old) == (Counter(), first)


def test_a_runner_that_is_still_on_the_old_table_ends_once_another_has_finished_the_new_one(lab):
    lab.handler("""
        def work(row):
            note(row["text"])
            if row["text"] == "d":
                hold()
            return row["text"].upper()
    """)
    lab.inputs({"t.csv": "text\na\nb\nc\nd\n"})
    slow = lab.start("--split", 2, "--batch-size", 1)
    until(lambda: "d" in lab.notes() and lab.outputs(), "the first piece, and the last row")
    time.sleep(1)  # for its next listing. A runner that sees work to claim lists no more until it has room for that
    lab.inputs({"t.csv": "text\nx\nc\nb\na\n"})
    lab.run("--split", 2)
    assert slow.wait(None).code == 0 or "while in use" in slow.error  # if it was still reading the table
    assert [line["result"] for line in lab.collected()] == [*"XCBA"]
    assert lab.files() == ["t.csv/part-00000.jsonl", "t.csv/part-00001.jsonl"]
