import os
import signal
import time

import numpy as np


def visit(name):
    with open("calls", "a") as file:
        print(name, file=file)
    if name == os.environ.get("STOP"):
        os.killpg(0, signal.SIGTERM)
        time.sleep(60)
    if name == "bad":
        raise ValueError("a bad one")


def halve(row):
    visit(row["n"])
    return {"half": np.float32([int(row["n"]) / 2])}


def shout(path):
    visit(text := path.read_text())
    return text.upper()


def double(path):
    visit(text := path.read_text())
    return 2 * text
