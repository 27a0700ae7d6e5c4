"""HTTP to one engine, ours or external."""

import asyncio
from typing import Any

import aiohttp
from yarl import URL

from slimerl.errors import SlimerlError


class EngineUnavailable(Exception):
    """No answer, or a server error: asking again may help."""


class EngineGone(EngineUnavailable):
    """Nothing listens at its address."""


class EngineRefused(SlimerlError):
    """The engine understood the request and refused it: asking again will not help."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class EngineClient:
    def __init__(self, address: str, key: str | None, control_seconds: float) -> None:
        url = URL(address if "://" in address else f"http://{address}")
        self._base, self._query = url.with_query(None), url.query
        self.url = str(self._base.with_user(None)).rstrip("/")  # fit to be shown
        self.control_calls = 0  # that are open
        self._control_seconds = control_seconds
        self._session = aiohttp.ClientSession(
            # The server drops idle connections after 5 s; reusing one at that moment would fail.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            headers={"Authorization": f"Bearer {key}"} if key and not url.user else None,
            timeout=aiohttp.ClientTimeout(total=None),
        )

    async def call(self, route: str, body: Any = None, seconds: float | None = None, **query: Any) -> Any:
        """A POST if there is a body, else a GET. Proxy variables are ignored.

        A call with no `seconds` of its own is a control call, behind which the engine's scheduler may wait.
        """
        if self._session.closed:
            raise EngineUnavailable(f"{self.url} was given up")
        control, seconds = seconds is None, seconds or self._control_seconds
        url = (self._base / route.removeprefix("/")).with_query({**self._query, **query})
        self.control_calls += control
        try:
            async with (
                asyncio.timeout(seconds),
                self._session.request("GET" if body is None else "POST", url, json=body) as reply,
            ):
                if reply.status == 200:
                    return await (reply.json() if reply.content_type == "application/json" else reply.text())
                problem = f"{self.url}{route} answered {reply.status}: {(await reply.text())[:500]}"
        except TimeoutError:
            raise EngineUnavailable(
                f"{self.url}{route} did not answer within {round(seconds, 1):g} s"
            ) from None
        except (aiohttp.ClientError, ValueError) as error:
            gone = isinstance(getattr(error, "os_error", None), ConnectionRefusedError)
            raise (EngineGone if gone else EngineUnavailable)(
                f"{self.url}{route}: {error or type(error).__name__}"
            ) from None
        finally:
            self.control_calls -= control
        if reply.status >= 500 or reply.status in (408, 429):
            raise EngineUnavailable(problem)
        raise EngineRefused(problem, reply.status)

    async def flush(self) -> None:
        """Waits until the engine is idle, and empties its prefix cache."""
        await self.call("/flush_cache", {}, timeout=min(60, int(self._control_seconds)))

    async def close(self) -> None:
        """Calls in flight fail at once."""
        await self._session.close()
