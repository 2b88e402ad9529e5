"""The whole command on simulated GPUs of 15 and 80 GiB, with long inputs that fit only the second."""

import json

import pytest

from tests.lab import until
from tests.services.nvml import gpu_uuid

SIZES = {gpu_uuid(at): gib for at, gib in enumerate((15, 80, 40))}
FOLD = f"""
GIB = {SIZES}[os.environ["CUDA_VISIBLE_DEVICES"]]

class OutOfMemoryError(RuntimeError):
    pass

def fold(name, needs):
    note(f"{{name}} {{GIB}}")
    if needs > GIB:
        raise OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 GiB")
    if GIB == 80:
        hold()
    return GIB

class Fold(shardrun.Handler):
    batch_size = 1

    def predict(self, batch):
        [one] = batch
        return [fold(one["name"], int(one["needs"])) if isinstance(one, dict) else fold(one.name, int(one.read_text()))]
"""


@pytest.fixture
def lab(lab, fake_gpus):
    lab.env |= fake_gpus(*(f"gpu total={gib * 1024}" for gib in SIZES.values())) | {"SHARDRUN_GPUS": None}
    lab.handler(FOLD)
    return lab


def inputs(lab, long, short):
    """The long ones come first, so the small GPU meets a streak of them before the job has any output."""
    names = lab.inputs({f"long{at:02}": "60" for at in range(long)} | {f"short{at:02}": "1" for at in range(short)})
    return names[:long], names[long:]


@pytest.mark.parametrize("runners", [["0,1"], ["1", "0"]])
def test_every_long_item_is_done_while_the_small_gpu_does_the_others(lab, runners):
    long, short = inputs(lab, 30, 20)
    runs = []
    for gpus in runners:
        runs.append(lab.start("--gpus", gpus, "--retries", 0))
        until(lambda: any(note.endswith(" 80") for note in lab.notes()), "the large GPU to be busy")
    until(lambda: len(lab.outputs()) >= len(short) - 1, "the small GPU to do the short items")
    status = lab.status()
    assert (status["failed"], status["complete"], all(run.is_running for run in runs)) == (0, False, True)
    lab.open_gate()
    assert not any("dropped" in run.wait().stderr for run in runs)
    assert {lab.result(name) for name in long} == {80}
    assert (max(lab.counts().values()), len(lab.files()), lab.status()["complete"]) == (1, 50, True)


@pytest.mark.slow
def test_with_no_larger_gpu_it_fails_with_its_size_and_a_later_run_with_one_takes_it_up(lab):
    lab.inputs({"a": "1", "b": "30", "c": "60", "d": "no number"})
    lab.open_gate()
    lab.run("--gpus", 0, "--retries", 0, code=1)
    assert "Out of memory even in a batch of one, with 15 GiB" in lab.failures()["b"]["error"]
    assert "1 of 4 items done" in lab.run("--gpus", 0, code=1).stderr
    lab.run("--gpus", 2, "--retries", 0, code=1)
    assert {name: each["gpu_gib"] for name, each in lab.failures().items()} == {"c": 40, "d": 0}
    assert sorted(note for note in lab.notes() if note[0] != "a") == ["b 15", "b 40", "c 15", "c 40"]


@pytest.mark.slow
def test_when_the_large_runner_dies_the_small_one_ends_the_job(lab):
    long, short = inputs(lab, 3, 3)
    large = lab.start("--gpus", 1)
    until(lab.notes)
    lab.run("--gpus", 0, "--no-wait")
    assert (lab.status()["done"], lab.status()["failed"]) == (3, 0)
    small = lab.start("--gpus", 0, "--retries", 0)
    until(lambda: [each["state"] for each in lab.status()["runners"]].count("waiting"), "the small one to wait")
    large.kill()
    small.wait(1)
    assert {name: each["gpu_gib"] for name, each in lab.failures().items()} == dict.fromkeys(long, 15)
    lab.open_gate()
    assert "6 of 6 items done" in lab.run("--gpus", 1).stderr
    assert lab.files() == [f"{name}.json" for name in long + short]


