"""`--serve` and `--gpus-per-worker`, with stand-in engines that are real processes, on simulated GPUs."""

import json
import os
import signal
import stat
import sys
from pathlib import Path

import psutil
import pytest

from tests.cluster.standin import Site
from tests.lab import PRELUDE, ROOT, is_running, numbered, until
from tests.services.nvml import gpu_uuid, set_gpus

ROWS = ("--model", "llm:org/m", "--split", 10, "-o", "prompt={text}")
ENGINE = f"""#!{sys.executable}
{PRELUDE}
import asyncio, json, subprocess, sys
sys.path.append({str(ROOT)!r})
from tests.services.engine import Reply, main

child = subprocess.Popen(["sleep", "1000"], start_new_session=True)  # as vLLM's, it outlives its parent
note(json.dumps({{"pids": [os.getpid(), child.pid], "words": sys.argv[1:], **os.environ}}))
if has_key := "--config" in sys.argv:  # SGLang reads its key there, and prints it
    print("arguments:", sys.argv, open(sys.argv[sys.argv.index("--config") + 1]).read())
print("\\x1b[32mloading the weights\\x1b[0m")
if os.environ.get("BROKEN") in ("all", os.environ["CUDA_VISIBLE_DEVICES"]):
    print("WARNING: ImportError: harmless", "ValueError: the cache is too small", *["  in a frame"] * 60, sep="\\n")
    sys.exit("RuntimeError: see above")
hold("loaded")

async def script(asked):
    assert asked.headers["authorization"] == "Bearer " + os.environ["VLLM_API_KEY"]
    while asked.prompt.endswith("7") and not (HERE / "go").exists():
        (HERE / "asked").touch()
        await asyncio.sleep(0.01)
    if asked.prompt == os.environ.get("POISON"):
        os.abort()

main(script, pages={{"/invocations": Reply(401 if has_key else 405, {{}})}})
"""


@pytest.fixture
def engines(lab):
    """Put programs with the engines' names on PATH. Return a function that lists their starts."""
    for name in ("vllm", "sglang", "other"):
        (lab.path / name).write_text(ENGINE)
        (lab.path / name).chmod(0o755)
    lab.env |= {"PATH": f"{lab.path}:{os.environ['PATH']}", "OPENAI_API_KEY": "sk-the-users-own"}
    lab.env["OMP_NUM_THREADS"] = None
    lab.inputs({"t.csv": numbered(40)})
    lab.open_gate("loaded")

    def starts():
        return list(map(json.loads, lab.notes()))

    yield starts
    until(lambda: not any(is_running(pid) for each in starts() for pid in each["pids"]), "every engine to be gone", 20)


@pytest.fixture
def gpus(lab, fake_gpus):
    return lambda *lines: lab.env.update(fake_gpus(*lines) | {"SHARDRUN_GPUS": None})


def texts(lab):
    return [record.get("result", {}).get("text") for record in lab.collected()]


def test_four_gpus_give_two_engines_on_01_and_23_of_which_one_starts_first(lab, engines, gpus):
    gpus(*["gpu"] * 4)
    (lab.path / "loaded").unlink()
    run = lab.start(*ROWS, "--gpus-per-worker", 2, "--serve", "vllm --max-model-len 512", "--gpu-memory", 0.5)
    until(lambda: lab.notes() and "loading the weights" in "".join(p.read_text() for p in lab.out.glob("*/logs/*")))
    assert len(engines()) == 1
    lab.open_gate("loaded")
    until(lambda: len(engines()) == 2 and run.stderr.count("is ready") == 2)
    lab.open_gate()
    run.wait()
    assert sorted(each["CUDA_VISIBLE_DEVICES"] for each in engines()) == ["0,1", "2,3"]
    ports = [each["words"].pop(5) for each in engines()]
    for each, port in zip(engines(), ports, strict=True):
        ours = f"--host 127.0.0.1 --port {port} --tensor-parallel-size 2 --gpu-memory-utilization 0.500"
        assert " ".join(each["words"]) == f"serve org/m {ours} --uds {each['LLAMA_ARG_HOST']} --max-model-len 512"
        assert (each["VLLM_NO_USAGE_STATS"], each.get("OMP_NUM_THREADS")) == ("1", None)
        assert (each["CUDA_DEVICE_ORDER"], "sk-the-users-own" in json.dumps(each)) == ("PCI_BUS_ID", False)
    assert len(set(ports)) == 2
    assert texts(lab) == [f"re: word {at}" for at in range(40)]


