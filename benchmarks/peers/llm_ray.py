"""Ray Data: one async actor on aiohttp, with several batches in flight. Its own HTTP stage awaits rows in turn."""

import asyncio
import sys
import tempfile
from typing import Any

from benchmarks.peers.llm_work import Asker
from benchmarks.peers.ray_data import stay_on_this_machine


class Actor:
    def __init__(self, url: str, in_flight: int) -> None:
        self._asker, self._places = Asker(url), asyncio.Semaphore(in_flight)

    async def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {"id": batch["id"], "answer": await asyncio.gather(*map(self._ask, batch["title"], batch["text"]))}

    async def _ask(self, title: str, text: str) -> str:
        async with self._places:
            return await self._asker.ask(title, text)


if __name__ == "__main__":
    url, table, out, in_flight, batch = sys.argv[1:]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        stay_on_this_machine(home)
        import ray

        ray.init("local", include_dashboard=False, log_to_driver=False, _temp_dir=home)
        ray.data.DataContext.get_current().enable_progress_bars = False
        ray.data.read_csv(table, override_num_blocks=1).map_batches(
            Actor,
            fn_constructor_args=(url, int(in_flight)),
            batch_size=int(batch),
            compute=ray.data.ActorPoolStrategy(size=1),
            num_cpus=0.5,
        ).write_json(out)
        ray.shutdown()
