"""Daft's native runner: a class with a process for each core, which reads, predicts and writes."""

import os

os.environ |= {"DO_NOT_TRACK": "1", "DAFT_ANALYTICS_ENABLED": "0", "DAFT_PROGRESS_BAR": "0"}

import daft

from benchmarks.peers.work import Job

if __name__ == "__main__":
    job = Job.from_arguments()

    # Daft shares a GPU only in fractions that it schedules itself; its processes here all see the first.
    @daft.cls(max_concurrency=job.processes, use_process=True)
    class Model:
        def __init__(self) -> None:
            self._work = job.open()

        @daft.method.batch(return_dtype=daft.DataType.bool(), batch_size=job.batch)
        def run(self, paths: daft.Series) -> list[bool]:
            job.do(self._work, paths.to_pylist())
            return [True] * len(paths)

    frame = daft.from_pydict({"path": job.paths()}).into_batches(job.batch)
    frame.select(Model().run(frame["path"])).collect()