def test_the_first_installed_engine_is_the_default_and_none_starts_for_a_finished_job(lab, engines):
    (lab.path / "vllm").unlink()
    lab.open_gate()
    lab.run(*ROWS)
    lab.run(*ROWS)
    (only,) = engines()
    assert (only["words"][:3], "--nccl-port" in only["words"]) == (["serve", "--model-path", "org/m"], True)
    assert "pip install vllm" in lab.command("in", "new", *ROWS, "--serve", "vllm", code=2).error


def test_vllm_listens_only_on_a_socket_in_a_private_folder_which_goes_with_it(lab, engines):
    run = lab.start(*ROWS)
    until((lab.path / "asked").exists)
    (engine,) = engines()
    folder = Path(engine["words"][-1]).parent
    assert (stat.S_IMODE(folder.stat().st_mode), psutil.Process(engine["pids"][0]).net_connections("tcp")) == (
        0o700,
        [],
    )
    run.signal(signal.SIGKILL, group=False)
    run.wait(-signal.SIGKILL)
    until(lambda: not folder.exists(), "the folder to go")
    assert "other users" not in run.stderr


@pytest.mark.parametrize(("serve", "is_open"), [("sglang --hf-token hf_abcdef", False), ("other --port {port}", True)])
def test_an_engine_on_a_port_has_a_key_that_no_log_shows_or_else_a_notice(lab, engines, serve, is_open):
    lab.open_gate()
    said = lab.run(*ROWS, "--serve", serve, "-v").stderr
    said += "".join(path.read_text() for path in lab.out.glob("*/logs/*"))
    assert ("other users can use it" in said, 'api-key: "***"' in said) == (is_open, not is_open)
    assert not any(secret in said for secret in (engines()[0]["VLLM_API_KEY"], "hf_abcdef"))


def test_an_engine_that_dies_while_loading_shows_its_first_error_and_its_log(lab, engines):
    error = lab.run(*ROWS, "--serve", "other --port={port}", env={"BROKEN": "all"}, code=2).error
    assert "The engine, other, exited with status 1, before it was ready." in error
    assert ("Its first error: ValueError: the cache is too small" in error, "see above" in error) == (True, True)
    assert "loading the weights" in (lab.path / error.split()[-1]).read_text()


def test_an_engine_that_cannot_start_on_one_gpu_leaves_the_others_working(lab, engines, gpus):
    gpus("gpu", "gpu")
    run = lab.start(*ROWS, env={"BROKEN": "0"})
    until(lambda: "Worker 0 (gpu 0) is dropped" in run.stderr)
    lab.open_gate()
    run.wait()
    assert None not in texts(lab)


def test_a_killed_engine_is_replaced_and_no_row_is_blamed(lab, engines):
    run = lab.start(*ROWS, "--retries", 0)
    until((lab.path / "asked").exists)
    os.kill(engines()[0]["pids"][0], signal.SIGKILL)
    until(lambda: len(engines()) == 2)
    assert not is_running(engines()[0]["pids"][1])
    lab.open_gate()
    said = run.wait().stderr
    assert ("The engine, vllm, was killed by SIGKILL" in said, ".shardrun/logs/" in said) == (True, True)
    assert texts(lab) == [f"re: word {at}" for at in range(40)]


def test_a_row_that_kills_the_engine_is_found(lab, engines):
    lab.open_gate()
    lab.run(*ROWS, "--retries", 0, env={"POISON": "word 23"}, code=1)
    assert [at for at, text in enumerate(texts(lab)) if text is None] == [23]
    assert "The engine, vllm, was killed by SIGABRT" in lab.collected()[23]["error"]


@pytest.mark.parametrize("loading", [False, True])
@pytest.mark.parametrize(("number", "group"), [(signal.SIGKILL, False), (signal.SIGTERM, False), (signal.SIGINT, True)])
def test_an_engine_never_outlives_its_runner(lab, engines, loading, number, group):
    if loading:
        (lab.path / "loaded").unlink()
    run = lab.start(*ROWS)
    until(engines if loading else (lab.path / "asked").exists)
    run.signal(number, group)
    run.wait(-number if number == signal.SIGKILL else 128 + number)
    until(lambda: not any(map(is_running, engines()[0]["pids"])), "the engine and its child to go", 20)
    assert "replaced" not in run.stderr


