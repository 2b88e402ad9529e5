"""Daft: an async class on aiohttp. Its own `prompt` goes through the openai package, which is slower."""

import os
import sys

os.environ |= {"DO_NOT_TRACK": "1", "DAFT_ANALYTICS_ENABLED": "0", "DAFT_PROGRESS_BAR": "0"}

import daft

from benchmarks.peers.llm_work import Asker

if __name__ == "__main__":
    url, table, out, in_flight, batch = sys.argv[1:]

    @daft.cls(max_concurrency=int(in_flight), use_process=False)
    class Model:
        def __init__(self) -> None:
            self._asker = Asker(url)

        async def ask(self, title: str, text: str) -> str:
            return await self._asker.ask(title, text)

    frame = daft.read_csv(table).into_batches(int(batch))
    frame.select("id", Model().ask(frame["title"], frame["text"]).alias("answer")).write_json(out)
