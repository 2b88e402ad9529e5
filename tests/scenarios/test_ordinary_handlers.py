"""Handlers as people write them for a plain loop: they draw, they print, and some of their items are slow."""

import sys
from collections import Counter

import pytest
from PIL import Image

from tests.lab import until

DRAWS = """
{at_the_top}
class Draw(shardrun.Handler):
    suffix = ".png"

    def predict(self, batch):
        return [int(path.read_text()) for path in batch]

    def save(self, grey, item, path):
        time.sleep(0.15)
        import matplotlib.pyplot as plt
        plt.figure(figsize=(1, 1))
        time.sleep(0.05)
        plt.imshow([[grey]], vmin=0, vmax=255, cmap="gray")
        plt.savefig(path)
        plt.close()
"""


@pytest.mark.slow
@pytest.mark.parametrize("at_the_top", ["import matplotlib.pyplot", ""])
def test_pictures_drawn_with_pyplot_are_their_own_items(lab, at_the_top):
    greys = range(0, 240, 30)
    lab.inputs({str(grey): str(grey) for grey in greys})
    lab.handler(DRAWS.format(at_the_top=at_the_top))
    lab.run(env={"MPLBACKEND": "agg"})
    drawn = [Image.open(lab.out / f"{grey}.png").convert("L").getpixel((50, 50)) for grey in greys]
    assert drawn == pytest.approx(list(greys), abs=2)


def test_drawing_in_several_loaders_gets_a_warning(lab):
    lab.inputs(2)
    lab.handler("""
        import matplotlib.pyplot as plt

        class Spectra(shardrun.Handler):
            def load(self, item):
                plt.figure()
                hold()

            def predict(self, batch):
                return batch
    """)
    run = lab.start("--loaders", 2, env={"MPLBACKEND": "agg"})
    until(lambda: "If load() draws, set load_threads = 1" in run.stderr)


def test_a_handler_can_ask_for_one_thread_in_each_stage(lab):
    lab.inputs(30)
    lab.handler("""
        import threading

        class Careful(shardrun.Handler):
            load_threads = save_threads = 1

            def load(self, item):
                note(f"load {threading.get_ident()}")
                time.sleep(0.02)

            def predict(self, batch):
                return batch

            def save(self, result, item, path):
                note(f"save {threading.get_ident()}")
                time.sleep(0.05)
                path.write_text("1")
    """)
    lab.run("--loaders", 4)
    assert sorted(lab.counts().values()) == [30, 30]


@pytest.mark.parametrize("talk", ["print(path, flush=True)", "subprocess.run(['echo', path], check=True)"])
def test_a_handler_goes_on_when_the_reader_of_its_prints_has_gone(lab, talk):
    names = lab.inputs(30)
    lab.handler(f"import subprocess\ndef work(path):\n    {talk}\n    hold()\n    return 1")
    script = '"$0" -m shardrun --retries 0 in out | { head -n 1; exec <&-; sleep 0.5; touch go; }; exit $PIPESTATUS'
    run = lab.start_program("bash", "-c", script, sys.executable).wait()
    assert run.stdout.strip().endswith(names[0]) and len(lab.outputs()) == 30


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_handler_goes_on_when_its_log_is_on_a_full_disk(lab):
    lab.inputs(3)
    lab.handler("def work(path): print(path, flush=True)")
    lab.start_program("sh", "-c", '"$0" -m shardrun in out >/dev/full', sys.executable).wait()
    assert len(lab.outputs()) == 3


SLOW_TOGETHER = """
def work(path):
    if "slow" in path.name:
        note(os.getpid())
        hold()
"""


@pytest.mark.parametrize(("runners", "workers"), [(1, 3), (3, 1)])
def test_idle_workers_take_the_items_that_wait_behind_a_slow_one(lab, runners, workers):
    lab.inputs([f"{at:04}" for at in range(600)] + [f"0400-slow-{at}" for at in range(3)])
    lab.handler(SLOW_TOGETHER)
    runs = [lab.start("--workers-per-gpu", workers)]
    until(lab.notes)
    runs += [lab.start("--workers-per-gpu", workers) for _ in range(runners - 1)]
    until(lambda: len(lab.notes()) == 3, "each slow item to be in a worker of its own")
    lab.open_gate()
    for run in runs:
        run.wait()
    assert set(Counter(lab.notes()).values()) == {1} and len(lab.outputs()) == 603
