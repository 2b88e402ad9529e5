"""Whatever happens to packed, archived or named files between runs, a full run ends as a fresh one would."""

import random
from collections import defaultdict

import pytest

from shardrun.inputs.globs import Globs
from shardrun.job.ops.clean import Cleaning
from shardrun.job.ops.reset import Reset
from shardrun.storage import open_output
from tests.job.content.piece_jobs import UPPER, job, run  # noqa: F401
from tests.job.content.test_changed_packs import PACKED, WORDS, archive, name_files

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("suffix", [None, ".parquet"])
@pytest.mark.parametrize("is_cut", [False, True])
@pytest.mark.parametrize("kind", ["packed", "archived", "named"])
def test_edits_among_retry_redo_clean_recompute_and_limit(job, kind, is_cut, suffix):
    chance, out = random.Random(f"{kind} {is_cut} {suffix}"), str(job.lab.out)
    job.options |= {"suffix": suffix} | ({} if kind == "named" else PACKED)
    job.options["model"] = "handler.py:Words" if is_cut else "handler.py:work"

    def text():
        return " ".join(chance.choices(["aa", "bb", "cc", "bad"], [2, 2, 2, 1], k=chance.randint(not is_cut, 3)))

    def write(names):
        if kind == "archived":
            job.lab.inputs(archive("all.tar", files))
        else:
            job.lab.inputs({name: files[name] for name in names})
        if kind == "named":
            name_files(job, files)

    def run_and_compare():
        parts = {name: text.split() if is_cut else [text] for name, text in files.items() if text}
        fresh = {name: [None if x.startswith("bad") else case(x) for x in some] for name, some in parts.items()}
        failed, found = sum(some.count(None) for some in fresh.values()), defaultdict(list)
        job.run(code=int(failed > 0), recompute=True)
        for line in job.lines():
            name = list(files)[line["row"]] if kind == "named" else line["item"].removeprefix("all.tar/")
            found[name].append(line.get("result"))
        assert found == fresh | {name: [None] for name, text in files.items() if not text}
        now = job.lab.status()
        assert (now["complete"], now["rows"]["failed"], now["changed_tables"], now["mix"]) == (True, failed, [], "")
        assert job.lab.checkpoints() == []

    case, source = str.upper, WORDS if is_cut else UPPER
    files = {"always good": "aa"} | {f"{at}.txt": text() for at in range(5)}
    job.lab.handler(source)
    write(files)
    run_and_compare()
    for step in range(20):
        match chance.choice(["edit", "edit", "add", "sort", "touch", "retry", "redo", "clean", "model", "limit"]):
            case "edit":
                files[name := chance.choice(sorted(files.keys() - {"always good"}))] = text()
                write([name])
            case "add":
                files[name := f"new{step}.txt"] = text()
                write([name])
            case "sort":
                files = dict(chance.sample(sorted(files.items()), len(files)))
                write([])
            case "touch":
                write(files)
            case "retry":
                Reset(open_output(out)).retry(Globs([]))
            case "redo":
                (reset := Reset(open_output(out))).remove(reset.matching(Globs(["*00000*"])))
            case "clean":
                Cleaning(open_output(out)).delete()
            case "model":
                case = str.title if case is str.upper else str.upper
                job.lab.handler(source.replace("upper", case.__name__))
            case "limit":
                job.run(code=None, recompute=True, limit=1)
        if chance.random() < 0.5:
            run_and_compare()
    run_and_compare()
