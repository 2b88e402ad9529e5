"""Azurite, Microsoft's emulator of Azure Blob Storage, on loopback. Import the fixtures, and mark the tests `service`.

It needs Node.js and npm. It has no hierarchical namespace and no throttling.
"""

import base64
import os
import re
import shutil
import subprocess
import uuid
from pathlib import Path

import pytest
from filelock import FileLock

from tests.lab import until

VERSION = "3.37.0"
ACCOUNT, SECRET = "testing", b"testing-secret"


def connection_string(endpoint, secret=SECRET):
    key = base64.b64encode(secret).decode()
    return f"DefaultEndpointsProtocol=http;AccountName={ACCOUNT};AccountKey={key};BlobEndpoint={endpoint}/{ACCOUNT};"


class Prefix:
    """A fresh place in the container, as a user's own tools see it: through the plain SDK, and no proxy."""

    scheme, bucket = "az", "test"

    def __init__(self, endpoint):
        from azure.storage.blob import ContainerClient

        self.endpoint = endpoint
        self.prefix = f"{uuid.uuid4().hex[:12]}/"
        self.url = f"az://{self.bucket}/{self.prefix[:-1]}"
        self.client = ContainerClient.from_connection_string(connection_string(endpoint), self.bucket)

    @staticmethod
    def environment(endpoint, secret="testing-secret"):
        """With a connection string, adlfs looks for no other credentials."""
        return {"AZURE_STORAGE_CONNECTION_STRING": connection_string(endpoint, secret.encode())}

    def put(self, key, data=b"", encoding=None, **more):
        from azure.storage.blob import ContentSettings

        settings = ContentSettings(content_encoding=encoding)
        self.client.upload_blob(self.prefix + key, data, overwrite=True, content_settings=settings, **more)

    def get(self, key):
        return self.client.download_blob(self.prefix + key).readall()

    def keys(self, under=""):
        names = self.client.list_blob_names(name_starts_with=self.prefix + under)
        return sorted(name.removeprefix(self.prefix + under) for name in names if not name.endswith("/"))

    def archive(self, key):
        self.client.get_blob_client(self.prefix + key).set_standard_blob_tier("Archive")

    def unfinished_uploads(self):
        """Azure has no upload to abort: it drops uncommitted blocks by itself."""
        return []


def installed_program():
    """Install Azurite into the user's cache, unless it is there."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shardrun-test", f"azurite-{VERSION}")
    with FileLock(f"{cache}.lock"):
        if not (cache / "installed").exists():
            quietly = ["--silent", "--no-audit", "--no-fund", "--ignore-scripts"]
            subprocess.run(["npm", "install", *quietly, "--prefix", cache, f"azurite@{VERSION}"], check=True)
            (cache / "installed").touch()
    return cache / "node_modules/.bin/azurite-blob"


@pytest.fixture(scope="session")
def azure_server(tmp_path_factory):
    """The endpoint of an Azurite server with one container, all in memory."""
    if not (node := shutil.which("node")) or not shutil.which("npm"):
        pytest.fail("Azurite needs Node.js and npm.")
    command = [node, installed_program(), "--blobHost", "127.0.0.1", "--blobPort", "0", "--inMemoryPersistence"]
    command += ["--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    accounts = {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{base64.b64encode(SECRET).decode()}"}
    log = tmp_path_factory.mktemp("azure") / "log"

    def address():
        assert server.poll() is None, log.read_text()
        return re.search(r"listens on (http://\S+)\n", log.read_text())

    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=log.parent, env=accounts, stdout=output, stderr=output) as server,
    ):
        try:
            until(address, "Azurite to listen")
            Prefix(endpoint := address()[1]).client.create_container()
            yield endpoint
        finally:
            server.kill()
