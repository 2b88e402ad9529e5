"""Transformers models through the real command: chunks of files and rows, and pairs."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.models.hf.support import save_small_bert

WHISPER = "openai/whisper-tiny"


@pytest.mark.torch
def test_chunks_of_files_and_of_rows(lab):
    model = ("--model", save_small_bert(lab.path / "bert"), "-o", "chunk=8")
    text = "a good film\n" * 5
    lab.inputs({"a.txt": text.replace("\n", "\r\n").encode("utf-16"), "empty.txt": ""})
    assert "3 of 4 chunks done, 1 failed" in lab.run(*model, code=1).stderr
    *of_file, empty = lab.collected()
    assert [(each["start"], each["end"]) for each in of_file] == [(0, 24), (24, 48), (48, 60)]
    assert "".join(each["text"] for each in of_file) == text and "has no text" in empty["error"]
    lab.inp, lab.out = lab.path / "t.parquet", lab.path / "rows"
    pq.write_table(pa.table({"id": [7, 8], "body": [None, text]}), lab.inp)
    lab.run(*model, "--split", 5, "-o", "column=body", "--keep", "id", code=1)
    bad, *of_row = lab.collected()
    assert [(each["id"], each["text"]) for each in of_row] == [(8, each["text"]) for each in of_file]
    assert (bad["id"], lab.status()["rows"]) == (7, {"total": 4, "done": 3, "failed": 1})


@pytest.mark.torch
def test_both_columns_of_a_pair_and_no_other_decide_a_rows_answer(lab):
    model = ("--model", save_small_bert(lab.path / "bert"), "--split", 9, "-o", "column=query,the, text")
    header = 'id,query,"The, text"\n'
    lab.inputs({"t.csv": header + "1,good,film\n2,good,bad\n3,bad,film\n4,good,film\n"})
    lab.run(*model)
    before = [each["result"] for each in lab.collected()]
    assert [before.index(each) for each in before] == [0, 1, 2, 0]
    lab.inputs({"t.csv": header + "9,good,film\n2,a,bad\n3,bad,a\n4,good,bad\n"})
    assert "reused 2 and computed 2" in lab.run(*model).stderr
    after = [each["result"] for each in lab.collected()]
    assert [each in before and before.index(each) + 1 for each in after] == [1, False, False, 2]


@pytest.mark.torch
def test_each_text_that_the_model_cut_is_counted_and_marked(lab):
    lab.inputs({"a.txt": "a good film " * 9, "b.txt": "a film", "c.txt": "a bad film " * 9})
    run = lab.run("--model", save_small_bert(lab.path / "bert"), "--task", "embed", "-o", "max_length=8")
    assert ("answer of 2 items" in run.stderr, lab.status()["cut_off"]["names"]) == (True, ["a.txt", "c.txt"])
    assert [record.get("cut_off") for record in lab.collected()] == [True, None, True]


@pytest.mark.slow
@pytest.mark.torch
def test_what_a_model_cannot_take_or_write_is_refused_before_any_item(lab):
    model = ("--model", save_small_bert(lab.path / "bert"))
    lab.inputs({"a.txt": "a film", "t.csv": "id,audio\n1,a.wav\n"})
    assert (
        "cannot write '.srt' for classify. --suffix can be .json" in lab.run(*model, "--suffix", ".srt", code=2).error
    )
    assert "for models of images" in lab.run(*model, "--frames", "1s", code=2).error
    assert "Add --from audio" in lab.run("--model", f"hf:{WHISPER}", "--split", 5, "--include", "*.csv", code=2).error
