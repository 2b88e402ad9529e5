"""Tell what kind of filesystem a path is on."""

import os
import re

_LOCAL = {"apfs", "bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "hfs", "overlay", "ramfs", "tmpfs", "xfs", "zfs"}
_BUCKETS = {
    "blobfuse": "az://",
    "gcsfuse": "gs://",
    "geesefs": "s3://",
    "goofys": "s3://",
    "mountpoint-s3": "s3://",
    "rclone": "s3://",
    "s3fs": "s3://",
}
_TABLE = "/proc/self/mounts"


def filesystem_of(path: str) -> str:
    """Return the type of the filesystem that holds `path`, or would: "ext4", "nfs4", "fuse.s3fs"."""
    real = os.path.join(os.path.realpath(path), "")
    found, depth = "unknown", -1
    for source, point, kind in _mounts():
        if real.startswith(os.path.join(point, "")) and len(point) >= depth:  # a later mount hides an earlier one
            found, depth = (f"fuse.{source}" if kind == "fuse" else kind), len(point)
    return found


def is_local(filesystem: str) -> bool:
    return filesystem in _LOCAL


def bucket_scheme(filesystem: str) -> str | None:
    """For a bucket mounted as a folder, return the URL scheme that reaches the bucket itself."""
    return next((scheme for name, scheme in _BUCKETS.items() if filesystem.startswith(f"fuse.{name}")), None)


def _mounts() -> list[tuple[str, str, str]]:
    try:
        with open(_TABLE, errors="surrogateescape") as table:
            rows = [line.split() for line in table]
    except OSError:  # not Linux
        import psutil

        return [(part.device, part.mountpoint, part.fstype) for part in psutil.disk_partitions(all=True)]
    return [(row[0], re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), row[1]), row[2]) for row in rows]
