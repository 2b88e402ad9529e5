"""What `Job` chooses for each shape."""

import pytest

from shardrun.config.loading import gather
from shardrun.job.kind import Job, has_results, shape_of
from shardrun.job.protocol.manifest import Manifest
from shardrun.storage import open_output

FROM = {"split": 5, "from_": "file"}


def job_of(out, cut=None, **options):
    return Job(open_output(str(out)), Manifest(shape_of(gather(options)[0], ".json", cut), {}))


@pytest.mark.parametrize(
    ("options", "source", "cutters", "sink", "unit", "claimed", "flag"),
    [
        ({}, "FileSource", [], "FileSink", "item", "item", ""),
        ({"folders": 2}, "FileSource", [], "FileSink", "item", "item", ""),
        ({"frames": "1s"}, "FileSource", ["frame"], "LineSink", "frame", "file", "--frames"),
        ({"pages": True}, "FileSource", ["page"], "LineSink", "page", "file", "--pages"),
        ({"cut": "part"}, "FileSource", ["part"], "LineSink", "part", "file", ""),
        ({"cut": "chunk"}, "FileSource", ["chunk"], "LineSink", "chunk", "file", "-o chunk"),
        ({"split": 5}, "TableSource", [], "LineSink", "row", "piece", "--split"),
        (FROM, "TableSource", ["file"], "LineSink", "row", "piece", "--split"),
        (FROM | {"pages": True}, "TableSource", ["file", "page"], "LineSink", "page", "piece", "--split"),
        ({"pack": 5}, "PackSource", [], "LineSink", "file", "pack", "--pack"),
        ({"pack": 5, "cut": "part"}, "PackSource", ["part"], "LineSink", "part", "pack", "--pack"),
    ],
)
def test_the_source_the_cutters_and_the_sink(tmp_path, options, source, cutters, sink, unit, claimed, flag):
    job = job_of(tmp_path / "out", **options)
    assert (type(job.source).__name__, type(job.sink).__name__) == (source, sink)
    assert [kind.name for kind in job.cutters] == cutters
    assert (job.unit, job.source.claimed_unit, job.flag) == (unit, claimed, flag)
    assert job.gives_rows == (options == {"split": 5})
    assert not has_results(job.storage, job.manifest)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "output"),
    [
        ({}, "a.b.pdf.json"),
        ({"suffix": ".txt", "drop_extension": True}, "a.b.txt"),
        ({"suffix": "", "strip": ".b.pdf"}, "a"),
        ({"pages": True, "suffix": ".parquet"}, "a.b.pdf"),
    ],
)
def test_the_name_under_which_a_file_is_claimed(tmp_path, options, output):
    assert job_of(tmp_path, **options).source.naming.output("a.b.pdf") == output


def test_the_default_dpi_is_recorded_so_that_naming_it_changes_nothing(tmp_path):
    plain = job_of(tmp_path, pages=True, keep=["id"], **FROM).manifest
    assert plain.shape["keep"] == ["id"]
    assert plain.shape == job_of(tmp_path, pages=True, dpi=plain.shape["dpi"], keep=["id"], **FROM).manifest.shape
    assert job_of(tmp_path, pages=True, dpi=72, **FROM).flags == ["--split 5", "--from file", "--pages", "--dpi 72"]
