"""The hand-written script: a process for each core, claiming an item by creating its output empty."""

import multiprocessing
import os

from benchmarks.peers.work import Job


def work_through(job: Job, number: int) -> None:
    if job.gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["BENCH_GPU_UUIDS"].split(",")[number % job.gpus]
    work, paths = job.open(), job.paths()
    start = number * len(paths) // job.processes
    claimed = []
    for path in paths[start:] + paths[:start]:
        try:
            os.close(os.open(job.output(path), os.O_CREAT | os.O_EXCL | os.O_WRONLY))
        except FileExistsError:
            continue
        claimed.append(path)
        if len(claimed) == work.batch:
            job.do(work, claimed)
            claimed = []
    if claimed:
        job.do(work, claimed)


if __name__ == "__main__":
    job = Job.from_arguments()
    with multiprocessing.get_context("fork").Pool(job.processes) as pool:
        pool.starmap(work_through, [(job, number) for number in range(job.processes)], chunksize=1)
