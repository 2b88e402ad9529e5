"""A real S3 server on loopback. Import the fixtures into a conftest or a test module, and mark the tests `service`."""

import os
import re
import subprocess
import uuid
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_suffix(".sh")


def environment_for(endpoint, key="testing", secret="testing-secret"):
    """Variables that point S3 clients at `endpoint` and at nothing else."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": key,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
    }


def point_at(monkeypatch, endpoint, **credentials):
    """Make this process and its children use `endpoint`, whatever the developer's own settings say."""
    import fsspec.config

    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("FSSPEC_CONFIG_DIR", os.devnull)
    monkeypatch.setitem(fsspec.config.conf, "s3", {})
    for name, value in environment_for(endpoint, **credentials).items():
        monkeypatch.setenv(name, value)


class Prefix:
    """A fresh place in the bucket, as a user's own tools see it: through plain botocore, and no proxy."""

    scheme, bucket = "s3", "test"
    environment = staticmethod(environment_for)

    def __init__(self, endpoint):
        import botocore.session

        self.endpoint = endpoint
        self.prefix = f"{uuid.uuid4().hex[:12]}/"
        self.url = f"s3://{self.bucket}/{self.prefix[:-1]}"
        self.client = botocore.session.Session().create_client("s3", endpoint_url=endpoint)

    def put(self, key, data=b"", encoding=None):
        header = {"ContentEncoding": encoding} if encoding else {}
        self.client.put_object(Bucket=self.bucket, Key=self.prefix + key, Body=data, **header)

    def get(self, key):
        return self.client.get_object(Bucket=self.bucket, Key=self.prefix + key)["Body"].read()

    def keys(self, under=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=self.prefix + under)
        keys = [each["Key"].removeprefix(self.prefix + under) for page in pages for each in page.get("Contents", ())]
        return sorted(key for key in keys if key and not key.endswith("/"))

    def unfinished_uploads(self):
        uploads = self.client.list_multipart_uploads(Bucket=self.bucket).get("Uploads", ())
        return [each["Key"] for each in uploads if self.prefix in each["Key"]]


_running = []


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """The endpoint of a SeaweedFS server with one bucket."""
    if _running:  # each module that imports this fixture has a copy of it, and an idle server takes CPU time too
        yield _running[0]
        return
    folder = tmp_path_factory.mktemp("s3")
    started = subprocess.run([SCRIPT, "up", folder], stdout=subprocess.PIPE, text=True, check=True)
    _running.append(re.search(r"AWS_ENDPOINT_URL=(\S+)", started.stdout)[1])
    yield _running[0]
    subprocess.run([SCRIPT, "down", folder], check=True)


@pytest.fixture
def s3(s3_server, monkeypatch):
    point_at(monkeypatch, s3_server)
    return Prefix(s3_server)
