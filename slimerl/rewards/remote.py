"""Asks a reward server for a sample's reward, and retries while it fails."""

import asyncio
import json
from typing import Any

import aiohttp
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from slimerl.rewards.worker import RewardTimeout
from slimerl.types.credentials import MASK

TRIES, FIRST_BACK_OFF = 7, 0.25  # seconds, doubled each time
IN_FLIGHT = 256


class RemoteError(Exception):
    """The server gave no reward."""


class _MayPass(RemoteError):
    """A failure that is tried again."""


class RewardServer:
    """`option` is the flag that names it."""

    def __init__(self, url: str, option: str, key: str | None = None) -> None:
        self._url, self._option, self._key, self._slots = url, option, key, asyncio.Semaphore(IN_FLIGHT)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
            headers={"Authorization": f"Bearer {key}"} if key else None,
            json_serialize=lambda value: json.dumps(value, default=str),
        )

    async def ask(self, payload: dict[str, Any], seconds: float) -> Any:
        """The JSON reply. `seconds` covers the retries, but not the wait for a slot."""
        stop, wait = stop_after_attempt(TRIES), wait_exponential(FIRST_BACK_OFF)
        retrying = AsyncRetrying(retry=retry_if_exception_type(_MayPass), stop=stop, wait=wait, reraise=True)
        try:
            async with self._slots, asyncio.timeout(seconds):
                return await retrying(self._post, payload)
        except TimeoutError:
            raise RewardTimeout from None

    async def close(self) -> None:
        await self._session.close()

    async def _post(self, payload: dict[str, Any]) -> Any:
        try:
            async with self._session.post(self._url, json=payload) as reply:
                body = await reply.read()
        except aiohttp.ClientError as error:
            raise _MayPass(f"{self._option} gave no reward: {type(error).__name__}: {error}") from None
        if reply.status >= 300:
            body = (
                body.replace(self._key.encode(), MASK.encode()) if self._key else body
            )  # a server may echo it
            kind = _MayPass if reply.status >= 500 or reply.status == 429 else RemoteError
            raise kind(f"{self._option} gave no reward: HTTP {reply.status}: {body!r:.200}")
        try:
            return json.loads(body)
        except ValueError:
            raise RemoteError(f"the reply of {self._option} is not JSON: {body!r:.200}") from None
