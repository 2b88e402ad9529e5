"""The most tokens that a request can use, which `--budget` reserves before it is sent."""

import json
from typing import Any

from shardrun.errors import UsageError
from shardrun.models.llm.replies import COMPLETIONS, EMBEDDINGS
from shardrun.summary import Tokens

NO_LIMIT = "--budget must know how long an answer can be. Add -o max_tokens=N."
LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")

_TEMPLATE = 128
"""What a chat template adds, such as a default system prompt. The rest has no more tokens than bytes."""
_IMAGE = 50_000
"""No size of file bounds it. The dearest known is gpt-4o-mini, at 48,169."""
_IMAGES = ("image_url", "input_image")
_UNSEEN = (
    "previous_response_id", "conversation", "web_search_options",
    "file_id", "file_url", "file_data", "input_audio", "audio_url", "video_url",
)  # fmt: skip
"""With these, the prompt holds more than the request shows."""


def worst_case(route: str, body: bytes) -> Tokens:
    request = json.loads(body)
    limits = [request[name] for name in LIMITS if type(request.get(name)) is int and request[name] >= 0]
    if not limits and route != EMBEDDINGS:
        raise UsageError(NO_LIMIT)
    copies = max(count if type(count := request.get(name)) is int else 1 for name in ("n", "best_of"))
    prompts = len(request["prompt"]) if route == COMPLETIONS and isinstance(request.get("prompt"), list) else 1
    size = len(body) + _beyond_bytes(
        {key: each for key, each in request.items() if key not in ("response_format", "text")}
    )
    return Tokens(copies * (size + _TEMPLATE), copies * prompts * max(limits, default=0))


def _beyond_bytes(value: Any) -> int:
    """Count each image in place of its bytes, and refuse what has no bound."""
    if isinstance(value, list):
        return sum(map(_beyond_bytes, value))
    if not isinstance(value, dict):
        return 0
    if value.get("type") in _IMAGES:
        return _IMAGE - len(json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode())
    tools = value["tools"] if isinstance(value.get("tools"), list) else ()
    hosted = (tool.get("type") for tool in tools if isinstance(tool, dict) and tool.get("type") != "function")
    if unseen := next(hosted, None) or next(filter(value.get, _UNSEEN), None):
        raise UsageError(
            f"--budget cannot know how many tokens a request with {unseen} uses. Leave out one of the two."
        )
    return sum(_beyond_bytes(each) for key, each in value.items() if key != "tools")
