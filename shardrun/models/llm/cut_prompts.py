"""Notice when an engine leaves out part of a prompt, and answers as if it had read it all.

No such engine says so. What shows it is the count of prompt tokens, which does not follow a change to the prompt.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable
from typing import Any

from shardrun.errors import ItemError, ServerError
from shardrun.models.llm.client import EngineClient
from shardrun.models.llm.replies import EMBEDDINGS, RESPONSES, NoImagesError, Reply
from shardrun.models.llm.requests import EngineRequest, as_bytes

_LEAST_CONTEXT = 2048
"""The smallest that Ollama has had by default, for a release that does not tell its own."""


class PromptCheck:
    def __init__(self, client: EngineClient, post: Callable[[str, bytes], Awaitable[Reply]]) -> None:
        self._client = client
        self._post = post
        self._contexts: asyncio.Task[dict[str, Any] | None] | None = None
        self._sees_images = False
        self._checking_sight = asyncio.Lock()

    async def require_whole(self, request: EngineRequest, reply: Reply) -> None:
        if request.route == EMBEDDINGS:
            texts = json.loads(request.body).get("input")
            if isinstance(texts, list) and len(reply.answers) < sum(not isinstance(each, int) for each in texts):
                raise ServerError(f"The engine's reply has {len(reply.answers)} vectors for {len(texts)} texts.")
        if not (tokens := reply.usage["prompt_tokens"]):
            return
        self._contexts = self._contexts or asyncio.create_task(self._ask_for_contexts())
        contexts = await asyncio.shield(self._contexts)
        if contexts is not None or reply.body.get("system_fingerprint") == "fp_ollama":
            await self._check_length(request, reply, tokens, contexts or await self._ask_for_contexts() or {})
        elif request.has_image and reply.is_from_transformers:
            await self._check_sight(request, tokens)

    async def _check_sight(self, request: EngineRequest, tokens: int) -> None:
        """`transformers serve` drops a text model's images and invents an answer."""
        async with self._checking_sight:
            if not self._sees_images:
                body = json.loads(request.body)
                last = body["messages"][-1]
                last["content"] = "".join(part.get("text", "") for part in last["content"])
                self._sees_images = await self._count(request.route, body) != tokens
        if not self._sees_images:
            raise NoImagesError("This model takes no images: the engine leaves them out. Use a vision-language model.")

    async def _check_length(self, request: EngineRequest, reply: Reply, tokens: int, contexts: dict[str, Any]) -> None:
        """Ollama drops a chat's first messages, and cuts a prompt to all or half of its context.

        It also forgets the start of the prompt when an answer reaches the end of the context.
        """
        body = json.loads(request.body)
        context = contexts.get(name := body["model"].lower()) or contexts.get(f"{name}:latest")
        answer = reply.usage["completion_tokens"] or 0
        is_cut = bool(context and answer and tokens + answer > context)
        key = next(key for key in ("messages", "input", "prompt", "model") if key in body)
        has_history = isinstance(body[key], list) and len(body[key]) > 2
        if not is_cut and (has_history or 2 * tokens >= (context or _LEAST_CONTEXT)):
            is_cut = await self._count(request.route, body | {key: _longer(body[key])}) <= tokens
        if is_cut:
            raise ItemError(
                "The prompt and its answer are too long for Ollama's context, so it left out part of the prompt. "
                "Start it with a higher OLLAMA_CONTEXT_LENGTH."
            )

    async def _ask_for_contexts(self) -> dict[str, Any] | None:
        """Return the contexts of the models that Ollama has loaded, or None for another engine."""
        if not isinstance(loaded := (await self._client.look_up("../api/ps")).get("models"), list):
            return None
        return {str(each.get("name")).lower(): each.get("context_length") for each in loaded}

    async def _count(self, route: str, body: dict[str, Any]) -> int:
        limit = {} if route == EMBEDDINGS else {"max_output_tokens" if route == RESPONSES else "max_tokens": 1}
        return (await self._post(route, as_bytes(body | limit))).usage["prompt_tokens"] or 0


def _longer(prompt: Any) -> Any:
    """Add a word to the part of a prompt that would be cut: the longest of several texts, or the first turn."""
    match prompt:
        case str():
            return prompt + " and so"
        case {"content": str() | list() as content}:
            return prompt | {"content": _longer(content)}
        case {"text": str(text)}:
            return prompt | {"text": _longer(text)}
        case [str(), *_]:
            longest = max(prompt, key=len)
            return [_longer(each) if each is longest else each for each in prompt]
        case [first, *rest]:
            is_system = isinstance(first, dict) and first.get("role") == "system"
            if is_system or (longer := _longer(first)) == first:
                return [first, *_longer(rest)]
            return [longer, *rest]
    return prompt
