"""`--frames`, `--pages` and a `PartsHandler`: one input, one output, and a line for each part."""

import io
import json
import os
import signal
import tarfile

import numpy as np
import pyarrow.parquet as pq
import pytest

from benchmarks.media import grey_frames, pdf, write_video
from tests.lab import until
from tests.services.engine import StandInEngine

TEXT = """
class Text(shardrun.Handler):
    batch_size = 1

    def load(self, item):
        return item, shardrun.read_text(item)

    def predict(self, batch):
        for item, text in batch:
            if "stop" in text:
                note("held")
                hold()
            if "bad" in text and not (HERE / "fixed").exists():
                raise ValueError("no good")
            if "fatal" in text:
                os.kill(os.getpid(), signal.SIGSEGV)
            note(text)
        return [text for _, text in batch]
"""
GREY = """
class Grey(shardrun.Handler):
    batch_size = 1

    def load(self, item):
        return item.part["frame"], round(shardrun.read_image(item).getpixel((0, 0))[0] / 10)

    def predict(self, batch):
        if batch[0][0] == 300:
            note("held")
            hold()
        note(batch[0][0])
        return [grey for _, grey in batch]
"""


def lines(lab, name):
    return [json.loads(line) for line in (lab.out / name).read_text().splitlines()]


def stop_when_held(lab, *options):
    run = lab.start("--loaders", 1, *options)  # with more, the held part may overtake the one before it
    until(lambda: "held" in lab.notes())
    run.signal(signal.SIGTERM)
    run.wait(143)
    lab.open_gate()


def repeated(lab):
    return [what for what, count in lab.counts().items() if count > 1 and what != "held"]


@pytest.mark.fresh
def test_a_plain_function_gets_each_frame_as_a_png_and_nothing_is_left_on_the_disk(lab):
    lab.handler("""
        def work(path):
            from PIL import Image
            note(path)
            return [Image.open(path).format, round(Image.open(path).getpixel((0, 0))[0] / 10)]
    """)
    write_video(lab.inp / "sub/a.mp4", grey_frames(30), 10)
    lab.inputs({"notes.txt": "not a video", "cut.mp4": (lab.inp / "sub/a.mp4").read_bytes()[:-99]})
    said = lab.run("--frames", "1200ms", code=1).stderr
    assert lines(lab, "sub/a.mp4.jsonl") == [
        {"time": time, "frame": frame, "result": ["PNG", frame]} for time, frame in ((0, 0), (1.2, 12), (2.4, 24))
    ]
    assert "cut.mp4 is cut off" in said and "3 of 4 frames done, 1 failed" in said
    assert [(each["item"], each.get("frame")) for each in lab.collected()] == [
        ("cut.mp4", None), ("sub/a.mp4", 0), ("sub/a.mp4", 12), ("sub/a.mp4", 24),
    ]  # fmt: skip
    assert lab.status()["rows"] == {"total": 4, "done": 3, "failed": 1}
    assert not any(map(os.path.exists, lab.notes()))
    assert "was made with --frames 1.2, and this run has --frames all" in lab.run("--frames", "all", code=2).error
    assert "one of the job's outputs" in lab.command("collect", "out", "out/all.jsonl", code=2).error
    lab.command("report", "out", "page.html")
    assert "frame=12" in (lab.path / "page.html").read_text()


def test_forty_pdfs_with_eight_loaders_give_every_page_once_and_share_batches(lab):
    lab.handler("""
        class Both(shardrun.Handler):
            def load(self, item):
                return item.name, shardrun.read_text(item), shardrun.read_image(item).size

            def predict(self, batch):
                note(len({name.partition(",")[0] for name, _, _ in batch}))
                return [[text, *size] for _, text, size in batch]
    """)
    pages = {f"{at:02}.pdf": [f"File {at} page {page + 1}" for page in range(1 + at % 7)] for at in range(40)}
    lab.inputs({name: pdf(texts) for name, texts in pages.items()})
    lab.run("--pages", "--dpi", 36, "--loaders", 8, "--batch-size", 16)
    assert lab.files() == [f"{name}.jsonl" for name in pages]
    assert lab.collected() == [
        {"item": name, "page": at, "result": [text, 306, 396]}
        for name in pages
        for at, text in enumerate(pages[name], 1)
    ]
    assert max(map(int, lab.notes())) > 2


