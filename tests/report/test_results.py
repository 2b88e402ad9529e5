"""The top of the page: labels, the least sure, and inputs that have to be made again to be shown."""

import json
import re

import numpy as np
import pytest

from benchmarks.media import grey_frames, pdf, write_video
from shardrun.job.sinks.sink import Found
from shardrun.report.labels import summarise
from shardrun.report.views import of_value
from tests.lab import numbered
from tests.report.pages import Page, report
from tests.report.test_samples import GREY
from tests.runner.threads import run  # noqa: F401
from tests.services.engine import StandInEngine, answer

SCORED = """
def work(given):
    number = int(given["id"] if isinstance(given, dict) else given.stem)
    best = {"label": "<cat>" if number % 4 else "dog", "score": 0.5 + number * 7 % 40 / 100}
    return {"predictions": [best, {"label": "second", "score": 0.01}]}
"""


def section(page, name):
    return Page(re.search(rf'(?s)<section id="{name}">.*?</section>', page.html)[0])


@pytest.mark.parametrize("are_rows", [False, True])
def test_the_page_opens_with_the_labels_and_the_least_sure_and_has_no_empty_section(lab, are_rows, monkeypatch):
    lab.inputs({"t.csv": numbered(40)} if are_rows else 40)
    lab.handler(SCORED)
    lab.run(*("--split", 7) * are_rows)
    page = report(lab)
    assert [each["id"] for each in page.all("section")] == [
        *("summary", "labels", "least-sure", "samples", "throughput", "runners", "stages")
    ]
    assert re.search("in all 40 results.* <cat> 30 75 % dog 10 25 %$", section(page, "labels").text)
    numbers = [0, 23, 6, 29, 12, 35]
    least_sure = section(page, "least-sure").samples()
    assert list(least_sure) == [f"t.csv, row {at}" if are_rows else f"{at:05}.txt" for at in numbers]
    assert ("word 23" if are_rows else "'00023.txt'") in list(least_sure.values())[1].text
    assert " 0 ms" not in page.text
    monkeypatch.setattr("shardrun.job.sinks.file.MOST_SAMPLED", 18)
    monkeypatch.setattr("shardrun.job.sinks.lines.MOST_SAMPLED", 18)
    assert "a sample of 18 of the 40 results" in report(lab).text


@pytest.mark.parametrize("options", [{}, {"pack": 5}, {"split": 5, "from_": "file"}])
def test_frames_are_pictures_of_those_very_frames(lab, run, options):
    write_video(lab.inp / "a.mp4", grey_frames(24), 2)
    lab.inputs({"t.csv": "id,file\n1,a.mp4\n"})
    run(lambda _: 1, frames="2s", **options)
    samples = report(lab).samples()
    greys = {int(re.search(r"frame=(\d+)", name)[1]): np.mean(each.pictures()[0]) for name, each in samples.items()}
    assert greys == pytest.approx({frame: 10 * frame for frame in range(0, 24, 4)}, abs=3)


def test_pages_are_pictures_and_a_file_that_has_gone_is_said_to_have(lab, run):
    lab.inputs({"a.pdf": pdf(["", "MMMM " * 900]), "b.pdf": pdf(["x"])})
    run(lambda _: 1, pages=True)
    (lab.inp / "b.pdf").unlink()
    samples = report(lab).samples()
    blank, full = (np.mean(samples[f"a.pdf (page={page})"].pictures()[0]) for page in (1, 2))
    assert blank > 254 > 230 > full and "b.pdf does not exist" in samples["b.pdf (page=1)"].text


def test_every_box_is_counted_and_drawn(lab, run):
    lab.inputs({"a.png": GREY, "b.png": GREY})
    box = {"label": "<猫>", "score": 0.9, "box": {"xmin": 400, "ymin": 100, "xmax": 700, "ymax": 500}}
    run(lambda path: [box, box] if path.stem == "a" else [])
    page = report(lab)
    sample = page.samples()["a.png"]
    assert [each["style"].partition("inset: ")[2] for each in sample.all("span", "box")] == [
        "16.7% 12.5% 16.7% 50.0%"
    ] * 2
    assert sample.html.count("<b>&lt;猫&gt;</b></span>") == 2 and len(sample.pictures()) == 1
    assert "<猫> 2 100 %" in page.text and page.samples()["b.png"].text == "nothing found"


def test_failures_come_before_the_results(lab, run):
    lab.inputs({"t.csv": numbered(6)})
    run(lambda row: 1 / (row["id"] != "4"), split=6)
    page = report(lab)
    assert [each["id"] for each in page.all("section")][:3] == ["summary", "failures", "samples"]
    assert next(iter(page.samples())) == "t.csv, row 4"


def test_odd_results_are_shown_as_they_are():
    array = np.ones(3)
    odd = [{"text": "a", "finish_reason": "stop", "json": array}, {"text": array, "finish_reason": array}]
    odd += [{"label": array, "score": 1}, {"label": "a", "score": 10**400}, {"labels": [1], "scores": [array]}]
    odd += [[{"label": "a", "score": float("nan"), "box": {"xmin": "a"}}], {"labels": [], "scores": []}]
    assert all(of_value(result).text for result in odd)
    assert summarise(Found("a", {"result": result}) for result in odd).least_sure == []


def test_prompts_stand_beside_answers_whose_fields_are_counted(lab):
    lab.inputs({"t.csv": numbered(8), "a.png": GREY})
    (lab.path / "s.json").write_text('{"type": "object"}')
    with StandInEngine(lambda asked: answer(json.dumps({"odd": "1" in asked.prompt, "why": asked.prompt}))) as engine:
        model = ("--model", "llm:m", "--endpoint", engine.url, "-o", "schema=s.json")
        lab.run(*model, "--split", 4, "-o", "prompt=Judge <{text}>")
        page = report(lab)
        lab.out = lab.path / "captions"
        lab.run(*model, "-o", "prompt=Describe.")
    assert page.samples()["t.csv, row 1"].text == 'Judge <word 1> the prompt odd: true why: "Judge <word 1>"'
    assert section(page, "labels").text.endswith("odd false 7 88 % true 1 12 %") and "24 tokens in answers" in page.text
    caption = report(lab).samples()["a.png"]
    assert len(caption.pictures()) == 1 and caption.text.startswith("Describe. the prompt")
