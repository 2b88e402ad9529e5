"""Three runners are killed and frozen at random while their inputs are edited, on whatever storage the caller has."""

import contextlib
import errno
import json
import os
import random
import re
import signal
import time
from abc import ABC, abstractmethod
from pathlib import Path

from shardrun.inputs.content import digest_of
from shardrun.job.content.records import Records
from shardrun.job.protocol import layout
from shardrun.storage import open_output
from tests.lab import until

SEEDS = [int(each) for each in os.environ.get("EDIT_SEEDS", "0").split()]
"""Set the variable, as in `EDIT_SEEDS="1 2 3"`, to play other games."""
STALE_AFTER = 2
BLOWS = 2 * [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM]
EDITS = ["replace", "replace", "swap", "rename", "undo", "undo"]


class Folder:
    """A folder with the methods of a prefix in a bucket."""

    def __init__(self, path):
        self.url = Path(path)

    def put(self, key, data):
        (path := self.url / key).parent.mkdir(parents=True, exist_ok=True)
        (draft := path.with_name(".draft")).write_bytes(data)
        draft.replace(path)

    def get(self, key):
        return (self.url / key).read_bytes()

    def move(self, key, to):
        (self.url / key).replace(self.url / to)

    def remove(self, key):
        (self.url / key).unlink()

    def keys(self, under=""):
        top = self.url / under
        return sorted(str(Path(at, name).relative_to(top)) for at, _, names in os.walk(top) for name in names)


class Mount(Folder):
    def keys(self, under=""):
        """A client caches listings, until it changes the folder itself."""
        for folder in [Path(at) for at, _, _ in os.walk(self.url / under) if "/tmp/" not in at[len(str(self.url)) :]]:
            with contextlib.suppress(OSError):
                (folder / ".nudge").touch()
                (folder / ".nudge").unlink()
        return super().keys(under)

    def get(self, key):
        try:
            return super().get(key)
        except OSError as error:
            raise FileNotFoundError(key) if error.errno == errno.ESTALE else error from None


class InBucket:
    def __init__(self, prefix):
        self._prefix, self.url, self.put, self.keys = prefix, prefix.url, prefix.put, prefix.keys

    def get(self, key):
        try:
            return self._prefix.get(key)
        except self._prefix.client.exceptions.NoSuchKey:
            raise FileNotFoundError(key) from None

    def move(self, key, to):
        self.put(to, self.get(key))
        self.remove(key)

    def remove(self, key):
        self._prefix.client.delete_object(Bucket=self._prefix.bucket, Key=self._prefix.prefix + key)