def test_a_bad_page_costs_its_line_and_retry_runs_only_that(lab):
    lab.handler(TEXT)
    lab.inputs({"a.pdf": pdf(["one", "bad", "", "fatal", "five"]), "locked.pdf": pdf(["x"], is_encrypted=True)})
    said = lab.run("--pages", "--drop-extension", code=1).stderr
    assert "a.pdf (page=2) failed: ValueError: no good" in said and "locked.pdf is encrypted" in said
    found = [line.get("result") or line["error"] for line in lines(lab, "a.jsonl")]
    assert all(
        words in each for words, each in zip(["one", "no good", "is blank", "SIGSEGV", "five"], found, strict=True)
    )
    lab.open_gate("fixed")
    assert "1 failure and 3 failed pages" in lab.command("retry", "out").stderr
    lab.inputs({"locked.pdf": pdf(["open"])})
    lab.run("--pages", "--drop-extension", code=1)
    assert [each.get("result") for each in lab.collected()] == ["one", "bad", None, None, "five", "open"]
    assert (lab.counts()["one"], lab.checkpoints()) == (1, [])
    lab.command("redo", "out", "--match", "a.pdf", "-y")
    assert lab.files() == ["locked.jsonl"]


def test_after_sigterm_a_pdf_goes_on_where_it_stopped(lab):
    lab.handler(TEXT)
    texts = [f"page {at}" + " stop" * (at == 150) for at in range(1, 201)]
    lab.inputs({"a.pdf": pdf(texts)})
    stop_when_held(lab, "--pages")
    assert lab.outputs() == [] and lab.status()["rows"]["done"] == len(lab.collected("--partial")) == 149
    lab.run("--pages")
    assert [line["result"] for line in lines(lab, "a.pdf.jsonl")] == texts
    assert (repeated(lab), lab.files()) == ([], ["a.pdf.jsonl"])


def test_after_sigterm_a_video_goes_on_where_it_stopped(lab):
    lab.handler(GREY)
    write_video(lab.inp / "a.mkv", grey_frames(500), 25, g="40")
    stop_when_held(lab, "--frames", "0.12")
    lab.run("--frames", "0.12")
    assert [(line["frame"], line["result"]) for line in lines(lab, "a.mkv.jsonl")] == [
        (n, n % 25) for n in range(0, 500, 3)
    ]
    assert repeated(lab) == []


@pytest.mark.parametrize("options", [(), ("--pack", 5)])
def test_nothing_is_kept_of_a_file_that_was_replaced_meanwhile(lab, options):
    lab.handler(TEXT)
    lab.inputs({"a.pdf": pdf(["old 1", "old 2", "old 3", "stop"])})
    stop_when_held(lab, "--pages", *options)
    lab.inputs({"a.pdf": pdf(["new 1", "new 2"])})
    lab.run("--pages", *options)
    assert [each["result"] for each in lab.collected()] == ["new 1", "new 2"]


def test_nor_of_one_that_is_replaced_while_it_runs_or_before_a_retry(lab):
    lab.handler(TEXT)
    lab.inputs({"a.pdf": pdf(["old 1", "stop", "old 3"])})
    run = lab.start("--pages")
    until(lambda: "held" in lab.notes())
    lab.inputs({"a.pdf": pdf(["new 1", "bad"])})
    lab.open_gate()
    run.wait(1)
    assert [each.get("result") for each in lab.collected()] == ["new 1", None]
    lab.command("retry", "out")
    lab.inputs({"a.pdf": pdf(["newest 1", "newest 2"])})
    lab.run("--pages")
    assert [each["result"] for each in lab.collected()] == ["newest 1", "newest 2"]


def test_pages_of_files_in_a_table_keep_their_results_when_an_earlier_file_is_fixed(lab):
    lab.handler(TEXT)
    lab.inputs({"t.csv": "id,file\n1,a.pdf\n2,b.pdf\n3,c.pdf\n", "a.pdf": pdf(["a1"]), "c.pdf": pdf(["c1", "c2"])})
    options = ("--split", 10, "--from", "file", "--keep", "id", "--pages")
    lab.run(*options, code=1)
    lab.command("retry", "out")
    lab.inputs({"b.pdf": pdf(["b1", "b2", "b3"])})
    lab.run(*options)
    expected = [("1", 1, "a1"), ("2", 1, "b1"), ("2", 2, "b2"), ("2", 3, "b3"), ("3", 1, "c1"), ("3", 2, "c2")]
    assert [(each["id"], each["page"], each["result"]) for each in lab.collected()] == expected
    assert repeated(lab) == []


def test_retry_keeps_the_pages_of_a_file_that_has_gone_since(lab):
    lab.handler(TEXT)
    lab.inputs({"t.csv": "id,file\n1,a.pdf\n2,b.pdf\n3,c.pdf\n", "a.pdf": pdf(["a1", "a2"]), "b.pdf": pdf(["b1"])})
    options = ("--split", 10, "--from", "file", "--pages")
    lab.run(*options, code=1)
    (lab.inp / "a.pdf").unlink()
    lab.inputs({"c.pdf": pdf(["c1"])})
    lab.command("retry", "out")
    lab.run(*options)
    assert [each["result"] for each in lab.collected()] == ["a1", "a2", "b1", "c1"]


