"""Embed a column of a table from Python, and find the most alike rows. It needs the extras hf and tables.

python examples/embed_text.py reviews.csv embeddings/
"""

import sys

import numpy as np
import pyarrow.dataset

import shardrun

if __name__ == "__main__":
    table, out = sys.argv[1:]
    model = "hf:sentence-transformers/all-MiniLM-L6-v2"
    shardrun.run(table, out, model=model, task="embed", split=10_000, keep="id", option={"column": "text"})

    rows = pyarrow.dataset.dataset(out).to_table().drop_columns("error").drop_null().slice(0, 2000)
    vectors = np.stack(rows["result"].to_numpy())
    alike = np.triu(vectors @ vectors.T, 1)
    first, second = np.unravel_index(alike.argmax(), alike.shape)
    print(f"Most alike: {rows['id'][first]} and {rows['id'][second]}")
