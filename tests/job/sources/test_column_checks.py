"""A table that lacks what the options or the model need is refused before any piece is claimed."""

import pytest

from shardrun.errors import UsageError
from shardrun.models.spec import ModelSpec
from tests.job.sources.folders import parquet

IMAGES = {"model": ModelSpec("timm", "resnet18"), "types": ["*.jpg"]}
TABLE = "id,my photo\n1,a.jpg\n"


def hf(**options):
    return {"model": ModelSpec("hf", "m", options=options), "types": ["*.txt"]}


def llm(**options):
    return {"model": ModelSpec("llm", "m", options=options), "types": ["*.txt"]}


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("t.csv", TABLE, {"keep": ["idd"]}, "t.csv: There is no column 'idd'"),
        ("t.csv", TABLE, {"from_": "file"}, "t.csv: There is no column 'file'"),
        ("t.parquet", parquet(id=[1]), {"keep": ["idd"]}, "no column 'idd'"),
        ("t.jsonl", '{"text": "a"}\n[]\n{"ID": 7}\n', {"keep": ["txt"]}, "t.jsonl: There is no column 'txt'"),
        ("t.jsonl", '"a.jpg"\n', {"from_": "file"}, "t.jsonl: There is no column 'file'"),
        ("t.txt", "id,text\n", {"keep": ["id"]}, "t.txt is read as plain lines"),
        ("t.csv", TABLE, {"keep": ["row"]}, "--keep row would clash"),
        ("t.csv", TABLE, {"keep": ["page"], "from_": "id", "pages": True}, "--keep page would clash"),
        ("t.csv", TABLE, {"keep": ["cut_off"], **IMAGES}, "--keep cut_off would clash"),
        ("t.csv", TABLE, IMAGES, "Add --from 'my photo'"),
        ("t.csv", "id,n\n1,2\n", IMAGES, "Name the column that gives them with --from"),
        ("t.csv", TABLE, {"model": ModelSpec("hf", "m", options={"column": "body"})}, "no column 'body'"),
        ("t.csv", TABLE, {"model": ModelSpec("hf", "m", options={"column": "id,body"})}, "no column 'body'"),
        ("t.jsonl", '{"a": {"text": "b"}}\n', hf(column="a.txt"), "Did you mean 'a.text'?"),
        ("t.parquet", parquet(a=[{"text": "b"}]), hf(column="a.text,a.txt"), "no column 'a.txt'"),
        ("t.txt", "a,b\n", {"model": ModelSpec("hf", "m", options={"column": "a,b"})}, "no column for a pair"),
        ("t.csv", TABLE, llm(prompt="Sum up {body}"), "The prompt has {body}"),
        ("t.jsonl", 'damaged\n{"a": 1, "b": 2}\n', llm(), "It has {a}, {b}"),
        ("t.jsonl", 'damaged\ndamaged\n{"a": 1, "b": 2}\n', llm(), "It has {a}, {b}"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_refused(folders, name, content, options, message):
    folders.write(name, content)
    with pytest.raises(UsageError) as refusal:
        folders.contents(split=2, **options)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("t.jsonl", '{"text": "a"}\n[]\ndamaged\n{"ID": 7}\n', {"keep": ["id"]}),
        ("t.jsonl", '"a.jpg"\n', {"from_": "text"}),
        ("t.csv", TABLE, {"from_": "My Photo", **IMAGES}),
        ("t.csv", TABLE, llm(prompt="Sum up {id}")),
        ("t.parquet", parquet(a=[None, {"text": "b"}]), hf(column="a.text")),
    ],
)
def test_what_is_taken(folders, name, content, options):
    folders.write(name, content)
    assert folders.contents(split=2, **options)


def test_a_planned_table_is_checked_again_for_another_model(folders):
    folders.write("t.csv", TABLE)
    folders.contents(split=2)
    with pytest.raises(UsageError, match="This model reads files"):
        folders.contents(split=2, **IMAGES)


def test_the_plan_knows_whether_a_column_holds_urls_and_the_hosts_of_appended_rows_count(folders):
    def references(name):
        (run := folders.start(split=2, from_="file")).plan()
        return run.planner.piece_of(f"{name}/part-00000").splitter.references

    folders.write("sub/paths.csv", "id,file\n1,a.jpg\n")
    folders.write("urls.csv", "id,file\n1,\n2,\n3,http://127.0.0.1/a.jpg\n")
    assert references("sub/paths.csv") == ("sub", False, ())
    assert references("urls.csv") == ("", True, ("127.0.0.1",))
    folders.append("urls.csv", "4,http://localhost/b.jpg\n")
    assert references("urls.csv") == ("", True, ("127.0.0.1", "localhost"))
