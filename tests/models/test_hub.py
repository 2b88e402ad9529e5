"""The real hub client against a hub of our own, on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

WEIGHTS = b"weights" * 1000
DIGEST = hashlib.sha256(WEIGHTS).hexdigest()
SCRIPT = """
import sys
from shardrun.errors import UsageError
from shardrun.models import hub
try:
    print(hub.digest(hub.file(sys.argv[1], "model.safetensors", "pytorch_model.bin")))
except UsageError as error:
    print(error)
"""
WHOLE_FOLDER = """
import sys
from shardrun.errors import UsageError
from shardrun.models.hf import files
try:
    folder = files.locate(sys.argv[1])
    print(*sorted(str(path.relative_to(folder)) for path in folder.rglob("*.*") if path.is_symlink()))
except UsageError as error:
    print(error)
"""
FILES = ["1_Pooling/config.json", "config.json", "pytorch_model.bin"]


class Hub(BaseHTTPRequestHandler):
    """Like some mirrors, it serves a branch and not the commit that the branch names."""

    def do_HEAD(self):
        self.server.requests.append((self.command, self.path))
        if self.path.startswith("/api/models/lab/net/tree/main"):
            listing = json.dumps([{"type": "file", "path": name, "size": 1, "oid": "0"} for name in FILES]).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(listing)))
            self.end_headers()
            self.wfile.write(listing)
            return
        found = self.path.removeprefix("/lab/net/resolve/main/") in FILES
        self.send_response(200 if found else 404)
        if not found:
            self.send_header("X-Error-Code", "EntryNotFound" if "/lab/net/" in self.path else "RepoNotFound")
        self.send_header("X-Repo-Commit", ("d" if self.path.endswith(self.server.newer) else "c") * 40)
        self.send_header("ETag", f'"{DIGEST}"')
        self.send_header("Content-Length", str(len(WEIGHTS) * found))
        self.end_headers()
        if found and self.command == "GET":
            self.wfile.write(WEIGHTS)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.newer = [], ()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def fetch(server, tmp_path, repo="lab/net", workers=1, script=SCRIPT, **variables):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")} | {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path / "hub"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "NO_PROXY": "127.0.0.1",
        "TMPDIR": str(tmp_path),
        **variables,
    }
    command = [sys.executable, "-c", script, repo]
    started = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for _ in range(workers)]
    return [process.communicate()[0].strip() for process in started]


def test_workers_share_one_download_and_then_need_no_network(server, tmp_path):
    assert fetch(server, tmp_path, workers=2) == [DIGEST] * 2
    assert [method for method, path in server.requests if path.endswith(".bin")] == ["HEAD", "GET"]
    server.requests.clear()
    assert fetch(server, tmp_path) == [DIGEST]
    assert server.requests == []


def test_a_whole_model_is_fetched_by_its_branch(server, tmp_path):
    assert fetch(server, tmp_path, script=WHOLE_FOLDER) == [" ".join(FILES)]


def test_files_of_two_commits_are_not_taken_for_one_model(server, tmp_path):
    server.newer = ".bin"
    assert "changed on the Hugging Face Hub" in fetch(server, tmp_path, script=WHOLE_FOLDER)[0]


def test_unknown_model_is_named(server, tmp_path):
    assert "lab/typo was not found on the Hugging Face Hub" in fetch(server, tmp_path, "lab/typo")[0]


def test_offline_machine_is_told_how_to_get_the_model(server, tmp_path):
    (message,) = fetch(server, tmp_path, HF_HUB_OFFLINE="1")
    assert "lab/net is not in the cache" in message
    assert "HF_HOME" in message
