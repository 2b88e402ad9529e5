"""Whatever a user does between runs, in any order, a run ends with the right outputs and computes only the unknown."""

import json
import os
import random

import pytest

from shardrun.job.content import file_check, records
from tests.job.content.file_jobs import job, swap  # noqa: F401
from tests.runner.threads import run  # noqa: F401

NAMES = ["a.txt", "b.txt", "sub/c.txt", "sub/d.txt"]
TEXTS = ["apple", "APPLE", "berry", "cocoa", "wrong"]
"""The first two have the same result."""
SEEDS = [int(each) for each in os.environ.get("EDIT_SEEDS", "0 1").split()]


class User:
    def __init__(self, job, seed):
        self.job, self.lab, self.chance = job, job.lab, random.Random(seed)
        self.mark, self.known = "", set()
        """Each name, text and mark whose result the job must be able to bring back."""
        self.made = {}
        """The text and mark of each output in place."""
        job.write(dict.fromkeys([*NAMES, "kept.txt", "sub/kept.txt"], "apple"))

    def texts(self):
        return {str(path.relative_to(self.lab.inp)): path.read_text() for path in self.lab.inp.rglob("*.txt")}

    def write(self):
        self.job.write({self.chance.choice(NAMES): self.chance.choice(TEXTS)})

    def swap(self):
        paths = [self.lab.inp / name for name in self.chance.sample(NAMES, 2)]
        if all(path.exists() for path in paths):
            swap(*paths)

    def remove(self):
        (self.lab.inp / self.chance.choice(NAMES)).unlink(missing_ok=True)

    def copy(self):
        self.job.copy_inputs()

    def change_model(self):
        self.mark = "" if self.mark else "!"

    def redo(self):
        self.job.command("redo", "--match", f"/{(name := self.chance.choice(NAMES))}", "-y")
        if self.made.pop(name, None):
            self.known = {each for each in self.known if each[0] != name}

    def clean(self):
        self.job.command("clean", "-y")
        self.known = {(name, *made) for name, made in self.made.items()}

    def run(self):
        texts = self.texts()
        good = {name: text for name, text in texts.items() if text != "wrong"}
        computed = self.job.run(int(good != texts), option={"mark": self.mark}, recompute=True, retries=0)
        self.job.command("redo", "--orphans", "-y")
        expected = {
            f"{name}.json": f"{os.path.basename(name)} {text.upper()}{self.mark}" for name, text in good.items()
        }
        assert {name: json.loads(text) for name, text in self.job.contents().items()} == expected
        assert set(self.lab.failures()) == set(texts) - set(good)
        assert self.lab.status()["complete"] and "changed" not in self.job.command("status")
        unknown = {name for name, text in good.items() if (name, text, self.mark) not in self.known}
        if good == texts:  # a failure makes the worker run a finished item again, as a test of its machine
            assert computed == sorted(map(os.path.basename, unknown))
        self.made = {name: (text, self.mark) for name, text in good.items()}
        self.known |= {(name, *made) for name, made in self.made.items()}


@pytest.mark.parametrize("seed", SEEDS)
def test_any_history_ends_right_at_the_least_cost(job, seed, monkeypatch):
    monkeypatch.setattr(records, "_MOST_SMALL", 5)
    monkeypatch.setattr(file_check, "FEW_FILES", seed % 2 * 100)
    user = User(job, seed)
    deeds = [*4 * [user.write], user.swap, user.remove, user.copy, user.change_model, user.redo, user.clean]
    for _ in range(15):
        user.run()
        for deed in user.chance.choices(deeds, k=2):
            print(deed.__name__)
            deed()
        print(user.texts(), repr(user.mark))
