"""faster-whisper's batched pipeline in int8: MODEL IN OUT REPLICAS THREADS BATCH [usual].

Each replica takes a file at a time. Left to find the language as usual, it encodes a file's first window twice. So
unless `usual` is given, it is told of a language and then to find each window's, which needs no second encoding.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from faster_whisper import BatchedInferencePipeline, WhisperModel

if __name__ == "__main__":
    folder, source, out = map(Path, sys.argv[1:4])
    replicas, threads, batch = map(int, sys.argv[4:7])
    language = {} if sys.argv[7:] else {"language": "en", "multilingual": True}
    model = WhisperModel(str(folder), "cpu", compute_type="int8", cpu_threads=threads, num_workers=replicas)

    def transcribe(file: Path) -> None:
        segments, _ = BatchedInferencePipeline(model).transcribe(str(file), beam_size=5, batch_size=batch, **language)
        (out / f"{file.name}.json").write_text(json.dumps({"text": "".join(each.text for each in segments)}))

    out.mkdir()
    with ThreadPoolExecutor(replicas) as pool:
        list(pool.map(transcribe, sorted(source.iterdir(), key=lambda file: -file.stat().st_size)))
