"""Daft's native runner on a Parquet table, with a process for each core: WORKLOAD MODEL TABLE OUT PROCESSES."""

import os
import pickle
import sys

os.environ |= {"DO_NOT_TRACK": "1", "DAFT_ANALYTICS_ENABLED": "0", "DAFT_PROGRESS_BAR": "0"}

import daft

from benchmarks.peers.published_work import WORKLOADS

if __name__ == "__main__":
    name, model, table, out, processes = sys.argv[1:]
    kind = WORKLOADS[name]

    @daft.cls(max_concurrency=int(processes), use_process=True)
    class Model:
        def __init__(self) -> None:
            self._work = kind(model)

        @daft.method.batch(return_dtype=daft.DataType.binary(), batch_size=kind.rows)
        def run(self, files: daft.Series) -> list[bytes]:
            return list(map(pickle.dumps, self._work(files.to_pylist())))

    frame = daft.read_parquet(table).into_batches(kind.rows)
    frame.select("id", Model().run(frame["file"]).alias("answers")).write_parquet(out)
