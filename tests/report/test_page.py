"""The report of real runs."""

import http.server
import os
import re
import shutil
import subprocess
import threading

import pytest

from shardrun.errors import UsageError
from shardrun.report import write_report
from tests.lab import Lab, until
from tests.report.pages import Page, add_runner, beat, report

MARKUP = "<img src=x onerror=f()>.txt"
HANDLER = """
def work(path):
    if "bad" in path.name:
        raise ValueError(f"</pre><script>f()</script> in {path.name}")
    if path.name == "slow.txt" and not (HERE / "go").exists():
        note("held")
        hold()
    return {"<b>": path.read_text()}
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """One runner was killed, and another took over. Names, inputs, results and errors all hold markup."""
    with Lab(tmp_path_factory.mktemp("job")) as lab:
        lab.inputs([MARKUP, "bad1.txt", f"bad2{MARKUP}", "slow.txt", "esc\x1b[2J\u202e.txt", os.fsdecode(b"\xff.txt")])
        lab.handler(HANDLER)
        first = lab.start()
        until(lab.notes)
        first.kill()
        lab.open_gate()
        lab.run(code=1)
        yield lab


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in (folder, *folder.rglob("*"))}


def test_the_command_writes_one_file_and_leaves_out_unchanged(job):
    before = snapshot(job.out)
    run = job.command("report", "out", "new/page.html")
    assert run.stderr.startswith("Wrote new/page.html")
    assert os.listdir(job.path / "new") == ["page.html"]
    assert snapshot(job.out) == before


def test_it_shows_the_counts_the_death_the_takeover_and_the_causes(job):
    page = report(job)
    assert "finished with failures" in page.text and "4 of 6 items done" in page.text
    assert (len(page.all("g", "lane")), len(page.all("path", "death"))) == (2, 1)
    assert page.all("path", "takeover") and page.all("path", "area rate") and page.all("path", "stage predict")
    assert len(page.all("div", "cause")) == 1 and "2 failures, by cause" in page.text
    assert "GPU use" not in page.text


def test_names_and_errors_are_text_whatever_they_hold(job):
    page = report(job)
    assert sorted(page.samples()) == [MARKUP, "\\xff.txt", "esc\\x1b[2J\\u202e.txt", "slow.txt"]
    assert "</pre><script>f()</script> in bad1.txt" in page.text
    assert not page.all("img") and not page.all("script")
    assert not re.search("[\x1b\u202e]", page.html)


def test_in_a_browser_markup_in_a_name_is_text_and_nothing_is_fetched(job, tmp_path):
    if not (browser := next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)):
        pytest.skip("Chromium is not installed")
    # Without its policy, which would hide a lapse in escaping.
    html, removed = re.subn(r'<meta http-equiv="Content-Security-Policy"[^>]*>', "", report(job).html)
    asked = []

    class Server(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(html.encode())

    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    words = [f"--{flag}" for flag in (*flags.split(), "disable-sync", "dump-dom", f"user-data-dir={tmp_path}")]
    words += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    words += ["--no-sandbox"] * (os.geteuid() == 0)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/report.html"
        shown = subprocess.run([browser, *words, url], capture_output=True, text=True, timeout=120)
        server.shutdown()
    page = Page(shown.stdout)
    assert MARKUP in page.samples(), shown.stderr
    assert (removed, asked, page.all("img"), page.all("script")) == (1, ["/report.html"], [], [])
    links = [value for _, found in page.tags for name, value in found.items() if name in ("src", "href")]
    assert links == ["data:,"] and not re.search(r"url\(|@import", html)


def test_a_file_that_cannot_be_the_report_is_refused(job):
    for file, words in ((job.out / "slow.txt.json", "ends in .html"), (job.inp / "slow.txt/a.html", "Cannot write")):
        with pytest.raises(UsageError, match=words):
            write_report(str(job.out), file)
    with pytest.raises(UsageError, match="holds no job"):
        write_report(str(job.inp), job.path / "a.html")
    with pytest.raises(UsageError, match="IN does not exist"):
        report(job, str(job.path / "nowhere"))


def test_the_report_never_replaces_an_output(lab):
    lab.inputs(["a"])
    lab.run("--suffix", ".html", "--", "cat", "{in}")
    with pytest.raises(UsageError, match="pass for one of the job's outputs"):
        write_report(str(lab.out), lab.out / "a.html")


def test_a_failed_write_keeps_the_earlier_report(job, tmp_path, monkeypatch):
    def full(fd):
        raise OSError(28, "No space left on device")

    (file := tmp_path / "report.html").write_text("earlier")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UsageError, match="No space left"):
        write_report(str(job.out), file)
    assert (os.listdir(tmp_path), file.read_text()) == (["report.html"], "earlier")


def test_hundreds_of_runners_make_a_small_page_that_keeps_the_dead(job, lab):
    shutil.copytree(job.out, lab.out)
    shutil.rmtree(lab.out / ".shardrun/runners")
    (lab.out / ".shardrun/runners").mkdir()
    assert not report(lab).all("g", "lane")
    for at in range(200):
        state, started = "running" if at == 177 else "ended", 1e9 + at + 3 * 86400 * (at >= 100)
        add_runner(lab, beat(f"r{at}", started, 3600, 1000, state, utilisation=80, host=f"<node{at}>"))
    page = report(lab)
    assert len(page.html) < 100_000
    assert (len(page.all("g", "lane")), len(page.all("path", "death"))) == (40, 1)
    assert all(words in page.text for words in ("40 of 200 runners", "<node177>", "2d23h pause", "80 %"))
    assert page.all("path", "area gpu") and page.all("path", "area count")
