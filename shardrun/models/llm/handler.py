"""The handler of `llm:`: send an item's request, and make a result of the reply."""

import asyncio
from typing import TYPE_CHECKING, Any

from shardrun.errors import ItemError, UsageError
from shardrun.formats.encode import extension_of
from shardrun.models.base import ServedModel
from shardrun.models.llm.client import EngineClient
from shardrun.models.llm.cut_prompts import PromptCheck
from shardrun.models.llm.options import LlmOptions
from shardrun.models.llm.replies import CHAT, EMBEDDINGS, NoImagesError, RejectedRequestError, Reply
from shardrun.models.llm.requests import EngineRequest, RequestMaker
from shardrun.util.logs import log

if TYPE_CHECKING:
    from shardrun.models.llm.engine_process import EngineProcess


class LlmHandler(ServedModel):
    task = "generate"
    first_concurrency, most_concurrency = 256, 2048
    deadline = 1800.0

    def __init__(self, options: LlmOptions, client: EngineClient, engine: "EngineProcess | None") -> None:
        self.has_own_engine = engine is not None
        self._requests = RequestMaker(options, client.address)
        self._prompt_check = PromptCheck(client, self._post)
        self._client = client
        self._engine = engine
        self._parser = None
        if options.schema:
            from shardrun.models.llm.schema import AnswerParser

            self._parser = AnswerParser(options.schema)
        self._route = CHAT
        self._trials: dict[str, asyncio.Task[None]] = {}

    def identify(self, row: Any) -> dict[str, Any]:
        return {"custom_id": row["custom_id"]} if self._requests.is_batch_row(row) else {}

    def load(self, item: Any) -> EngineRequest:
        return self._requests.for_item(item)

    async def predict(self, request: EngineRequest) -> Any:
        reply = await self._ask(request)
        await self._prompt_check.require_whole(request, reply)
        self._route = request.route
        for answer in reply.answers:
            answer.check()
        result = {"usage": reply.usage} if request.route == EMBEDDINGS else self._result(reply)
        request.is_cut_off = any(answer.is_cut_off for answer in reply.answers)
        if request.is_cut_off:
            log.warning("Some answers stop at the limit of -o max_tokens, or of the context.", extra={"once": True})
        if request.is_from_batch:
            return result | {"response": reply.body}
        if extension_of(self.suffix) not in ("txt", "md"):
            return result
        if not reply.answers[0].text.strip():
            raise ItemError("The answer has no text. To keep its tool calls or scores, use --suffix .json.")
        return result["text"]

    async def check_health(self) -> None:
        await self._trial(self._route)

    def engine_death(self) -> tuple[str, str] | None:
        return self._engine.death() if self._engine else None

    async def close(self) -> None:
        await self._client.close()
        if self._engine:
            self._engine.stop()

    async def _post(self, route: str, body: bytes) -> Reply:
        reply = await self._client.post(route, body)
        self.counts.update({name: count for name, count in reply.usage.items() if count})
        return reply

    async def _ask(self, request: EngineRequest) -> Reply:
        adaptations = self._requests.adaptations
        try:
            return await self._post(request.route, self._requests.adapted(request))
        except NoImagesError as error:
            if request.is_from_batch:  # the row is its own request, and no option mends it
                raise ItemError(str(error)) from None
            raise
        except RejectedRequestError as error:
            try:
                await self._trial(request.route)
            except UsageError:
                if request.route == CHAT:
                    raise
                await self._trial(CHAT)  # the route is the row's own, and the engine may have others
                raise ItemError(f"{error} It takes no request to /v1/{request.route}.") from None
            if self._requests.adaptations == adaptations:
                raise
        return await self._ask(request)

    async def _trial(self, route: str) -> None:
        """Raise what the engine says to a request with no item in it. Calls that ask at the same time share one."""
        if (trial := self._trials.get(route)) is None or trial.done():
            trial = self._trials[route] = asyncio.create_task(self._send_trial(route))
            trial.add_done_callback(lambda done: done.cancelled() or done.exception())  # perhaps no one waits by then
        try:
            await asyncio.shield(trial)
        except asyncio.CancelledError:
            self._trials.pop(route, None)  # it may never end
            raise

    async def _send_trial(self, route: str) -> None:
        refusals: list[str] = []
        while not refusals or self._requests.adapt_to(refusals[-1]):
            try:
                await self._client.post(route, self._requests.adapted(self._requests.trial(route)))
                return
            except RejectedRequestError as error:
                refusals.append(str(error))
        advice = "It does so whatever the prompt, so check the model's name, the engine's address, and the -o options."
        raise UsageError("\n".join([*dict.fromkeys(refusals), advice]))

    def _result(self, reply: Reply) -> dict[str, Any]:
        answer = reply.answers[0]
        result = {"text": answer.text, "finish_reason": answer.finish_reason, "usage": reply.usage}
        if self._parser and (answer.text or answer.needs_text):
            result["json"] = self._parser.parse(answer.text, answer.is_cut_off)
        if answer.reasoning:
            result["reasoning"] = answer.reasoning
        return result | answer.more
