"""shardrun against its own targets for parts: sharing one file, and joining in flat memory."""

import statistics
from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.limits import Figure, job, peak_memory
from benchmarks.media import grey_frames, write_video


def shared_film(bench: Bench) -> Iterator[Figure]:
    count = bench.count(2400)
    video = write_video(bench.fresh(".mp4"), grey_frames(count, 256), 25)

    def seconds(workers: int) -> float:
        options = ("--frames", "all", "--split", 100, "--suffix", ".png", "--workers-per-gpu", workers)
        return bench.time(job(video, bench.fresh(), "SleepOnFrames", *options))

    gain = statistics.median(seconds(1) / seconds(4) for _ in range(bench.repeats))
    what = f"A PNG for each of one video's {count:,} frames, of 25 ms each: four workers against one"
    yield Figure(what, f"{gain:.2f} x", "3.5 x", gain >= 3.5)


def joins_and_files(bench: Bench) -> Iterator[Figure]:
    counts = bench.count(150), bench.count(1500)  # the queues fill only after some dozens
    videos = [write_video(bench.fresh(".mp4"), grey_frames(count), 25) for count in counts]
    join = ("--join", "benchmarks.handlers:append_all", "--suffix", ".raw")
    ways = {"each as a PNG": ("--suffix", ".png"), "joined": join, "split, and joined": (*join, "--split", 30)}
    for way, options in ways.items():
        few, many = (
            peak_memory(bench, job(each, bench.fresh(), "HdMask", "--frames", "all", *options)) for each in videos
        )
        what = f"{counts[0]:,} and {counts[1]:,} HD masks, {way}: peak memory"
        yield Figure(what, f"{few / 1e6:.0f} MB, {many / 1e6:.0f} MB", "within 1.25 x", many <= 1.25 * few)
