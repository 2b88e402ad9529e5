import os
import signal


def shout(path):
    if path.name == os.environ.get("DIE_AT"):
        os.killpg(0, signal.SIGKILL)
    if path.name == "bad.txt":
        raise ValueError("a bad item")
    return {"text": path.read_text().upper()}


def double(row):
    return {"twice": 2 * int(row["n"])}
