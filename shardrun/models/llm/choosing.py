"""`-o choices`: make the requests that give an item's label and scores, in the way that its engine allows."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from shardrun.errors import UsageError
from shardrun.models.llm.client import EngineClient
from shardrun.models.llm.forced_scores import ForcedScores, Question, Spelling
from shardrun.models.llm.held_scores import HeldScores
from shardrun.models.llm.labels import label_of, label_schema
from shardrun.models.llm.options import LlmOptions
from shardrun.models.llm.replies import CHAT, COMPLETIONS, TEMPLATE, TOKENIZE, RejectedRequestError, Reply
from shardrun.models.llm.requests import EngineRequest, as_bytes
from shardrun.util.logs import log

Ask = Callable[..., Awaitable[Reply]]
"""Sends an item's request, with the given fields changed, and to another route if one is given."""

LLAMA = "llamacpp"
_FILLER = "a"
_SCHEMA_NOT_IN_PROMPT = ("vllm", "sglang", "fp_ollama")
"""These engines can be asked again with fewer labels. For others, that would change the probabilities."""


class Chooser:
    def __init__(self, options: LlmOptions, client: EngineClient) -> None:
        self._labels, self._fields, self._client = options.choices, options.fields(CHAT), client
        self._spellings: dict[str, Spelling] = {}
        self._end = 0
        """The token with which the chat's template ends a turn. A grammar would also let others end the answer."""
        self._preparing = asyncio.Lock()
        self._slots: asyncio.Semaphore | None = None
        """With one item for each of llama-server's slots, an item's next request finds its prompt still there."""

    async def result(self, request: EngineRequest, ask: Ask, owner: str) -> dict[str, Any]:
        """Return an item's result but for its usage. `owner` is the engine's name for itself."""
        slots = await self._prepare() if owner == LLAMA else None
        # A prompt of tokens, which split characters need, cannot hold an image.
        if slots and not (request.has_image and any(each.whole_from for each in self._spellings.values())):
            async with slots:
                label, scores, reasoning = await self._forced(request, ask)
        else:
            label, scores, reasoning = await self._held(ask, owner)
        best_first = sorted(scores, key=lambda each: -scores[each])
        if label not in scores:
            message = "Some labels have no scores: the engine gives no probabilities, or too few."
            log.warning(message, extra={"once": True})
            best_first = []
        label = best_first[0] if best_first else label
        more = {"reasoning": reasoning, "predictions": [{"label": each, "score": scores[each]} for each in best_first]}
        return {"label": label, "text": label, "finish_reason": "stop"} | {key: it for key, it in more.items() if it}

    async def _held(self, ask: Ask, owner: str) -> tuple[str, dict[str, float], str]:
        reply = await ask()
        answer = reply.answers[0]
        label, scores = label_of(answer, self._labels), HeldScores(self._labels, answer.tokens)
        may_ask_again = owner in _SCHEMA_NOT_IN_PROMPT or reply.body.get("system_fingerprint") in _SCHEMA_NOT_IN_PROMPT
        while may_ask_again and not answer.reasoning and (branch := scores.take_branch()):
            wanted = self._fields["response_format"]["json_schema"] | {"schema": label_schema(branch.labels)}
            reply = await ask(response_format={"type": "json_schema", "json_schema": wanted})
            scores.follow(branch, reply.answers[0].tokens)
        return label, scores.scores(), answer.reasoning

    async def _forced(self, request: EngineRequest, ask: Ask) -> tuple[str, dict[str, float], str]:
        scores = ForcedScores({each: self._spellings[each] for each in self._labels}, self._spellings[_FILLER].ids[-1])
        no_thinking = {"enable_thinking": False} | self._fields.get("chat_template_kwargs", {})
        free = {"response_format": None, "chat_template_kwargs": no_thinking, "max_completion_tokens": None}
        prompt = None
        while question := scores.next_question():
            fields = free | {"grammar": question.grammar, "max_tokens": len(question.forced)}
            fields["logit_bias"] = {self._end: 100}  # the probabilities that it reports are from before any bias
            if question.given:
                prompt = prompt or await self._client.post(TEMPLATE, request.varied(CHAT, **free, max_tokens=1).body)
                fields |= {"messages": None, "prompt": [prompt.body["prompt"], *question.given], "top_logprobs": None}
                reply = await ask(COMPLETIONS, **fields, logprobs=question.alternatives)
            else:
                reply = await ask(**fields, logprobs=True, top_logprobs=question.alternatives)
            scores.learn(question, reply.answers[0].tokens)
        found = scores.scores()
        return max(found, key=found.__getitem__), found, ""

    async def _prepare(self) -> asyncio.Semaphore:
        """Ask llama-server, once, for the tokens of the labels and of a turn's end, and for its number of slots."""
        async with self._preparing:
            if self._slots is None:
                self._spellings = {text: await self._spell(text) for text in (*self._labels, _FILLER)}
                turns = [{"role": role, "content": f"({role} says)"} for role in ("user", "assistant", "user")]
                chat = (await self._ask_of_llama(TEMPLATE, {"messages": turns})).body["prompt"]
                self._end = (await self._spell(chat.rpartition(turns[1]["content"])[2].lstrip(), True)).ids[0]
                grammar = Question((), self._spellings[_FILLER].ids, 0).grammar  # older releases know no tokens there
                await self._ask_of_llama(COMPLETIONS, {"prompt": _FILLER, "grammar": grammar})
                self._slots = asyncio.Semaphore((await self._client.look_up("../props")).get("total_slots") or 256)
            return self._slots

    async def _spell(self, text: str, has_special_tokens: bool = False) -> Spelling:
        body = {"content": text, "with_pieces": True, "parse_special": has_special_tokens}
        return Spelling.read((await self._ask_of_llama(TOKENIZE, body)).body["tokens"])

    async def _ask_of_llama(self, route: str, body: dict[str, Any]) -> Reply:
        try:
            return await self._client.post(route, as_bytes(body | {"model": self._fields["model"], "max_tokens": 1}))
        except RejectedRequestError as error:
            raise UsageError(f"{error}\n-o choices needs a newer llama-server, and all its routes.") from None
