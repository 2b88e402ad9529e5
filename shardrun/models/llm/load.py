"""`llm:NAME`: start an engine or find one, and make the handler that talks to it."""

import os
import re
from typing import Any

from shardrun.errors import UsageError
from shardrun.models.base import BuiltIn, Placement
from shardrun.models.llm.client import EngineClient
from shardrun.models.llm.engines import EngineCommand
from shardrun.models.llm.handler import LlmHandler
from shardrun.models.llm.options import LlmOptions
from shardrun.util import event_loop
from shardrun.util.logs import log

_REQUESTS_PER_SLOT = 4
_FOR_TRANSFORMERS = 8


def download(name: str) -> None:
    from shardrun.models.hf import files

    if not os.path.exists(name):
        files.locate(name)


def build(name: str, task: str | None, values: dict[str, Any], placement: Placement) -> BuiltIn:
    options = LlmOptions(name, values)
    if placement.endpoint:
        address, key, command, engine = placement.endpoint, os.environ.get("OPENAI_API_KEY", "").strip(), None, None
    else:
        from shardrun.models.llm.engine_process import EngineProcess

        command = EngineCommand.find(placement.serve)
        command.refuse_for(placement.gpus, caps_memory=False)
        engine = EngineProcess(command, name, placement)
        address, key = engine.address, engine.key
    client = event_loop.call_in_loop(lambda: EngineClient(address, key, engine.socket if engine else None))
    handler = LlmHandler(options, client, engine)
    if command and command.known and command.program == "transformers":
        if options.schema:
            log.warning("transformers does not follow -o schema, so ask for JSON in the prompt.", extra={"once": True})
        if "--continuous-batching" not in command.words:  # it answers one request at a time
            handler.first_concurrency = handler.most_concurrency = _FOR_TRANSFORMERS
    else:
        event_loop.run(_ask_about_itself(handler, client, name))
    handler.runtime = command.name if command else client.address
    return handler


def _is_called(name: str, served: str) -> bool:
    """Whether `served` names this model. Engines may leave out the publisher, or give a file's or snapshot's path."""
    last = re.escape(name.rstrip("/").rpartition("/")[2])
    return bool(re.search(rf"(^|/|--){last}($|[/@:]|([.-](b?f|i?q)[0-9]\w*)?\.gguf$)", served, re.IGNORECASE))


async def _ask_about_itself(handler: LlmHandler, client: EngineClient, name: str) -> None:
    listing = (await client.look_up("models")).get("data")
    models = [each for each in listing if isinstance(each, dict)] if isinstance(listing, list) else []
    if len(models) != 1:
        return
    # An engine with one model may answer to any name, and the manifest would then record the wrong one.
    served = str(models[0].get("id", name))
    if not handler.has_own_engine and not _is_called(name, served):
        await client.close()
        raise UsageError(f"The engine at {client.address} serves {served}, not {name}.\nGive --model llm:{served}.")
    # Hundreds of requests in a small engine's queue would count towards --timeout, and be kept from other machines.
    if models[0].get("owned_by") == "llamacpp":
        slots = (await client.look_up("../props")).get("total_slots")
        if isinstance(slots, int) and slots > 0:
            handler.first_concurrency = handler.most_concurrency = min(_REQUESTS_PER_SLOT * slots, 2048)
