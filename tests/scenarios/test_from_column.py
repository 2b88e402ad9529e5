"""`--from`: tables whose cells give files, as paths, URLs or bytes."""

import json
import sys
import threading
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks import inputs
from shardrun.cutters.referenced import StorageItem
from shardrun.errors import ItemError
from shardrun.remote.hosts import AT_ONCE_PER_HOST
from shardrun.storage import open_input
from tests.services.engine import StandInEngine
from tests.services.web import Web, closed  # noqa: F401

FROM = ("--split", 100, "--from", "file")
CONTENT = """
class Content(shardrun.Handler):
    def load(self, item):
        return item.read_bytes().decode()[:20]

    def predict(self, batch):
        return batch
"""


def echo(request):
    return request.path[1:].encode()


@pytest.fixture
def web(lab):
    lab.handler(CONTENT)
    lab.env["_SHARDRUN_PATIENCE"] = "20"
    with Web(echo) as web:
        yield web


def table(lab, cells):
    lab.inputs({"t.jsonl": "".join(json.dumps({"id": at, "file": cell}) + "\n" for at, cell in enumerate(cells))})


def outcomes(lab):
    return [each.get("result") or each["error"] for each in lab.collected()]


def assert_nothing_blamed(lab):
    assert (lab.status()["failed"], lab.status()["rows"]["failed"], lab.placeholders()) == (0, 0, [])


def test_paths_urls_and_bytes_give_the_labels_of_the_files_themselves(lab):
    photos = inputs.made_up_photos(lab.path / "photos")[:6]
    model = ("--model", inputs.free_classifier(lab.path / "m.onnx"), "-o", "preprocess=imagenet")
    lab.inp = inputs.repeat(lab.path / "few", photos, 6)
    lab.run(*model)
    expected = [each["result"] for each in lab.collected()]
    assert len({json.dumps(each) for each in expected}) == 6
    with Web(lambda request: (lab.path / "photos" / request.path[1:]).read_bytes()) as web:
        columns = {
            "relative": [f"../photos/{each.name}" for each in photos],
            "absolute": list(map(str, photos)),
            "urls": [f"{web.url}/{each.name}" for each in photos],
            "bytes": [each.read_bytes() for each in photos],
            "hugging-face": [{"bytes": each.read_bytes(), "path": None} for each in photos],
            "hugging-face-paths": [{"bytes": None, "path": str(each)} for each in photos],
        }
        lab.inp, lab.out = lab.path / "tables", lab.path / "from"
        lab.inp.mkdir()
        for name, cells in columns.items():
            pq.write_table(pa.table({"caption": ["x"] * 6, "File": cells}), lab.inp / f"{name}.parquet")
        assert "Add --from File" in lab.run(*model, "--split", 4, code=2).error
        lab.run(*model, "--split", 4, "--from", "file")
    assert [each["result"] for each in lab.collected()] == expected * len(columns)


def test_a_handler_has_the_row_and_a_path_and_bad_cells_cost_their_rows(lab):
    lab.handler("""
        class Both(shardrun.Handler):
            def load(self, item):
                return f"{item.row['id']} {item.path.read_text()}"

            def predict(self, batch):
                return batch
    """)
    lab.inputs({"é *.dat": "here"})
    table(lab, ["é *.dat", "gone.dat", "", None, 7, "/dev/zero"])
    lab.run(*FROM, code=1)
    words = ["0 here", "gone.dat does not exist", "is empty", "is empty", "of type int", "is a device"]
    assert all(map(str.__contains__, outcomes(lab), words)), outcomes(lab)
    lab.out = lab.path / "other"
    assert "Did you mean 'file'" in lab.run("--split", 5, "--from", "files", code=2).error


@pytest.mark.skipif(sys.platform == "darwin", reason="its filesystem takes either spelling")
def test_a_path_whose_accents_are_encoded_otherwise_than_on_disk_says_so(lab):
    lab.handler("def read(path):\n    return path.read_text()\n")
    lab.inputs({"caf\u00e9.dat": "a", "nai\u0308ve.dat": "b"})
    table(lab, ["cafe\u0301.dat", "na\u00efve.dat", "th\u00e9.dat"])
    lab.run(*FROM, code=1)
    first, second, absent = outcomes(lab)
    assert "Unicode's NFC" in first
    assert "Unicode's NFD" in second
    assert absent.endswith("does not exist. A path counts from the table's own folder.")
    with pytest.raises(ItemError, match="Unicode's NFC"):  # as for a table in a bucket
        StorageItem("x", open_input(str(lab.path / "in")), "cafe\u0301.dat").open()


def test_many_downloads_are_in_flight_with_a_limit_for_each_host_and_carry_no_credentials(lab, web):
    full = threading.Event()

    def when_full(request):
        if web.in_flight + other.in_flight == 2 * AT_ONCE_PER_HOST:
            full.set()
        if int(request.path[1:]) >= 8:
            full.wait(30)
        return 200, {"Set-Cookie": "a=b"}, echo(request)

    with Web(when_full) as other:
        web.script = when_full
        (netrc := lab.path / "netrc").write_text("machine 127.0.0.1 login me password secret\n")
        table(lab, [f"{(web, other)[at % 2].url}/{at}" for at in range(100)])
        lab.run(*FROM, env={"NETRC": str(netrc), "HF_TOKEN": "secret", "OPENAI_API_KEY": "secret"})
    assert full.is_set() and web.most_in_flight == other.most_in_flight == AT_ONCE_PER_HOST
    assert outcomes(lab) == list(map(str, range(100))) and len(web.asked + other.asked) == 100
    assert {name for _, headers in web.asked for name in headers} == {"Host", "User-Agent", "Accept", "Accept-Encoding"}