@pytest.mark.parametrize(
    ("deed", "options", "error"),
    [("hold()", ("--timeout", 1), "Timed out"), ("signal.raise_signal(signal.SIGSEGV)", ("--pack", 3), "SIGSEGV")],
)
def test_a_file_that_hangs_or_crashes_as_it_is_cut_fails_alone(lab, deed, options, error):
    lab.handler(f"""
        class Words(shardrun.PartsHandler):
            batch_size = 1

            def parts(self, item):
                for word in shardrun.read_text(item).split():
                    if word == "fatal":
                        {deed}
                    yield {{}}, word

            def predict(self, batch):
                return [path.read_text() for path in batch]
    """)
    lab.inputs({"a.txt": "a1 a2", "b.txt": "b1 b2 fatal b4", "c.txt": "c1"})
    lab.run(*options, code=1)
    records = lab.collected()
    assert [each["result"] for each in records if each["item"] != "b.txt"] == ["a1", "a2", "c1"]
    assert [(each["item"], error in each["error"]) for each in records if "error" in each] == [("b.txt", True)]


def test_pages_of_files_in_an_archive(lab):
    lab.handler(TEXT)
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, data in {"a.pdf": pdf(["a1", "a2"]), "b.pdf": b"rubbish", "c.txt": b"no"}.items():
            (info := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(info, io.BytesIO(data))
    lab.inputs({"s.tar": file.getvalue()})
    lab.run("--pack", 10, "--pages", code=1)
    found = [(each["item"], each.get("page"), each.get("result")) for each in lab.collected()]
    assert found == [("s.tar/a.pdf", 1, "a1"), ("s.tar/a.pdf", 2, "a2"), ("s.tar/b.pdf", None, None)]


TILES = """
import numpy as np

class Tiles(shardrun.PartsHandler):
    include = ("*.npy",)
    batch_size = 1

    def parts(self, item):
        slide = np.load(item.path)
        for y in range(len(slide)):
            yield {"y": y}, lambda y=y: note(f"{item.name} {y}") or slide[y : y + 1]

    def load(self, item):
        if item.part["y"] == 1200:
            note("held")
            hold()
        return shardrun.read_image(item).getpixel((0, 0))[0]

    def predict(self, batch):
        return [np.full(2000, value, np.float32) for value in batch]
"""


def test_a_handler_cuts_its_own_parts_and_more_results_than_are_held_go_on_after_a_stop(lab):
    lab.handler(TILES)
    np.save(file := io.BytesIO(), (np.arange(1500) % 256).astype(np.uint8)[:, None])
    lab.inputs({"slide.npy": file.getvalue()})
    stop_when_held(lab, "--loaders", 1)
    done = lab.status()["rows"]["done"]
    assert "1,500 of 1,500 parts done" in lab.run().stderr and done > 1100
    table = pq.ParquetFile(lab.out / "slide.npy.parquet")
    assert table.num_row_groups > 1 and table.schema_arrow.names == ["part", "y", "result", "error"]
    assert [(row["y"], row["result"][-1]) for row in table.read().to_pylist()] == [(y, y % 256) for y in range(1500)]
    assert len(repeated(lab)) <= 1200 - done
    assert "made no new output" in lab.run().stderr


def test_a_released_handler_with_a_method_called_parts_is_not_cut(lab):
    lab.handler("""
        class Old(shardrun.Handler):
            def parts(self, item):
                yield {}, "never"

            def predict(self, batch):
                return [{"text": path.read_text()} for path in batch]
    """)
    names = lab.inputs(2)
    lab.run()
    lab.assert_complete(names)


def test_a_language_model_gets_pages_as_images_or_as_text(lab):
    lab.inputs({"a.pdf": pdf(["one", "two"])})
    with StandInEngine() as engine:
        model = ("--model", "llm:m", "--endpoint", engine.url, "--pages", "--dpi", 20)
        lab.run(*model, "-o", "prompt=Sum up: {text}")
        assert [each["result"]["text"] for each in lab.collected()] == ["re: Sum up: one", "re: Sum up: two"]
        lab.out = lab.path / "drawn"
        lab.run(*model, "-o", "prompt=Write this as Markdown.")
        assert engine.asked[-1].body["messages"][0]["content"][0]["image_url"]["url"].startswith("data:image/png")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--frames", "often"), "such as 1s"),
        (("--frames", "1s", "--pages"), "--frames does not go with --pages"),
        (("--dpi", 72), "--dpi is for --pages"),
        (("--pages", "--pack", 5, "--suffix", ".txt"), "can be .jsonl or .parquet"),
        (("--frames", "1s"), "of a type that --frames takes"),
        (("--model", "timm:resnet18", "--suffix", ".csv"), "No built-in model writes '.csv'"),
    ],
)
def test_what_does_not_go_together_is_refused(lab, options, message):
    lab.handler(TEXT)
    lab.inputs({"a.pdf": pdf(["one"])})
    assert message in lab.run(*options, code=2).error
