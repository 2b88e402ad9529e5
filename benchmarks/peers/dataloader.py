"""The usual torch loop: a DataLoader with a worker for each core, feeding one model."""

from typing import Any

import torch

from benchmarks.peers.work import Job, Work


class Files(torch.utils.data.Dataset[tuple[str, Any]]):
    def __init__(self, paths: list[str], work: Work) -> None:
        self._paths, self._work = paths, work

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> tuple[str, Any]:
        return self._paths[index], self._work.load(self._paths[index])


if __name__ == "__main__":
    job = Job.from_arguments()
    work = job.open(threads=job.processes)
    loader = torch.utils.data.DataLoader(
        Files(job.paths(), work),
        job.batch,
        num_workers=job.processes,
        pin_memory=bool(job.gpus),
        multiprocessing_context="fork",
    )
    for paths, batch in loader:
        job.write(list(paths), work.predict(batch))
