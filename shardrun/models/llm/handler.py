"""The handler of `llm:`: send an item's request, and make a result of the reply."""

import asyncio
import os
from typing import TYPE_CHECKING, Any

from shardrun.errors import AccessError, BadAnswerError, ItemError, ServerError, UsageError
from shardrun.formats.encode import extension_of
from shardrun.models.base import ServedModel
from shardrun.models.llm.client import EngineClient
from shardrun.models.llm.options import LlmOptions
from shardrun.models.llm.refusals import RejectedRequestError
from shardrun.models.llm.requests import CHAT, EngineRequest, RequestMaker

if TYPE_CHECKING:
    from shardrun.models.llm.engine_process import EngineProcess

_TOKENS = {"prompt_tokens": "input_tokens", "completion_tokens": "output_tokens"}
"""With the names that /v1/responses has for them."""


class LlmHandler(ServedModel):
    task = "generate"
    first_concurrency, most_concurrency = 256, 2048
    deadline = 1800.0

    def __init__(self, options: LlmOptions, client: EngineClient, engine: "EngineProcess | None") -> None:
        self.patience = float(os.environ.get("_SHARDRUN_PATIENCE", 300))  # tests cannot wait that long
        self.has_own_engine = engine is not None
        self._requests = RequestMaker(options)
        self._client = client
        self._engine = engine
        self._parser = None
        if options.schema:
            from shardrun.models.llm.schema import AnswerParser

            self._parser = AnswerParser(options.schema)
        self._route = CHAT
        self._has_answered = self._sees_images = False
        self._checking_sight = asyncio.Lock()
        self._trials: dict[str, asyncio.Task[dict[str, Any]]] = {}

    def identify(self, row: Any) -> dict[str, Any]:
        return {"custom_id": row["custom_id"]} if self._requests.is_batch_row(row) else {}

    def load(self, item: Any) -> EngineRequest:
        return self._requests.for_item(item)

    async def predict(self, request: EngineRequest) -> Any:
        try:
            reply = await self._ask(request)
            if request.has_image and not self._sees_images:
                await self._check_that_it_saw(request, reply)
        except UsageError as error:
            raise self._for_the_job(error) from None
        self._has_answered, self._route = True, request.route
        usage = _usage_of(reply)
        self.counts.update({name: count for name, count in usage.items() if count})
        result = self._result(reply, usage) if request.route in (CHAT, "completions") else {"usage": usage}
        if request.is_from_batch:
            return result | {"response": reply}
        return result if extension_of(self.suffix) not in ("txt", "md") else result["text"]

    async def check_health(self) -> None:
        try:
            await self._trial(self._route)
        except UsageError as error:
            raise self._for_the_job(error) from None

    def engine_death(self) -> tuple[str, str] | None:
        return self._engine.death() if self._engine else None

    async def close(self) -> None:
        await self._client.close()
        if self._engine:
            self._engine.stop()

    async def _ask(self, request: EngineRequest) -> dict[str, Any]:
        try:
            return await self._client.post(request.route, request.body)
        except RejectedRequestError as error:
            try:
                await self._trial(request.route)
            except UsageError:
                if request.route == CHAT:
                    raise
                await self._trial(CHAT)  # the route is the row's own, and the engine may have others
                raise ItemError(f"{error} It takes no request to /v1/{request.route}.") from None
            raise

    async def _trial(self, route: str) -> None:
        """Raise what the engine says to a request with no item in it. Calls that ask at the same time share one."""
        if (trial := self._trials.get(route)) is None or trial.done():
            trial = self._trials[route] = asyncio.create_task(self._client.post(*self._requests.trial(route)[:2]))
            trial.add_done_callback(lambda done: done.cancelled() or done.exception())  # perhaps no one waits by then
        try:
            reply = await asyncio.shield(trial)
        except asyncio.CancelledError:
            self._trials.pop(route, None)  # it may never end
            raise
        except RejectedRequestError as error:
            advice = (
                "It does so whatever the prompt, so check the model's name, the engine's address, and the -o options."
            )
            raise UsageError(f"{error}\n{advice}") from None
        if route == CHAT:
            self._choice(reply)

    def _for_the_job(self, error: UsageError) -> UsageError | AccessError:
        if not self._has_answered:
            return error
        return AccessError(f"{error}\nNothing was blamed. Once that is fixed, the same command continues the job.")

    async def _check_that_it_saw(self, request: EngineRequest, reply: dict[str, Any]) -> None:
        """`transformers serve`, known by its name for the model, drops a text model's images and invents an answer."""
        if str(reply.get("model")).endswith("@main") and (tokens := _usage_of(reply)["prompt_tokens"]):
            async with self._checking_sight:
                if self._sees_images:
                    return
                blind = await self._client.post(*self._requests.without_image(request)[:2])
                self._sees_images = _usage_of(blind)["prompt_tokens"] != tokens
            if not self._sees_images:
                raise UsageError("This model takes no images: the engine leaves them out. Use a vision-language model.")
        self._sees_images = True

    def _choice(self, reply: dict[str, Any]) -> dict[str, Any]:
        match reply.get("choices"):
            case [dict() as choice, *_] if choice.get("finish_reason") not in ("abort", "error"):
                return choice
        raise ServerError(f"The engine's reply holds no whole answer: {self._client.without_secrets(str(reply))[:300]}")

    def _result(self, reply: dict[str, Any], usage: dict[str, int | None]) -> dict[str, Any]:
        choice = self._choice(reply)
        message, reason = choice.get("message") or {}, choice.get("finish_reason")
        text = message.get("content") or choice.get("text") or ""
        if reason == "content_filter" or message.get("refusal"):
            raise BadAnswerError("The model or its content filter declined to answer.", message.get("refusal") or text)
        result = {"text": text, "finish_reason": reason, "usage": usage}
        if self._parser:
            result["json"] = self._parser.parse(text, is_cut_off=reason == "length")
        if reasoning := message.get("reasoning") or message.get("reasoning_content"):
            result["reasoning"] = reasoning
        result |= {key: part[key] for key, part in (("tool_calls", message), ("logprobs", choice)) if part.get(key)}
        if reason == "length":
            self.counts["cut_off"] += 1
        return result


def _usage_of(reply: dict[str, Any]) -> dict[str, int | None]:
    usage = reply["usage"] if isinstance(reply.get("usage"), dict) else {}
    counts = {name: usage.get(name, usage.get(other)) for name, other in _TOKENS.items()}
    return {name: count if isinstance(count, int) else None for name, count in counts.items()}
