"""`shardrun.map` in a real IPython kernel."""

import os
import re
from collections import Counter
from pathlib import Path

import pytest
from jupyter_client import KernelManager

from tests.lab import PATIENCE, ROOT, until

SETUP = """
import os, time
import pandas as pd, shardrun

df = pd.DataFrame({"text": [f"row {at}" for at in range(300)]}, index=range(1000, 1300)).sample(frac=1, random_state=0)
"""
FUNCTION = """
def shout(text):
    while os.path.exists("calls.log") and len(open("calls.log").readlines()) == 110 and not os.path.exists("go"):
        open("held", "w").close()
        time.sleep(0.01)
    with open("calls.log", "a") as file:
        file.write(text + "\\n")
    return {"label": text.upper()}
"""
CALL = 'df["label"] = shardrun.map(df["text"], model=shout, flat=True)["label"]'


class Notebook:
    def __init__(self, manager):
        self.manager, self.client, self.shown = manager, manager.client(), ""
        self.client.start_channels()
        self.client.wait_for_ready(PATIENCE)

    def run(self, cell, watch=lambda: None):
        """Return the name of the error that the cell raised, if it did. `watch` is called after each output."""

        def show(message):
            self.shown += message["content"].get("text", "") + "".join(message["content"].get("traceback", ()))
            watch()

        self.shown = ""
        reply = self.client.execute_interactive(cell, timeout=PATIENCE, output_hook=show, stop_on_error=False)
        return reply["content"].get("ename")

    def passes(self, *cells):
        for cell in cells:
            assert self.run(cell) is None, self.shown


@pytest.fixture
def notebook(tmp_path):
    manager = KernelManager(ip="127.0.0.1", connection_file=str(tmp_path / "kernel.json"))
    manager.start_kernel(env=os.environ | {"PYTHONPATH": str(ROOT), "IPYTHONDIR": str(tmp_path / "ipython")})
    try:
        yield (notebook := Notebook(manager))
        notebook.client.stop_channels()
    finally:
        manager.shutdown_kernel(now=True)


def calls():
    return Counter(Path("calls.log").read_text().splitlines())


def test_after_an_interrupt_and_an_edit_no_finished_row_is_computed_again(notebook):
    notebook.passes(SETUP, FUNCTION)
    interrupts = iter([notebook.manager.interrupt_kernel])

    def interrupt_once_the_bar_has_moved():
        if re.search(r"\r *[1-9]\d%\|.*\| \d+/300 rows", notebook.shown):
            until(Path("held").exists)
            next(interrupts, list)()

    assert notebook.run(CALL, interrupt_once_the_bar_has_moved) == "KeyboardInterrupt", notebook.shown
    assert calls().total() == 110
    assert notebook.shown.count("can join by making the same call") == 1
    finished = list(calls())[:10]
    Path("go").touch()
    notebook.passes(f'df.loc[df["text"].isin({finished}), "text"] += " edited"', FUNCTION, CALL)
    assert "reused 100 and computed 200" in notebook.shown and "rows.jsonl" not in notebook.shown
    notebook.passes('assert (df["label"] == df["text"].str.upper()).all() and list(df.index) != sorted(df.index)')

    notebook.manager.restart_kernel(now=True)
    notebook.client.wait_for_ready(PATIENCE)
    notebook.passes(SETUP, FUNCTION, CALL)
    assert len(calls()) == calls().total() == 310

    notebook.passes(FUNCTION.replace("upper", "title"), CALL, 'assert (df["label"] == df["text"].str.title()).all()')


def test_an_async_function_runs_beside_the_kernels_own_loop(notebook):
    notebook.passes("import asyncio, shardrun\nasync def twice(n): return await asyncio.sleep(0, 2 * n)")
    notebook.passes("await asyncio.sleep(0); assert shardrun.map([1, 2], model=twice) == [2, 4]")
    notebook.passes("await asyncio.sleep(0); assert shardrun.map([3], model=twice, debug=True) == [6]")
    notebook.passes("async def wait(n): print('begun', flush=True); await asyncio.sleep(n)")
    interrupts = iter([notebook.manager.interrupt_kernel])
    cell = "shardrun.map([600], model=wait, debug=True)"
    assert notebook.run(cell, lambda: "begun" in notebook.shown and next(interrupts, list)()) == "KeyboardInterrupt"
    notebook.passes("assert shardrun.map([4], model=twice, debug=True) == [8]")
