"""sentence-transformers' `encode` over a column of texts, in its best precision: MODEL TABLE OUT PROCESSES THREADS."""

import multiprocessing
import os
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import torch
from sentence_transformers import SentenceTransformer


def encode(model: str, table: str, out: str, processes: int, threads: int, number: int) -> None:
    torch.set_num_threads(threads)
    texts = Path(table).read_text().splitlines()[1:]
    rows = range(number, len(texts), processes)
    encoder = SentenceTransformer(model)
    on_cpu = encoder.device.type == "cpu"
    encoder.to(
        torch.float16 if not on_cpu else torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    )
    vectors = encoder.encode([texts[row] for row in rows], batch_size=16 if on_cpu else 256).astype("float32")
    column = pyarrow.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    pyarrow.parquet.write_table(pyarrow.table({"row": rows, "result": column}), f"{out}/{number}.parquet")


if __name__ == "__main__":
    model, table, out = sys.argv[1:4]
    processes, threads = map(int, sys.argv[4:])
    os.mkdir(out)
    # Forked after the imports, so that they are paid for once.
    with multiprocessing.get_context("fork").Pool(processes) as pool:
        pool.starmap(encode, [(model, table, out, processes, threads, number) for number in range(processes)], 1)
