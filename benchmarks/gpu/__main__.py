"""`python -m benchmarks.gpu`, and `make gpu-check`, which runs its checks alone."""

import compileall
import importlib.metadata
import platform
import shutil
import sys
import tempfile
import time
from pathlib import Path

import click

from benchmarks import inputs
from benchmarks.gpu import checks, speed
from benchmarks.gpu.agreement import AGREEMENT
from benchmarks.gpu.rig import Rig
from benchmarks.gpu.speech import SPEECH
from benchmarks.gpu.stages import Stages
from shardrun.cluster import current_task
from shardrun.devices import CPU, Busy, Choice, Grant, allotted_cpus, choose_devices, parse_gpus, survey
from shardrun.errors import UsageError
from shardrun.util.humanize import duration
from tests.lab import ROOT

_PARTS = ("checks", "images", "texts", "speech")
_PACKAGES = ("torch", "torchvision", "timm", "transformers", "pillow", "simplejpeg", "cykooz.resizer", "pyarrow")
_MOST_SECONDS = 510
"""The rest of nine minutes is for starting and for clearing up."""
_REHEARSALS_PATIENCE = 6


@click.command()
@click.option("--rehearse", is_flag=True, help="Run it all, tiny, on the CPU. The figures mean nothing.")
@click.option("--only", multiple=True, type=click.Choice(_PARTS), help="Run just these.")
@click.option("--photos", type=click.Path(exists=True, file_okay=False, path_type=Path), help="A folder of JPEGs.")
@click.option("--scratch", type=click.Path(exists=True, file_okay=False), help="The disk to work on.")
@click.option("--json", "file", default="gpu.json", type=click.Path(dir_okay=False, path_type=Path), show_default=True)
def main(rehearse: bool, only: tuple[str, ...], photos: Path | None, scratch: str | None, file: Path) -> None:
    """Check shardrun on this machine's idle GPUs, then time it on one. It needs no network and no installing.

    Each stage has a time limit, and one that lacks a package says so and is skipped. The checks pass when:

    \b
    agreement      in batches of 64, vectors are within 1 % of the CPU's (2 % in fp16, 10 % in bf16), and
                   each is nearest to its own item's: for ResNet-50, hf:, .pt2, .pt, compile and ONNX.
                   segment agrees on 99 % of each image. The line says how each fast path fared
    auto           with no flags, ResNet-50's labels and MiniLM's vectors keep the promise against
                   float32's, over a job long enough for half precision to be tried
    fp16 overflow  such batches get float32's answers
    assert         after a device-side assert the worker is replaced, and 1 item of 60 fails
    pinning        two workers on each GPU see only their own; --gpus N is nvidia-smi's N
    memory cap     --gpu-memory stops a large item in torch and in ONNX Runtime, and --cpu-fallback
                   rescues it in torch
    doctor         it finds no problem, but for an ONNX Runtime that is built for CPUs
    out of memory  batches of 64 shrink to what fits, and an item that never fits is the only failure.
                   This fills the GPU for some seconds

    Then it gives items a second and the GPU's utilisation, over 6 s once every worker has chosen its
    precision and run for 3 s:

    \b
    images  ResNet-50 on made-up JPEGs of 108 kB, or --photos: shardrun with no flags, and in fp32; an
            fp16 DataLoader with a worker for each core, torchvision's decoder and uint8 resize, pinned memory,
            channels last and two batches in flight; nvJPEG; the model alone.
            The target is 1.5 x the DataLoader
    texts   a model of MiniLM's shape on texts of mixed length: shardrun with no flags, and in fp32;
            sentence-transformers' encode in fp16. The target is 1.1 x
    speech  a model of Whisper-base's shape on made-up speech. Its words and their times are first compared
            with the CPU's. Then seconds of sound a second, with five beams: shardrun with no flags;
            Transformers' pipeline in fp16, in batches of 64. The target is 1 x

    In a rehearsal, the handlers raise CUDA's errors themselves.
    """
    grant, started = task.grant if (task := current_task()) else Grant(), time.monotonic()
    choice = Choice([CPU]) if rehearse else _idle_gpus(grant)
    folder = Path(tempfile.mkdtemp(prefix="shardrun-gpu-", dir=scratch)).absolute()
    rig, patience = Rig(folder, choice.devices, allotted_cpus(grant)), _REHEARSALS_PATIENCE if rehearse else 1
    stages = Stages(rig, file, _MOST_SECONDS * patience, patience)
    _introduce(rig, stages)
    stages.run("photos and models", lambda rig: _prepare(rig, photos), 60)
    if "checks" in (only or _PARTS):
        stages.run_together(AGREEMENT | checks.CHECKS, each=140, in_all=190, at_once=max(2, min(6, rig.cores // 3)))
        stages.run("out of memory", checks.out_of_memory, 30)  # by itself, since it fills the GPU
    timed = ("images", rig.architecture, speed.IMAGES), ("texts", "MiniLM", speed.TEXTS), ("speech", "Whisper", SPEECH)
    for part, title, entrants in timed:
        if part in (only or _PARTS):
            click.echo(f"\n{part.capitalize()} through {title}:")
            for name, (stage, seconds) in entrants.items():
                stages.run(name, stage, seconds)
    _conclude(stages, time.monotonic() - started)
    if stages.verdicts["FAIL"] or stages.verdicts["LATE"]:
        sys.exit(f"Every run's log is kept in {folder}/*/runs.")
    shutil.rmtree(folder)


def _idle_gpus(grant: Grant) -> Choice:
    """Reserve them for as long as the result is kept, or exit."""
    try:
        choose_devices(None, require_gpu=True, grant=grant).release()  # refuses GPUs that a scheduler did not give
        choice = choose_devices(parse_gpus("idle"), require_gpu=True, grant=grant)
    except UsageError as error:
        sys.exit(f"This needs a real NVIDIA GPU, or --rehearse. {str(error).splitlines()[0]}")
    if isinstance(choice, Busy):
        sys.exit("This needs an idle GPU, since it fills one's memory.\n" + choice.message.partition("\n")[2])
    return choice


def _introduce(rig: Rig, stages: Stages) -> None:
    versions: dict[str, str | None] = {"python": platform.python_version(), "driver": survey().driver}
    for package in _PACKAGES:
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            versions[package] = None
    names = [f"{device.label} ({device.name})" for device in rig.devices]
    click.echo(f"{'Rehearsing' if rig.is_rehearsal else 'Running'} on {', '.join(names)}, with {rig.cores} cores.")
    click.echo(", ".join(f"{name} {version or 'is absent'}" for name, version in versions.items()) + ".\n")
    stages.note(rehearsal=rig.is_rehearsal, devices=names, cores=rig.cores, versions=versions)


def _prepare(rig: Rig, given: Path | None) -> str:
    compileall.compile_dir(ROOT / "shardrun", quiet=2)  # as an install does
    folder = rig.folder / "photos"
    photos = inputs.web_photos(folder, given) if given else inputs.made_up_photos(folder)
    with rig.lab() as lab:
        lab.start_module("make_models", rig.folder / "models", rig.architecture, rig.size, folder).wait()
    size = sum(path.stat().st_size for path in photos) / len(photos)
    return f"{len(photos)} {'given' if given else 'made-up'} photos of {size / 1000:.0f} kB, and random weights"


def _conclude(stages: Stages, seconds: float) -> None:
    stages.note(ratios=(ratios := list(speed.ratios(stages.results))), seconds=round(seconds))
    click.echo()
    for each in ratios:
        click.echo(f"{each['of']} runs at {each['ratio']:.2f} x {each['against']}; the target is {each['target']:g} x.")
    words = {"pass": "passed", "FAIL": "failed", "LATE": "ran out of time", "skip": "skipped"}
    counts = ", ".join(f"{stages.verdicts[verdict]} {word}" for verdict, word in words.items())
    click.echo(f"{counts}, in {duration(seconds)}.")


main()
