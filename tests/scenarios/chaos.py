"""Three runners on one table, killed, stopped and frozen at random, on whatever storage the caller has."""

import random
import signal

from tests.lab import numbered, until

ROWS, SPLIT = 900, 150
PIECES = [f"t.csv/part-{at:05}.jsonl" for at in range(ROWS // SPLIT)]
OPTIONS = ("--split", SPLIT, "--keep", "id", "--stale-after", 2)


def play(lab, outs, seed=0):
    """`outs` are the ways to the job's OUT. Return once every runner has ended, with every row checked."""
    chance, lab.inp = random.Random(seed), lab.path / "table"
    lab.inputs({"t.csv": numbered(ROWS)})
    lab.handler("""
        def work(row):
            note(row["id"])
            time.sleep(0 if (HERE / "go").exists() else 0.02)
            return row["text"].upper()
    """)

    def start():
        return lab.start_checkpointing(*OPTIONS, out=chance.choice(outs))

    def let_them_work():
        before = len(lab.notes())
        until(lambda: len(lab.notes()) >= before + 50 or not any(run.is_running for run in runs))

    runs, frozen = [start() for _ in range(3)], []
    for blow in chance.sample(2 * [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM], 6):
        let_them_work()
        victim = runs.pop(0)
        victim.signal(blow)
        frozen.append(victim) if blow == signal.SIGSTOP else victim.wait(None)
        runs.append(start())
    frozen[0].signal(signal.SIGCONT)  # one wakes while there is work, and one after the end
    let_them_work()
    lab.open_gate()
    for run in (*runs, frozen[0]):
        run.wait()
    frozen[1].signal(signal.SIGCONT)
    frozen[1].wait()
    lab.out = outs[-1]
    expected = [{"item": "t.csv", "row": at, "id": str(at), "result": f"WORD {at}"} for at in range(ROWS)]
    assert lab.collected() == expected
