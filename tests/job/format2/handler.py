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
    if name in os.environ.get("BAD", "").split():
        raise ValueError("a bad one")


def halve(row):
    visit(row["id"])
    return {"half": np.float32([int(row["id"]) / 2])}


def shout(path):
    visit(path.name)
    return path.read_text().upper()
