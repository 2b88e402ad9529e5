"""What the tests of --cut, of files for parts, of joins and of stretches share: a text's lines as its parts."""

import json
import signal

from tests.lab import until

WORDS = """
def words(item):
    note(f"cut {item.name}")
    for at, word in enumerate(item.read_bytes().decode().split()):
        if word == "uncut":
            raise ValueError("cannot be cut")
        yield {"at": at}, word

def listing(item, parts, path):
    if (HERE / "bad join").exists():
        raise KeyError("no good")
    note("join")
    path.write_text(" ".join(f"{fields['at']}={result}" for fields, result in parts))

def shout(path):
    word = path.read_text()
    if word == "stop":
        note("held")
        hold()
    if word == "bad" and not (HERE / "fixed").exists():
        raise ValueError("no good")
    if word == "fatal":
        os.kill(os.getpid(), signal.SIGSEGV)
    note(word)
    return word.upper().encode() if os.environ.get("BYTES") else word.upper()
"""
CUT = ("--cut", "handler.py:words")
JOIN = ("--join", "handler.py:listing")


def computed(lab):
    """Return the words that the model has finished since the last call."""
    notes = [each for each in lab.notes() if each not in ("held", "join") and not each.startswith("cut ")]
    (lab.path / "notes").unlink(missing_ok=True)
    return sorted(notes)


def lines(lab, name):
    return [json.loads(line) for line in (lab.out / name).read_text().splitlines()]


def texts(lab, suffix):
    return {name: (lab.out / name).read_text() for name in lab.outputs() if name.endswith(suffix)}


def stop_when_held(lab, *options, after=lambda: True):
    run = lab.start("--loaders", 1, *options)  # with more, the held part may overtake the one before it
    until(lambda: "held" in lab.notes() and after())
    run.signal(signal.SIGTERM)
    run.wait(143)
