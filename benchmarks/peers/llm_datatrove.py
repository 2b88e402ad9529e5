"""datatrove's `InferenceRunner`, in one task, without checkpoints or compression."""

import sys
import tempfile
from pathlib import Path
from typing import Any

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.inference.run_inference import InferenceConfig, InferenceRunner
from datatrove.pipeline.readers import CSVReader
from datatrove.pipeline.writers import JsonlWriter

from benchmarks.peers.llm_work import request_for


async def rollout(document: Any, generate: Any) -> str:
    return (await generate(request_for(document.metadata["title"], document.text))).text


def as_line(_: Any, document: Any) -> dict[str, Any]:
    return {"id": document.id, "answer": document.metadata["rollout_results"][0]}


if __name__ == "__main__":
    url, table, out, in_flight = sys.argv[1:]
    config = InferenceConfig(
        "endpoint", "m", endpoint_url=url.removesuffix("/v1"), max_concurrent_generations=int(in_flight)
    )
    reader = CSVReader(str(Path(table).parent), glob_pattern=Path(table).name)
    with tempfile.TemporaryDirectory() as logs:
        runner = InferenceRunner(rollout, config, JsonlWriter(out, compression=None, adapter=as_line))
        LocalPipelineExecutor([reader, runner], logging_dir=logs).run()
