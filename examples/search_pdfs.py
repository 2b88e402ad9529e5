"""Make one searchable Parquet file of a folder of PDFs, and search it. It needs the extras hf, pdf and tables.

shardrun --model hf:sentence-transformers/all-MiniLM-L6-v2 --pages -o chunk=256 -o overlap=32 papers/ vectors/
shardrun collect vectors/ papers.parquet
python examples/search_pdfs.py papers.parquet 'what do bees eat?'
"""

import sys

import numpy as np
import pyarrow.compute
import pyarrow.parquet
import transformers

if __name__ == "__main__":
    file, question = sys.argv[1:]
    chunks = pyarrow.parquet.read_table(file).filter(pyarrow.compute.field("error").is_null())
    embed = transformers.pipeline("feature-extraction", "sentence-transformers/all-MiniLM-L6-v2")
    scores = np.stack(chunks["result"].to_numpy()) @ np.mean(embed(question)[0], axis=0)
    for chunk in chunks.take(np.argsort(-scores)[:3]).to_pylist():
        print(f"{chunk['item']}, page {chunk['page']}: {' '.join(chunk['text'].split())[:200]}")
