"""The client of a reward server."""

import asyncio
import json
from typing import Any

import aiohttp

from slimerl.rewards.worker import Late

BACK_OFF = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0)  # seconds before each retry
IN_FLIGHT = 256


class RemoteError(Exception):
    """The server gave no reward."""


class RewardServer:
    def __init__(self, url: str) -> None:
        self._url = url
        self._slots = asyncio.Semaphore(IN_FLIGHT)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
            json_serialize=lambda value: json.dumps(value, default=str),
        )

    async def ask(self, payload: dict[str, Any], seconds: float) -> Any:
        """The JSON reply. `seconds` covers the retries, but not the wait for a slot."""
        try:
            async with self._slots, asyncio.timeout(seconds):
                return await self._retry(payload)
        except TimeoutError:
            raise Late from None

    async def close(self) -> None:
        await self._session.close()

    async def _retry(self, payload: dict[str, Any]) -> Any:
        for pause in (0.0, *BACK_OFF):
            await asyncio.sleep(pause)
            try:
                async with self._session.post(self._url, json=payload) as reply:
                    body = await reply.read()
            except aiohttp.ClientError as error:
                cause = f"{type(error).__name__}: {error}"
                continue
            cause = f"HTTP {reply.status}: {body!r:.200}"
            if reply.status < 300:
                try:
                    return json.loads(body)
                except ValueError:
                    raise RemoteError(f"the reply of --rm-url is not JSON: {body!r:.200}") from None
            if reply.status < 500:
                break
        raise RemoteError(f"--rm-url gave no reward: {cause}")
