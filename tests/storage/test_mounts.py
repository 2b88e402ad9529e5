import pytest

from shardrun.errors import UsageError
from shardrun.storage import mounts, open_input, open_output


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Add a line to a mount table of the test's own."""
    table = tmp_path / "mounts"
    table.write_text("/dev/sda1 / ext4 rw 0 0\n")
    monkeypatch.setattr(mounts, "_TABLE", str(table))

    def add(source, name, kind):
        point = str(tmp_path.resolve() / name).replace(" ", "\\040")
        table.write_text(f"{table.read_text()}{source} {point} {kind} rw 0 0\n")

    return add


def test_the_deepest_and_latest_mount_decides(mount, tmp_path):
    mount("auto.data", "my data", "autofs")
    mount("server:/data", "my data", "nfs4")
    mount("tmpfs", "my data/fast", "tmpfs")
    (tmp_path / "link").symlink_to("my data")
    expected = {"my data": "nfs4", "link/not/yet": "nfs4", "my data/fast/a": "tmpfs", "my database": "ext4"}
    assert {name: mounts.filesystem_of(str(tmp_path / name)) for name in expected} == expected


def test_calls_overlap_only_on_a_network(mount, tmp_path):
    mount("server:/data", "far", "lustre")
    assert open_input(str(tmp_path / "near")).parallel == 1 < open_input(str(tmp_path / "far")).parallel


@pytest.mark.parametrize(
    ("source", "kind", "scheme"),
    [
        ("s3fs", "fuse.s3fs", "s3://"),
        ("mountpoint-s3", "fuse", "s3://"),
        ("bucket", "fuse.gcsfuse", "gs://"),
        ("blobfuse2", "fuse", "az://"),
    ],
)
def test_a_mounted_bucket_can_be_in_but_not_out(mount, tmp_path, source, kind, scheme):
    mount(source, "bucket", kind)
    assert open_input(str(tmp_path / "bucket")).list("") == ([], [])
    with pytest.raises(UsageError, match=f"mounted bucket.*\n.*{scheme} URL"):
        open_output(str(tmp_path / "bucket/out"))


def test_another_fuse_filesystem_can_be_out(mount, tmp_path):
    mount("mfs#master:9421", "moose", "fuse")
    assert open_output(str(tmp_path / "moose")).create("a", b"x")


def test_without_a_mount_table_the_system_is_asked(monkeypatch, tmp_path):
    expected = mounts.filesystem_of("/")
    monkeypatch.setattr(mounts, "_TABLE", str(tmp_path / "missing"))
    assert mounts.filesystem_of("/") == expected != "unknown"
