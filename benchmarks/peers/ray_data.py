"""Ray Data: an actor for each core, which reads, predicts and writes, so that no image crosses the object store."""

import os
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.peers.work import Job


class Actor:
    def __init__(self, job: Job) -> None:
        self._job, self._work = job, job.open()

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[int]]:
        self._job.do(self._work, batch["item"].tolist())
        return {"count": [len(batch["item"])]}


def stay_on_this_machine(home: str) -> None:
    """Even with its usage statistics off, Ray asks the clouds' metadata services where it is, unless told."""
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ |= {"HOME": home, "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


if __name__ == "__main__":
    job = Job.from_arguments()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        stay_on_this_machine(home)
        import ray

        ray.init("local", num_cpus=job.processes, include_dashboard=False, log_to_driver=False, _temp_dir=home)
        ray.data.DataContext.get_current().enable_progress_bars = False
        paths = job.paths()
        blocks = max(job.processes, min(16 * job.processes, len(paths) // job.batch))
        ray.data.from_items(paths, override_num_blocks=blocks).map_batches(
            Actor,
            fn_constructor_args=(job,),
            batch_size=job.batch,
            compute=ray.data.ActorPoolStrategy(size=job.processes),
            num_cpus=1,
            num_gpus=1 / -(-job.processes // job.gpus) if job.gpus else 0,
        ).materialize()
        ray.shutdown()