@pytest.mark.fresh
def test_an_engine_goes_even_if_all_of_shardruns_processes_are_killed(lab, engines):
    run = lab.start(*ROWS)
    until((lab.path / "asked").exists)
    engine, child = map(psutil.Process, engines()[0]["pids"])
    child.kill()
    for process in reversed(engine.parents()[:3]):
        process.suspend()
    for process in engine.parents()[:3]:
        process.kill()
    run.wait(-signal.SIGKILL)
    until(lambda: not is_running(engine.pid), "the engine to go", 20)


WHERE = """
def work(path):
    note(os.environ["CUDA_VISIBLE_DEVICES"] + " " + os.environ.get("CUDA_DEVICE_ORDER", "-"))
    hold()
"""


@pytest.mark.parametrize(
    ("machine", "size", "seen"),
    [
        (["gpu"] * 5, 2, ["0,1 PCI_BUS_ID", "2,3 PCI_BUS_ID"]),
        (["gpu"] * 2, 1, ["0 PCI_BUS_ID", "1 PCI_BUS_ID"]),
        (["gpu lost=1", "gpu", "gpu"], 2, [f"{gpu_uuid(1)},{gpu_uuid(2)} -"]),
    ],
)
def test_a_users_handler_sees_its_gpus_by_number_where_those_are_certain(lab, gpus, machine, size, seen):
    gpus(*machine)
    lab.inputs(2)
    lab.handler(WHERE)
    run = lab.start("--gpus-per-worker", size, env={"CUDA_DEVICE_ORDER": None})
    until(lambda: len(lab.notes()) == len(seen))
    assert sorted(lab.notes()) == seen
    lab.open_gate()
    assert ("leaves gpu 4 unused" in run.wait().stderr) == (len(machine) == 5)


def test_idle_waits_for_a_whole_group(lab, gpus):
    gpus("gpu util=90", "gpu", "gpu util=90")
    lab.inputs(1)
    run = lab.start("--gpus", "idle", "--gpus-per-worker", 2, "--", "printenv", "CUDA_VISIBLE_DEVICES")
    until(lambda: "Waiting for 2 idle GPUs" in run.stderr)
    set_gpus(lab.env, "gpu util=90", "gpu", "gpu")
    run.wait()
    assert (lab.out / "00000.txt.txt").read_text() == "1,2\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [((), "needs that many GPUs, and this run may use 3"), (("--gpus", "none"), "contradict each other")],
)
def test_too_few_gpus_for_one_worker_is_refused(lab, gpus, options, message):
    gpus(*["gpu"] * 3)
    lab.inputs(1)
    assert message in lab.run("--gpus-per-worker", 4, *options, "--", "true", code=2).error


def test_submit_asks_for_a_workers_gpus_and_keeps_the_key_out_of_the_script(lab, engines):
    Site(lab).install("slurm")
    lab.env |= {"SHARDRUN_GPUS": None, "PATH": f"{lab.path}:{lab.env['PATH']}"}

    def submit(*options, **more):
        return lab.command("submit", "--array", 2, "in", "out", *ROWS, *options, **more)

    script = submit("--dry-run", "--gpus-per-worker", 2, "--serve", "vllm --seed 1").stdout
    assert all(word in script for word in ("gpu:2", "--gpus-per-worker=2", "'--serve=vllm --seed 1'"))
    script = submit("--dry-run", "--endpoint", "http://me:pass-word@127.0.0.1:1/v1").stdout
    assert not any(word in script for word in ("gpu:", "sk-the-users-own", "pass-word"))
    assert "hf_abcdef" not in submit("--dry-run", "--serve", "vllm --hf-token hf_abcdef").stdout
    assert "Leave --api-key out" in submit("--serve", "vllm --api-key k", code=2).error
    assert "a multiple of that" in submit("--gpus-per-worker", 2, "--gpus-per-task", 3, code=2).error
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(lab.path / "hub")}
    assert "org/m is not in the cache" in submit(env=offline, code=2).error
    submit("--serve", "other -m weights.gguf --port {port}", env=offline)
