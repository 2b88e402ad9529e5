"""URLs as IN and OUT, and the secrets in them. Nothing here needs an S3 server."""

import base64
import errno
import os
import socket
import subprocess
import sys
import tarfile
import threading
import traceback
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from fsspec.registry import _registry as registered

from shardrun.errors import StorageError, UsageError
from shardrun.storage import has_secret, open_input, open_output, redact, scrub
from shardrun.storage.posix import PosixStorage
from shardrun.storage.remote.connection import Connection
from tests.services import azure
from tests.services.buckets import use
from tests.services.s3 import point_at

FILES = {"a.txt": b"one", "b #?%41+&'.txt": b"two", "sub folder/c.txt": b"three"}


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("sftp://me:hunter2@host/in", "sftp://host/in"),
        ("ftp://me:hun@ter2@host:21/in", "ftp://host:21/in"),
        ("s3://AKIA:hunter2/with+slash@bucket/in", "s3://bucket/in"),
        ("https://me:hunter2?x@host/in?t=1", "https://host/in"),
        ("https://host:8443?t=a@hunter2", "https://host:8443"),
        ("https://hunter2@host/in", "https://host/in"),
        ("https://host:8443/a.jpg?t=hunter2", "https://host:8443/a.jpg"),
        ("https://host/a.jpg?user=a:b@hunter2", "https://host/a.jpg"),
        ("az://box/in?sv=2024&sig=hunter2/x", "az://box/in"),
        ("s3://bucket/a?X-Amz-Credential=hunter2", "s3://bucket/a"),
        ("zip://in::https://me:hunter2@host/a.zip?hunter2", "zip://in::https://host/a.zip"),
        ("simplecache::sftp://me:hunter2@[::1]/in", "simplecache::sftp://[::1]/in"),
    ],
)
def test_a_secret_is_found_and_left_out(url, shown):
    assert has_secret(url)
    assert scrub(url) == shown
    assert "hunter2" not in redact(f"Cannot get '{url}'", url)


@pytest.mark.parametrize(
    "location",
    [
        "in/a:b@c?token=1",
        "s3://bucket/why?/a@2x.jpg",
        "s3://bucket/12:30/a@b?day=3",
        "sftp://me@host:22/a@b",
        "abfs://box@account.dfs.core.windows.net/in",
        "http://[::1]:8000/a@2x.jpg",
        "http://host:8000/a@2x.jpg",
    ],
)
def test_an_ordinary_location_is_left_alone(location):
    assert not has_secret(location)


def test_a_long_message_is_cut_after_its_secrets_are_gone():
    url = "sftp://me:hunter2hunter2@host/in"

    def request():
        raise ValueError(f"{'x' * 380} {url} {'x' * 380}")

    with pytest.raises(OSError, match="xxx") as caught:
        Connection(url).call(request)
    assert "hunter2" not in str(caught.value)
    assert len(caught.value.strerror) == 400


def test_a_file_url_is_a_path(tmp_path):
    for storage in (open_input(f"file://{tmp_path}"), open_output(f"file://localhost{tmp_path}/").raw):
        assert (type(storage), storage.location) == (PosixStorage, str(tmp_path))


def test_a_job_on_a_filesystem_does_not_import_fsspec(tmp_path):
    code = "import sys, shardrun.storage as s; s.open_output('.').list(''); sys.exit('fsspec' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize("url", ["sftp://me:hunter2@host/out", "https://host/out", "memory://a", "zip://a::s3://b/c"])
def test_a_store_without_conditional_writes_cannot_be_out(url):
    with pytest.raises(UsageError, match="cannot be OUT: it has no conditional write") as caught:
        open_output(url)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("url", "said"),
    [("s4://bucket/in", "not a kind of URL"), ("s3:///in", "names no bucket"), ("s3://a:b@c/in", "credentials in it")],
)
def test_a_bad_url_is_refused(url, said):
    with pytest.raises(UsageError, match=said):
        open_input(url)


@pytest.mark.parametrize(("scheme", "extra"), [("s3", "s3"), ("gs", "gcs"), ("az", "azure")])
def test_a_missing_extra_is_named(scheme, extra, monkeypatch):
    monkeypatch.delitem(registered, scheme, raising=False)
    for library in ("s3fs", "gcsfs", "adlfs"):
        monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(UsageError, match=rf"pip install 'shardrun\[{extra}\]'\Z"):
        open_output(f"{scheme}://bucket/out")


def test_an_azure_sdk_that_is_too_old_is_refused(closed_port, monkeypatch):
    use(monkeypatch, azure.Prefix.environment(f"http://127.0.0.1:{closed_port}"))
    assert open_output("az://box/out").location == "az://box/out"
    monkeypatch.setattr("importlib.metadata.version", lambda package: "12.9.0")
    with pytest.raises(UsageError, match=r"12\.9\.0 is too old"):
        open_output("az://box/out")


@pytest.fixture
def closed_port():
    with socket.socket() as held:  # bound and not listening, so that it refuses and no one else can take it
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture
def no_s3(closed_port, monkeypatch, short_pauses):
    point_at(monkeypatch, f"http://127.0.0.1:{closed_port}")


def test_an_unreachable_endpoint_is_one_line(no_s3):
    with pytest.raises(StorageError, match=r"\ACannot reach s3://bucket/out: .*127\.0\.0\.1.*\Z"):
        open_output("s3://bucket/out").read("job")


