"""Ray Data on a Parquet table, with an actor for each core: WORKLOAD MODEL TABLE OUT PROCESSES."""

import pickle
import sys
import tempfile
from typing import Any

from benchmarks.peers.published_work import WORKLOADS
from benchmarks.peers.ray_data import stay_on_this_machine


class Actor:
    def __init__(self, name: str, model: str) -> None:
        self._work = WORKLOADS[name](model)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {"id": batch["id"], "answers": list(map(pickle.dumps, self._work(list(batch["file"]))))}


if __name__ == "__main__":
    name, model, table, out, processes = sys.argv[1:]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        stay_on_this_machine(home)
        import ray

        ray.init("local", num_cpus=int(processes) + 1, include_dashboard=False, log_to_driver=False, _temp_dir=home)
        ray.data.DataContext.get_current().enable_progress_bars = False
        rows = WORKLOADS[name].rows
        ray.data.read_parquet(table).repartition(target_num_rows_per_block=rows).map_batches(
            Actor,
            fn_constructor_args=(name, model),
            batch_size=rows,
            compute=ray.data.ActorPoolStrategy(size=int(processes), max_tasks_in_flight_per_actor=2),
            num_cpus=1,
        ).write_parquet(out)
        ray.shutdown()
