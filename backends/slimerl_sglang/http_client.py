"""Makes HTTP calls to one SGLang server within their deadlines, and turns each fault into our own error."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from http import HTTPStatus
from typing import Any

import aiohttp
from yarl import URL

from slimerl.types.engine import Json
from slimerl.types.errors import EngineGone, EngineRaised, EngineRefused, EngineUnavailable
from slimerl_sglang.wire import encode_body

type Read = Callable[[bytes], Awaitable[Any]]


async def _read_json(content: bytes) -> Any:
    return json.loads(content)


class HttpClient:
    """A connection pool for one server. `control_calls` counts the control calls that are open."""

    def __init__(self, url: URL, key: str | None, control_seconds: float) -> None:
        self._base = url.with_query(None)
        self._query = url.query
        self.url = str(self._base.with_user(None)).rstrip("/")
        self.control_calls = 0
        self._control_seconds = control_seconds
        self._session = aiohttp.ClientSession(
            # The server drops idle connections after 5 s; reusing one at that moment would fail.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            headers={"Authorization": f"Bearer {key}"} if key and not url.user else None,
            timeout=aiohttp.ClientTimeout(total=None),
            json_serialize=encode_body,
        )

    async def call(
        self,
        route: str,
        body: Any = None,
        seconds: float | None = None,
        read: Read = _read_json,
        **query: Any,
    ) -> Any:
        """POST the body, or GET if there is none, and return what `read` makes of the reply.

        A call with no `seconds` of its own is a control call, behind which the engine's scheduler may wait.
        Proxy variables are ignored.
        """
        if seconds is not None:
            return await self._call(route, body, seconds=seconds, read=read, query=query)
        with self._control_call():
            return await self._call(route, body, seconds=self._control_seconds, read=read, query=query)

    async def _call_without_deadline(self, route: str, body: Json) -> None:
        """Make a control call whose time grows with the model, such as a whole weight update."""
        with self._control_call():
            async with self._open("POST", route, {}, json=body) as reply:
                await reply.read()

    @contextlib.contextmanager
    def _control_call(self) -> Iterator[None]:
        self.control_calls += 1
        try:
            yield
        finally:
            self.control_calls -= 1

    async def _call(self, route: str, body: Any, *, seconds: float, read: Read, query: Json) -> Any:
        method = "GET" if body is None else "POST"
        async with self._deadline(route, seconds), self._open(method, route, query, json=body) as reply:
            content = await reply.read()
            return await read(content) if reply.content_type == "application/json" else content

    @contextlib.asynccontextmanager
    async def _deadline(self, route: str, seconds: float) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(seconds):
                yield
        except TimeoutError:
            message = f"{self.url}{route} did not answer within {round(seconds, 1):g} s"
            raise EngineUnavailable(message) from None

    @contextlib.asynccontextmanager
    async def _open(
        self, method: str, route: str, query: Json, **body: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yield a reply whose status is OK. A fault in getting or reading it raises one of our errors."""
        if self._session.closed:
            raise EngineUnavailable(f"{self.url} was given up")
        url = (self._base / route.removeprefix("/")).with_query({**self._query, **query})
        try:
            async with self._session.request(method, url, **body) as reply:
                if reply.status != HTTPStatus.OK:
                    raise error_for_status(self.url + route, reply.status, await reply.read())
                yield reply
        except (aiohttp.ClientError, asyncio.IncompleteReadError, ValueError) as error:
            gone = isinstance(getattr(error, "os_error", None), ConnectionRefusedError)
            kind = EngineGone if gone else EngineUnavailable
            raise kind(f"{self.url}{route}: {error or type(error).__name__}") from None

    async def close(self) -> None:
        await self._session.close()


def error_for_status(url: str, status: int, content: bytes) -> Exception:
    """Return an EngineUnavailable if the call is worth another try, and otherwise an EngineRefused."""
    message = f"{url} answered {status}: {content.decode(errors='replace')[:500]}"
    if status == HTTPStatus.INTERNAL_SERVER_ERROR:
        return EngineRaised(message)
    if status > 500 or status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS):
        return EngineUnavailable(message)
    return EngineRefused(message, status)
