"""One row's request to an engine, for the peers that have no quick client of their own."""

from functools import cached_property
from typing import Any

import aiohttp

PROMPT = "Label this review: {title} {text}"


def request_for(title: str, text: str) -> dict[str, Any]:
    return {"model": "m", "messages": [{"role": "user", "content": PROMPT.format(title=title, text=text)}]}


class Asker:
    def __init__(self, url: str) -> None:
        self._url = f"{url}/chat/completions"

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    async def ask(self, title: str, text: str) -> str:
        async with self._session.post(self._url, json=request_for(title, text)) as response:
            return (await response.json())["choices"][0]["message"]["content"]