def test_missing_credentials_are_one_line(no_s3, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(UsageError, match=r"\ANo valid credentials for s3://bucket/in: Unable to locate.*\Z"):
        open_input("s3://bucket/in").info("")


def test_a_store_holds_no_empty_placeholders(no_s3, tmp_path):
    assert not open_output("s3://bucket/out").raw.holds_empty_placeholders
    assert open_output(str(tmp_path)).raw.holds_empty_placeholders


@pytest.mark.parametrize("name", [os.fsdecode(b"caf\xe9"), "long/" * 205])
def test_a_name_that_no_key_can_have_is_refused(no_s3, name):
    with pytest.raises(UsageError, match="cannot hold the name"):
        open_output("s3://bucket/out").create(name, b"x")


def test_drafts_never_go_where_others_could_change_them(no_s3, temporary):
    folder = temporary / f"shardrun-drafts-{os.getuid()}"
    folder.mkdir()
    folder.chmod(0o777)
    with pytest.raises(UsageError, match="not a folder of yours alone"):
        open_output("s3://bucket/out").raw.draft_path(".shardrun/tmp/a/b")


@pytest.fixture
def folder(tmp_path):
    for name, data in FILES.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_bytes(data)
    return tmp_path / "in"


class Guarded(SimpleHTTPRequestHandler):
    def send_head(self):
        password = "Basic " + base64.b64encode(b"me:hunter2").decode()
        if "broken" in self.path:
            return self.send_error(400)
        if self.path.endswith("?token=hunter2") or self.headers["Authorization"] == password:
            return super().send_head()
        return self.send_error(401)

    def send_header(self, keyword, value):
        if not (keyword == "Content-Length" and "unsized" in self.path):
            super().send_header(keyword, value)

    def log_message(self, *words):
        pass


@pytest.fixture
def web(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Guarded, directory=folder.parent)) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(params=["zip", "tar", "web with a token", "web with a password"])
def url(request, folder):
    archive = folder.with_name("archive")
    if request.param == "zip":
        with zipfile.ZipFile(archive, "w") as file:
            for name in FILES:
                file.write(folder / name, f"in/{name}")
    elif request.param == "tar":
        with tarfile.open(archive, "w") as file:
            file.add(folder, "in")
    else:
        host = request.getfixturevalue("web")
        return f"http://{host}/in/?token=hunter2" if "token" in request.param else f"http://me:hunter2@{host}/in"
    return f"{request.param}://in::file://{archive}"


def test_any_fsspec_url_can_be_the_input(url, tmp_path):
    storage = open_input(url)
    assert "hunter2" not in storage.location
    assert storage.info("").is_folder
    files, folders = storage.list("")
    assert (sorted(files), folders) == (list(FILES)[:2], ["sub folder"])
    assert (storage.info("missing"), storage.read("missing"), storage.list("missing")) == (None, None, ([], []))
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(storage.read, [*FILES] * 4)) == [*FILES.values()] * 4
    for name, data in FILES.items():
        with storage.open(name) as file:
            assert file.read() == storage.local(name, tmp_path / "spare").read_bytes() == data
    assert (storage.local("sub folder", tmp_path / "spare") / "c.txt").read_bytes() == b"three"


def test_a_web_file_has_its_time(web, folder):
    os.utime(folder / "a.txt", (1_700_000_000, 1_700_000_000))
    assert open_input(f"http://{web}/in?token=hunter2").info("a.txt").modified == 1_700_000_000


def test_a_web_file_of_unstated_size_can_be_read_in_any_order(web, folder):
    (folder / "unsized").write_bytes(data := os.urandom(100_000))
    with open_input(f"http://{web}/in?token=hunter2").open("unsized") as file:
        assert (file.seek(-5, os.SEEK_END), file.read()) == (99_995, data[-5:])
        assert (file.seek(0), file.read()) == (0, data)


def test_one_file_behind_a_token_can_be_the_input(web):
    storage = open_input(f"http://{web}/in/sub%20folder/c.txt?token=hunter2")
    assert not storage.info("").is_folder
    folder, name = storage.parent()
    assert (folder.location, name, folder.read(name)) == (f"http://{web}/in/sub%20folder", "c.txt", b"three")


@pytest.mark.parametrize("pattern", ["http://{}/in?token=hunter2", "http://me:hunter2@{}/in"])
def test_no_error_shows_a_secret(web, closed_port, short_pauses, pattern):
    for url, kind in [
        (pattern.format(web), OSError),
        (pattern.format(f"127.0.0.1:{closed_port}"), StorageError),
    ]:
        with pytest.raises(kind) as caught:
            open_input(url).read("broken")
        assert "hunter2" not in "".join(traceback.format_exception(caught.value))
        assert getattr(caught.value, "errno", None) != errno.ENOENT


def test_a_wrong_token_is_not_taken_for_a_missing_input(web):
    with pytest.raises(UsageError, match="No valid credentials") as caught:
        open_input(f"http://{web}/in?token=hunter3").info("")
    assert "hunter3" not in str(caught.value)


@pytest.mark.parametrize(("path", "code"), [("in", 0), ("in/a.txt", 0), ("typo", 2)])
def test_a_run_neither_shows_nor_records_a_secret(lab, web, path, code):
    lab.handler()
    run = lab.command(f"http://me:hunter2@{web}/{path}", lab.out, "-v", code=code)
    assert "hunter2" not in run.stdout + run.stderr
    assert not any(b"hunter2" in file.read_bytes() for file in lab.out.rglob("*") if file.is_file())
    assert lab.result("a.txt") == {"text": "one"} if code == 0 else "IN does not exist" in run.error
