"""The handler of `llm:`: send an item's request, and make a result of the reply."""

import asyncio
import itertools
from collections import Counter
from typing import TYPE_CHECKING, Any

from shardrun.errors import BadAnswerError, ItemError, UnavailableError, UsageError
from shardrun.formats.encode import extension_of
from shardrun.models.base import ServedModel
from shardrun.models.llm.choosing import LLAMA, Ask, Chooser
from shardrun.models.llm.client import EngineClient
from shardrun.models.llm.cut_prompts import PromptCheck
from shardrun.models.llm.labels import label_of
from shardrun.models.llm.options import LlmOptions
from shardrun.models.llm.replies import CHAT, EMBEDDINGS, Answer, NoImagesError, RejectedRequestError, Reply
from shardrun.models.llm.requests import EngineRequest, RequestMaker
from shardrun.util.logs import log

if TYPE_CHECKING:
    from shardrun.models.llm.engine_process import EngineProcess

_SEEDS_APART = 10_007
"""Jobs with neighbouring seeds share no answers."""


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
        self._options = options
        self._chooser = Chooser(options, client)
        self._listing: asyncio.Task[dict[str, Any]] | None = None
        self._parser = None
        if options.schema:
            from shardrun.models.llm.schema import AnswerParser

            self._parser = AnswerParser(options.schema)
        self._route, self._has_answered = CHAT, False
        self._trials: dict[str, asyncio.Task[None]] = {}

    def identify(self, row: Any) -> dict[str, Any]:
        return {"custom_id": row["custom_id"]} if self._requests.is_batch_row(row) else {}

    def load(self, item: Any) -> EngineRequest:
        return self._requests.for_item(item)

    async def predict(self, request: EngineRequest) -> Any:
        if self._options.choices or self._options.n > 1:
            result = await self._by_several_requests(request)
        else:
            reply = await self._ask_whole(request)
            for answer in reply.answers:
                answer.check()
            usage = {"usage": reply.usage}
            result = usage if request.route == EMBEDDINGS else self._result(reply.answers[0], usage)
            result |= {"response": reply.body} if request.is_from_batch else {}
            request.is_cut_off = any(answer.is_cut_off for answer in reply.answers)
        if request.is_cut_off:
            log.warning("Some answers stop at the limit of -o max_tokens, or of the context.", extra={"once": True})
        if request.is_from_batch or extension_of(self.suffix) not in ("txt", "md"):
            return result
        if not result["text"].strip():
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

    async def _by_several_requests(self, request: EngineRequest) -> dict[str, Any]:
        numbers = itertools.count()

        async def ask(route: str = CHAT, **fields: Any) -> Reply:
            if (number := next(numbers)) == len(request.replies):
                request.replies.append(await self._ask_whole(request.varied(route, **fields) if fields else request))
            return request.replies[number]

        try:
            owner = await self._owner()
            is_drawn = self._options.n > 1
            result = await (self._draw(ask, owner) if is_drawn else self._chooser.result(request, ask, owner))
        except UnavailableError:
            self._listing = self._listing if self._has_answered else None  # an engine that is away lists nothing
            raise
        request.is_cut_off = any(Answer("", each["finish_reason"]).is_cut_off for each in result.get("answers", ()))
        counts = {name: [each.usage[name] for each in request.replies] for name in request.replies[0].usage}
        usage = {name: None if None in each else sum(filter(None, each)) for name, each in counts.items()}
        return result | {"usage": usage}

    async def _owner(self) -> str:
        """Return the engine's name for itself, such as "vllm"."""
        self._listing = self._listing or asyncio.create_task(self._client.look_up("models", seconds=60))
        match await asyncio.shield(self._listing):
            case {"data": [{"owned_by": str(owner)}, *_]}:
                return owner
        return ""

    async def _draw(self, ask: Ask, owner: str) -> dict[str, Any]:
        """Collect `n` answers. Those that a request leaves out, and bad ones while they are few, are asked for singly.

        Under a seed each has its own, or they might all be the same. Of several, llama-server counts only one's tokens.
        """
        wanted, seed = self._options.n, self._options.fields(CHAT).get("seed")
        has_seed = isinstance(seed, int) and seed >= 0
        answers: list[dict[str, Any]] = []
        errors: list[BadAnswerError] = []
        while len(answers) < wanted:
            if len(errors) > len(answers) + 1:
                raise errors[-1]
            number = len(answers) + len(errors)
            fields = {"seed": ((seed or 0) * _SEEDS_APART + number) % 2**31} if has_seed else {}
            for answer in (await ask(**fields, n=None if number or has_seed or owner == LLAMA else wanted)).answers:
                try:
                    answer.check()
                    answers.append(self._result(answer, {}))
                except BadAnswerError as error:
                    errors.append(error)
        votes = Counter(each["label"] for each in answers[:wanted] if self._options.choices)
        return ({"label": votes.most_common(1)[0][0]} if votes else {}) | {"answers": answers[:wanted]}

    async def _ask_whole(self, request: EngineRequest) -> Reply:
        was_told_to_sample = "do_sample" in self._requests.adaptations
        reply = await self._ask(request)
        if self._options.n > 1 and reply.is_from_transformers and not was_told_to_sample:  # or it ignores temperature
            self._requests.adaptations |= {"do_sample"}
            reply = await self._ask(request)
        await self._prompt_check.require_whole(request, reply)
        self._route, self._has_answered = request.route, True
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
                await self._post(route, self._requests.adapted(self._requests.trial(route)))
                return
            except RejectedRequestError as error:
                refusals.append(str(error))
        advice = "It does so whatever the prompt, so check the model's name, the engine's address, and the -o options."
        raise UsageError("\n".join([*dict.fromkeys(refusals), advice]))

    def _result(self, answer: Answer, usage: dict[str, Any]) -> dict[str, Any]:
        result = {"text": answer.text, "finish_reason": answer.finish_reason, **usage}
        if self._options.choices:
            label = label_of(answer, self._options.choices)
            result = {"label": label, "text": label, "finish_reason": "stop"}
        if self._parser and (answer.text or answer.needs_text):
            result["json"] = self._parser.parse(answer.text, answer.is_cut_off)
        if answer.reasoning:
            result["reasoning"] = answer.reasoning
        return result | answer.more
