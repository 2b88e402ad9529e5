"""Runners are killed and frozen at random, and inputs edited, while parts become files and are joined."""

import random
import signal
import time

import pytest

import shardrun
from tests.scenarios.own_parts import CUT, JOIN, WORDS, texts

pytestmark = pytest.mark.slow
SLOWLY = WORDS.replace("    note(word)\n", "    note(word)\n    time.sleep(0.03)\n")
WAYS = {
    "files": ("--suffix", ".bin"),
    "split files": ("--suffix", ".bin", "--split", 7),
    "join": (*JOIN, "--suffix", ".list"),
    "split join": (*JOIN, "--suffix", ".list", "--split", 7),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_output_is_whole_and_at_last_that_of_its_input(lab, way):
    chance, options, words = random.Random(way), (*CUT, *WAYS[way], "--stale-after", 1), {}
    lab.handler(SLOWLY)
    lab.env["BYTES"] = "1" if "files" in way else None

    def edit(name):
        words[name] = [f"{name[0]}{chance.getrandbits(40)}" for _ in range(chance.randint(20, 60))]
        (lab.path / "next").write_text(" ".join(words[name]))
        (lab.path / "next").rename(lab.inp / name)

    lab.inp.mkdir()
    for name in ("a.txt", "b.txt", "c.txt"):
        edit(name)
    runs = [lab.start_checkpointing(*options) for _ in range(3)]
    for _ in range(10):
        time.sleep(chance.uniform(0.1, 0.8))
        run, deed = runs[at := chance.randrange(3)], chance.choice(["kill", "kill", "freeze", "edit"])
        if deed == "freeze":
            run.signal(signal.SIGSTOP), time.sleep(2), run.signal(signal.SIGCONT)
            continue
        edit(chance.choice(sorted(words))) if deed == "edit" else None
        run.kill()
        runs[at] = lab.start_checkpointing(*options)
    for run in runs:
        assert run.wait(None).code in (0, 2) and "Traceback" not in run.stderr, run.stderr
    lab.run(*options)
    if "join" in way:
        listed = {name: " ".join(f"{at}={word.upper()}" for at, word in enumerate(own)) for name, own in words.items()}
        assert texts(lab, ".list") == {f"{name}.list": text for name, text in listed.items()}
    else:
        files = {f"{name}/{at:06}.bin": word.upper() for name, own in words.items() for at, word in enumerate(own)}
        assert texts(lab, ".bin") == files
        assert [each["result"] for each in shardrun.results(lab.out)] == list(files)
    assert lab.checkpoints() == lab.placeholders() == []