@pytest.mark.slow
def test_a_large_runner_that_has_freed_its_gpu_comes_back_for_a_long_item(lab):
    lab.inputs({"a": "60"})
    lab.handler(FOLD.replace("    if needs", "    hold('late')\n    if needs"))
    small = lab.start("--gpus", 0, "--retries", 0)
    until(lab.notes)
    large = lab.start("--gpus", 1)
    until(lambda: len(list(lab.out.glob(".shardrun/gpus/*/*"))) == 2, "its offer")
    lab.open_gate("late")
    lab.open_gate()
    large.wait()
    small.wait()
    assert lab.result("a") == 80


def table(lab, needs):
    lab.inputs({"t.jsonl": "".join(json.dumps({"name": at, "needs": each}) + "\n" for at, each in enumerate(needs))})


@pytest.mark.parametrize("runners", [pytest.param(["0,1"], marks=pytest.mark.slow), ["1", "0"]])
def test_a_row_waits_and_the_rest_of_its_piece_is_not_computed_again(lab, runners):
    table(lab, needs := [60 if at % 5 == 2 or at >= 15 else 1 for at in range(20)])
    runs = []
    for gpus in runners:
        runs.append(lab.start("--gpus", gpus, "--split", 5))
        until(lambda: any(note.endswith(" 80") for note in lab.notes()), "the large GPU to be busy")
    until(lambda: len(list(lab.out.glob("*/.*.over15"))) >= 3, "the small GPU to hand on its pieces")
    lab.open_gate()
    for run in runs:
        run.wait()
    results = [line["result"] for line in lab.collected()]
    assert all(gib >= each for gib, each in zip(results, needs, strict=True)) and 15 in results
    assert sorted(int(note.split()[0]) for note in lab.notes() if needs[int(note.split()[0])] == 1) == [
        at for at, each in enumerate(needs) if each == 1
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "script"),
    [
        (["{in}"], 'fold "$1"'),
        (["{in_dir}", "{out_dir}"], 'for file in "$1"/*; do fold "$file" > "$2/${file##*/}.txt"; done'),
    ],
)
def test_a_command_that_says_so_waits_too(lab, words, script):
    long, short = inputs(lab, 40, 4)
    lab.env["SHARDRUN_MODEL"] = None
    fold = f"""fold() {{ case $CUDA_VISIBLE_DEVICES$1 in
        {gpu_uuid(0)}*/long*) echo "RESOURCE_EXHAUSTED: Out of memory" >&2; echo Bye >&2; exit 1;;
        {gpu_uuid(1)}*) until [ -e go ]; do sleep 0.02; done;; esac; echo ok; }}; """
    command = "--batch-size", 4 if words[1:] else 1, "--", "sh", "-c", fold + script, "sh", *words
    lab.run("--gpus", 0, "--include", "*00", *command, code=1)
    assert lab.failures()["long00"]["error"] == "Out of memory with 15 GiB: sh exited with status 1: Bye"
    run = lab.start("--gpus", "0,1", *command)
    until(lambda: len(lab.outputs()) == len(short), "the small GPU to do the short items")
    lab.open_gate()
    assert "dropped" not in run.wait().stderr
    assert len(lab.files()) == len(long + short)


CUT = """
def words(item):
    for at, needs in enumerate(item.path.read_text().split()):
        yield {"word": at}, f"{at}:{needs}".encode()
"""
PARTS = FOLD.replace("fold(one.name, int(one.read_text()))", "str(fold(*one.read_text().split(':')))").replace(
    "if needs >", "if int(needs) >"
)


@pytest.mark.slow
@pytest.mark.parametrize("options", [None, [], ["--suffix", ".txt"], ["--suffix", ".txt", "--split", 2]])
def test_a_later_run_with_a_larger_gpu_takes_up_only_the_rows_or_parts_that_did_not_fit(lab, options):
    needs = [1, 60, 1, 1, 60, 1]
    if options is None:
        table(lab, needs)
    else:
        lab.inputs({"a.words": " ".join(map(str, needs))})
        lab.handler(CUT + PARTS)
    options = ["--retries", 0, *(["--split", 3] if options is None else ["--cut", "handler.py:words", *options])]
    lab.open_gate()
    lab.run("--gpus", 0, *options, code=1)
    assert all("with 15 GiB" in each["error"] for each in lab.status()["failures"])
    before = lab.notes()
    lab.run("--gpus", 0, *options, code=1)
    lab.run("--gpus", 1, *options)
    assert sorted(lab.notes()[len(before) :]) == ["1 80", "4 80"]
    assert (lab.status()["failures"], lab.status()["complete"]) == ([], True)
