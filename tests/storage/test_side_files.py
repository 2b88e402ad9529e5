"""Side files, on each kind of storage."""

from shardrun.job.protocol.outputs import Outputs
from shardrun.job.protocol.side_files import SideFiles
from shardrun.storage import RetryingStorage


def attempt(out, output, files, paths):
    for name, data in files.items():
        out.raw.write_draft(f".shardrun/tmp/me/draft/{name}", data)
    sides = SideFiles(out, "me", output)
    taken = sides.reserve(paths, {"needed"}, "seal")
    sides.publish(".shardrun/tmp/me/draft", [name for name in files if name not in taken])
    return taken


def test_a_second_attempt_replaces_its_own_side_files_and_nothing_else(storage):
    out = RetryingStorage(storage)
    out.create("x/a_done", b"an output")
    first = dict.fromkeys(("a_figs/1", "a_figs/2", "a.log", "pics/a_1"), b"dead")
    assert attempt(out, "x/a.md", first, ["a_figs", "a.log", "pics/a_1"]) == []
    other = dict.fromkeys(("a.log", "pics/a_1", "pics/a_2", "a_done", "needed/a"), b"other")
    assert attempt(out, "x/a.doc.md", other, list(other)) == ["a.log", "pics/a_1", "a_done", "needed/a"]
    out.raw.discard_draft(".shardrun/tmp/me")
    assert attempt(out, "x/a.md", {"a_figs/1": b"new"}, ["a_figs"]) == []
    found = {name: out.read(f"x/{name}") for name in first | other}
    assert {name: data for name, data in found.items() if data} == {
        "a_figs/1": b"new",
        "pics/a_2": b"other",
        "a_done": b"an output",
    }
    survey = Outputs(out, "me").survey("x")
    assert (survey.names, survey.folders) == ({"a_done"}, [])