def test_a_urls_own_fault_costs_its_row_and_no_url_reaches_a_local_file(lab, web, closed):
    (secret := lab.path / "secret").write_text("local")
    replies = {
        "/missing?token=hunter2hunter2": (404, {}),
        "/moved": (302, {"Location": "/there"}),
        "/to-a-file": (302, {"Location": f"file://{secret}"}),
        "/loop": (302, {"Location": "/loop"}),
        "/huge": (200, {"Content-Length": 2 << 30}),
        "/broken": (500, {}),
        "/hangs-up": None,
        "/large": b"large" * 2_000_000,
    }
    web.script = lambda request: time.sleep(3) if request.path == "/slow" else replies.get(request.path, echo(request))
    cases = {
        str(secret): "holds URLs, and this is not one",
        f"{web.url}/a%2Fb?x=%2B": "a%2Fb?x=%2B",
        f"{web.url}/a b": "a%20b",
        f"{web.url}/missing?token=hunter2hunter2": "HTTP 404",
        f"{web.url}/moved": "there",
        f"{web.url}/to-a-file": "which is not fetched",
        f"{web.url}/loop": "redirects without end",
        f"{web.url}/huge": "over the limit",
        f"{web.url}/broken": "HTTP 500",
        f"{web.url}/hangs-up": "disconnected",
        f"{web.url}/slow": "no whole answer came",
        f"{web.url}/large": "largelarge",
        f"{closed}/dead": "Connect",
        "http://": "not a valid URL",
        f"file://{secret}": "is not fetched",
        f"simplecache::file://{secret}": "is not fetched",
        "abfs://box@127.0.0.1/a": "is not fetched",
    }
    table(lab, cases)
    said = lab.run(*FROM, "--timeout", 1.5, code=1).stderr
    assert [
        (words, found) for words, found in zip(cases.values(), outcomes(lab), strict=True) if words not in found
    ] == []
    assert "hunter2" not in said + str(outcomes(lab))


def test_a_list_that_comes_to_name_the_public_web_reaches_nothing_private_and_shows_no_signature(lab, web):
    """The public host is an address set aside for documentation, and the proxy on loopback answers for it."""
    web.script = lambda _: b"fine"
    proxied = {"http_proxy": web.url, "no_proxy": ""}
    cells = [f"{web.url}/first?sig=hunter2hunter2"]
    table(lab, cells)
    lab.run(*FROM, "--keep", "file", env=proxied)
    table(lab, [*cells, "http://203.0.113.7/a", f"{web.url}/inner?sig=hunter2hunter2"])
    said = lab.run(*FROM, "--keep", "file", env=proxied, code=1).stderr
    assert outcomes(lab)[2].startswith(f"{web.url}/inner: it leads to a private address")
    for plan in (lab.out / ".shardrun/plans").glob("0*"):  # as an earlier release wrote it
        entry = json.loads(plan.read_text())
        del entry["hosts"]
        plan.write_text(json.dumps(entry) + "\n")
    lab.command("retry", lab.out)
    lab.run(*FROM, "--keep", "file", env=proxied, code=1)
    assert [path for path, _ in web.asked] == ["/first?sig=hunter2hunter2", "http://203.0.113.7/a"]
    hidden = [each.read_bytes() for each in (lab.out / ".shardrun").rglob("*") if each.is_file()]
    lab.command("report", lab.out, page := lab.path / "report.html")
    assert "/first" in (said := said + page.read_text())
    assert "/inner" in said and b"hunter2" not in b"".join([said.encode(), *hidden])


@pytest.mark.parametrize(("after", "code"), [(0, 2), (50, 75)])
def test_an_outage_that_lasts_stops_the_run_and_blames_no_row(lab, web, after, code):
    web.script = lambda request: (502, {}) if len(web.asked) > after else echo(request)
    table(lab, [f"{web.url}/{at}" for at in range(120)])
    assert "HTTP 502" in lab.run(*FROM, env={"_SHARDRUN_PATIENCE": "2"}, code=code).error
    assert_nothing_blamed(lab)
    web.script = echo
    lab.run(*FROM)
    assert outcomes(lab) == list(map(str, range(120)))


def test_a_first_piece_of_dead_hosts_does_not_hold_up_the_job(lab, web, closed):
    table(lab, [f"{closed if at < 10 else web.url}/{at}" for at in range(30)])
    lab.run("--split", 10, "--from", "file", env={"_SHARDRUN_PATIENCE": "5"}, code=1)
    assert outcomes(lab)[10:] == list(map(str, range(10, 30))) and lab.status()["rows"]["failed"] == 10


def test_a_language_model_gets_the_image_and_the_rows_cells(lab):
    photo = inputs.made_up_photos(lab.path / "photos")[0]
    table(lab, [str(photo)])
    with StandInEngine() as engine:
        lab.run(*FROM, "--model", "llm:m", "--endpoint", engine.url, "-o", "prompt=Is this number {id}?")
    image, words = engine.asked[0].body["messages"][0]["content"]
    assert (image["image_url"]["url"][:15], words["text"]) == ("data:image/jpeg", "Is this number 0?")