class Inputs(ABC):
    """Texts by name. A result is the name and the text, and the handler notes it whenever it computes one."""

    handler: str
    options = ()
    patch = "pass"
    """Code that each runner begins with."""
    complaint: str
    """What a runner may end with, if an input is edited under it."""
    count: int
    step: int
    """How many results are computed between two blows."""

    def __init__(self, place):
        self.place, self.texts, self.versions = place, {}, []
        self.become({self.name(at): f"text {at:04}" for at in range(self.count)})

    def edit(self, kind, chance):
        """New texts are as long as the old ones. Early names are chosen most, since they are likely to be done."""
        texts, names = dict(self.texts), list(self.texts)
        chosen = chance.sample(names[: self.count // 4], 4) + chance.sample(names[self.count // 4 :], 4)
        chance.shuffle(chosen)
        if kind == "replace":
            texts |= {name: f"edit {len(self.versions)}{at:03}" for at, name in enumerate(chosen)}
        elif kind == "swap":
            texts |= {name: self.texts[other] for name, other in zip(chosen, reversed(chosen), strict=True)}
        elif kind == "rename":
            first = self.count + 10 * len(self.versions)
            texts |= {self.name(first + at): texts.pop(name) for at, name in enumerate(chosen[:3])}
        else:
            texts = self.versions[-2:][0]
        self.become(texts)

    def become(self, texts):
        self.write(texts)
        self.texts = texts
        self.versions.append(texts)

    @abstractmethod
    def name(self, number): ...

    @abstractmethod
    def write(self, texts): ...

    @abstractmethod
    def results_in(self, data): ...

    @abstractmethod
    def assert_no_litter(self, files):
        """Check the names of the files in OUT, less shardrun's own folder."""

    @abstractmethod
    def known(self, out, seen):
        """Return those of the results that were seen of which the job knows what they were made from."""


class Files(Inputs):
    count, step = 90, 9
    handler = """
        def work(path):
            note(result := f"{path.name}: {path.read_text()}")
            time.sleep(0 if (HERE / "go").exists() else 0.15)
            return result
    """
    options = ("--suffix", ".json", "--loaders", 1)
    complaint = r"items done, \d+ failed"

    def name(self, number):
        return f"{number:03}.txt"

    def write(self, texts):
        """A text that only changes its name is moved, so that it keeps its time."""
        leaving = {text: name for name, text in self.texts.items() if texts.get(name) != text}
        for name, text in texts.items():
            if self.texts.get(name) != text and text in leaving:
                self.place.move(f"in/{leaving[text]}", f"in/.{name}")
        for name, text in texts.items():
            if self.texts.get(name) != text and leaving.pop(text, None):
                self.place.move(f"in/.{name}", f"in/{name}")
            elif self.texts.get(name) != text:
                self.place.put(f"in/{name}", text.encode())
        for name in set(leaving.values()) - set(texts):
            self.place.remove(f"in/{name}")

    def results_in(self, data):
        return [json.loads(data)]

    def assert_no_litter(self, files):
        """Of an input that has gone, a killed runner may leave its claim, or an output that passes for the user's."""
        now, ever = ({f"{name}.json" for texts in some for name in texts} for some in ([self.texts], self.versions))
        assert now - set(files) == set()
        assert {re.sub(r"^\.(.*)\.claim\d*$", r"\1", name) for name in set(files) - now} <= ever - now

    def known(self, out, seen):
        recorded = {each.result for each in Records(open_output(str(out))) if each.content}
        return {result for result, data in seen.items() if digest_of(data) in recorded}


class ManyFiles(Files):
    """Every check is claimed work, and a runner that joins others leaves its first one out."""

    patch = "import shardrun.job.content.file_check as check; check.FEW_FILES = 0"


class Table(Inputs):
    count, step = 600, 60
    patch = "import shardrun.job.sinks.checkpoint_writer as writer; writer.INTERVAL = 0.2"
    handler = """
        def work(row):
            note(result := f"{row['name']}: {row['text']}")
            time.sleep(0 if (HERE / "go").exists() else 0.02)
            return result
    """
    options = ("--split", 30, "--loaders", 1)
    complaint = "Error: .*(t.csv has changed|planned t.csv again|t.csv changed while it was being read)"

    def name(self, number):
        return f"row {number}"

    def write(self, texts):
        self.place.put("in/t.csv", "".join(["name,text\n", *(f"{a},{b}\n" for a, b in texts.items())]).encode())

    def results_in(self, data):
        return [json.loads(line)["result"] for line in data.splitlines()]

    def assert_no_litter(self, files):
        assert files == [f"t.csv/part-{at:05}.jsonl" for at in range(self.count // 30)]

    def known(self, out, seen):
        return set(seen)


class Game:
    def __init__(self, lab, inputs, outs, seed):
        """`outs` are the ways to the place that holds OUT. The test looks through the last."""
        self.lab, self.inputs, self.outs, self.place = lab, inputs, outs, outs[-1]
        self.chance = random.Random(seed)
        self.seen = {}
        """Each result that was ever seen in OUT, with the bytes of its file."""
        lab.inp, lab.out = f"{inputs.place.url}/in", f"{self.place.url}/out"
        lab.handler(inputs.handler)

    def start(self):
        words = (self.lab.inp, f"{self.chance.choice(self.outs).url}/out", "--stale-after", STALE_AFTER)
        script = f"import shardrun.cli; {self.inputs.patch}; shardrun.cli.main()"
        return self.lab.start_python("-c", script, *words, *self.inputs.options)

    def read(self, under):
        """Return the results in OUT, or in a folder of it, that are not hidden."""
        found = {}
        for key in self.place.keys(under):
            with contextlib.suppress(FileNotFoundError):
                if "/." not in f"/{key}" and "-checkpoints-" not in key:
                    data = self.place.get(under + key)
                    found |= dict.fromkeys(self.inputs.results_in(data), data)
        return found

    def let_them_work(self, runs):
        enough = len(self.lab.notes()) + self.inputs.step
        until(lambda: len(self.lab.notes()) >= enough or not any(run.is_running for run in runs), "some work")
        self.seen |= self.read("out/")

    def strike(self):
        """Return once every runner has ended. The last to start is the only one that no edit comes after."""
        runs, frozen, ended = [self.start() for _ in range(3)], [], []
        for blow, edit in zip(self.chance.sample(BLOWS, 6), self.chance.sample(EDITS, 6), strict=True):
            self.let_them_work(runs)
            print(blow.name, "and", edit)
            (victim := runs.pop(0)).signal(blow)
            if blow == signal.SIGSTOP:
                frozen.append((victim, time.monotonic() + 2 * STALE_AFTER))
            else:
                ended.append(victim.wait(None))
            self.inputs.edit(edit, self.chance)
            runs.append(self.start())
        (early, stale_at), (late, _) = frozen
        self.let_them_work(runs)
        time.sleep(max(0, stale_at - time.monotonic()))
        early.signal(signal.SIGCONT)
        self.let_them_work(runs)
        self.lab.open_gate()
        last = runs.pop()
        ended += [run.wait(None) for run in (*runs, early)]
        last.wait()
        self.seen |= self.read("out/")
        late.signal(signal.SIGCONT)
        for run in (*ended, late.wait(None)):
            assert "Traceback" not in run.stderr
            is_stopped = run.code in (-signal.SIGKILL, -signal.SIGTERM, 128 + signal.SIGTERM)
            assert not run.code or is_stopped or re.search(self.inputs.complaint, run.stderr), run.stderr

    def assert_as_a_fresh_run(self):
        self.lab.command("redo", self.lab.out, "--orphans", "--yes")
        expected = [f"{name}: {text}" for name, text in self.inputs.texts.items()]
        found = [line["result"] for line in self.lab.collected()]
        assert found == (expected if isinstance(self.inputs, Table) else sorted(expected))
        self.inputs.assert_no_litter([key for key in self.place.keys("out/") if not key.startswith(layout.HOME)])

    def play(self):
        self.strike()
        self.assert_as_a_fresh_run()
        assert set(self.seen) - set(self.read("out/")) - set(self.read(f"out/{layout.ASIDE}/")) == set()
        known, before = self.inputs.known(self.lab.out, self.seen), len(self.lab.notes())
        for texts in (self.inputs.versions[0], self.chance.choice(self.inputs.versions[1:])):
            self.inputs.become(texts)
            self.start().wait()
            self.assert_as_a_fresh_run()
        assert known.intersection(self.lab.notes()[before:]) == set()
        assert len(known) >= self.inputs.count // 2
