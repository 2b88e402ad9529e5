"""The manual's examples work, and its links lead somewhere."""

import os
import re
import shlex
import sys
from importlib.resources import files

import pytest

from shardrun.cli import COMMANDS, shardrun
from shardrun.cli.options import given
from shardrun.config.loading import gather
from tests.cluster.standin import Site
from tests.docs import reference
from tests.lab import ROOT
from tests.services.engine import StandInEngine

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- run -->\n)?```(\w*)\n(.*?)```", re.DOTALL)
FILE = re.compile(r"# (\w+\.(?:py|toml))\n")


@pytest.fixture
def engine():
    with StandInEngine() as engine:
        yield engine


def each_page(pages=PAGES):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.mark.slow
@each_page([page for page in PAGES if "<!-- run -->\n```" in page.read_text()])
def test_marked_examples_run(lab, engine, page):
    coffee = files("skimage.data").joinpath("coffee.png").read_bytes()
    lab.inp = lab.path
    lab.inputs({"texts/a.txt": "a needle here\n", "texts/b.txt": "only hay\n", "photos/coffee.png": coffee})
    lab.inputs({f"photos/trip/{at}.png": coffee for at in range(2)})
    lab.inputs({"reviews.csv": "id,text\n007,Fine\n008,Poor\n"})
    (lab.path / "examples").symlink_to(ROOT / "examples")
    site = Site(lab)
    site.install("torque")
    site.hide_real_commands()
    lab.env["PATH"] = os.pathsep.join((str(site.bin), os.path.dirname(sys.executable), os.environ["PATH"]))
    lab.env["SHARDRUN_GPUS"] = "none"
    for _, language, code in (block for block in BLOCK.findall(page.read_text()) if block[0]):
        if name := FILE.match(code):
            (lab.path / name[1]).write_text(code.replace("https://api.example.com/v1", engine.url))
        else:
            lab.start_program(*([sys.executable] if language == "python" else ["bash", "-e"]), "-c", code).wait()
        if code.startswith("shardrun submit"):
            site.start_task().wait()


@each_page()
def test_every_command_parses(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in filter(None, (FILE.match(code) for _, _, code in BLOCK.findall(page.read_text()))):
        (tmp_path / name[1]).write_text(name.string)
    code = "".join(code for _, language, code in BLOCK.findall(page.read_text()) if language in ("sh", "console", ""))
    for line in re.findall(r"^(?:\$ |exec )?shardrun (.*)", code.replace("\\\n", " "), re.MULTILINE):
        words = shlex.split(re.split(r" [|&>]", line)[0], comments=True)
        name = words.pop(0) if words[0] in COMMANDS else "run"
        with shardrun.get_command(None, name).make_context(name, words) as context:
            if name == "run":
                gather(given({key: value for key, value in context.params.items() if key not in ("source", "out")}))


@each_page()
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], (
                target,
                anchor,
            )


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []


def test_the_reference_is_up_to_date():
    assert reference.PAGE.read_text() == reference.text(), "run: make docs"
