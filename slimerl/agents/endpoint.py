"""The HTTP server that agents call. A request's key names its episode."""

import asyncio
import contextlib
import json
import secrets
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass, field, replace

from aiohttp import web
from pydantic_core import from_json, to_json
from yarl import URL

from slimerl.agents.calls import Answer, Api, ApiError, Event, Fields
from slimerl.agents.chat_completions import ChatCompletions, openai_error
from slimerl.agents.messages import Messages, anthropic_error
from slimerl.agents.responses import Responses
from slimerl.agents.session import Session
from slimerl.system.concurrency import cancel
from slimerl.system.network import LOOPBACK
from slimerl.types.engine import Json
from slimerl.types.errors import EngineRefused, EnginesFailed, UsageError, log

MAX_BODY_BYTES = 8 << 20
KEEP_ALIVE_SECONDS = 3.0
APIS: dict[str, type[Api]] = {
    "/chat/completions": ChatCompletions,
    "/responses": Responses,
    "/messages": Messages,
}
COUNT_TOKENS, MODELS = "/messages/count_tokens", "/models"
STREAM_HEADERS = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache"}
UNKNOWN_KEY = (
    "this is not the key of a running episode. Each episode has its own, so make the client inside the "
    "episode, and not when its module is imported"
)


@dataclass
class Access:
    """One episode's way in."""

    session: Session
    key: str = field(default_factory=lambda: "sk-" + secrets.token_urlsafe(24))
    apis: dict[str, Api] = field(default_factory=lambda: {route: api() for route, api in APIS.items()})
    handlers: set[asyncio.Future[object]] = field(default_factory=set)
    engines_failed: asyncio.Future[None] = field(default_factory=asyncio.Future)  # it ends the run


class Endpoint:
    def __init__(self, model: str) -> None:
        self.model, self.url = model, ""  # the address has no /v1
        self._episodes: dict[str, Access] = {}
        self._overridden: set[str] = set()

    @contextlib.asynccontextmanager
    async def listening(self, host: str, port: int) -> AsyncIterator[None]:
        application = web.Application(client_max_size=MAX_BODY_BYTES)
        application.router.add_route("*", "/{route:.*}", self._handle)
        runner = web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        try:
            try:
                await web.TCPSite(runner, host, port, backlog=4096).start()
            except (OSError, OverflowError) as error:
                raise UsageError(
                    f"cannot listen at --agent-host {host}, --agent-port {port}: {error}"
                ) from None
            reached = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
            self.url = str(URL.build(scheme="http", host=reached, port=runner.addresses[0][1]))
            yield
        finally:
            await runner.cleanup()

    @contextlib.contextmanager
    def admitting(self, session: Session) -> Iterator[Access]:
        access = Access(session)
        self._episodes[access.key] = access
        try:
            yield access
        finally:
            del self._episodes[access.key]
            for handler in access.handlers:
                handler.cancel()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        route = request.path.rstrip("/")
        while route.startswith("/v1/"):  # Anthropic's client adds it to an address that may have it already
            route = route.removeprefix("/v1")
        try:
            access, handler = self._access(request), asyncio.current_task()
            assert handler
            access.handlers.add(handler)
            try:
                return await self._route(request, route, access)
            finally:
                access.handlers.discard(handler)
        except ConnectionError:
            return web.Response(status=499)  # nobody reads it
        except Exception as error:
            refusal = _as_refusal(error)
            body = _error_body(request, refusal)
            return web.json_response(body, status=refusal.status, headers={"x-should-retry": "false"})

    def _access(self, request: web.Request) -> Access:
        bearer = request.headers.get("Authorization", "").partition(" ")[2].strip()
        if access := self._episodes.get(bearer) or self._episodes.get(request.headers.get("x-api-key", "")):
            return access
        raise ApiError(UNKNOWN_KEY, status=401)

    async def _route(self, request: web.Request, route: str, access: Access) -> web.StreamResponse:
        if request.method == "GET" and (route == MODELS or route.startswith(f"{MODELS}/")):
            return web.json_response(_models(self.model) if route == MODELS else _model(self.model))
        if request.method != "POST" or route not in (*APIS, COUNT_TOKENS):
            served = ", ".join(f"/v1{each}" for each in APIS)
            raise ApiError(
                f"{request.method} {request.path:.100} is not served; POST to {served}", status=404
            )
        api = access.apis["/messages" if route == COUNT_TOKENS else route]
        call = api.read(Fields(await _body(request)))
        if route == COUNT_TOKENS:
            return web.json_response({"input_tokens": len((await access.session.tokenize(call))[1])})
        call = call if call.model else replace(call, model=self.model)
        admitted = await access.session.admit(call)
        self._warn_of(call.overridden)
        response = web.StreamResponse(headers=STREAM_HEADERS) if call.stream else web.Response()

        async def deliver(answers: list[Answer]) -> None:
            reply = api.write(call, answers)
            if isinstance(response, web.Response):
                response.body, response.content_type = to_json(reply), "application/json"
                await response.prepare(request)
            await response.write_eof(_stream(api.events(call, reply)) if call.stream else b"")

        try:
            async with _kept_alive(request, response) if call.stream else contextlib.nullcontext():
                await access.session.answer(call, *admitted, deliver)
        except Exception as error:
            if isinstance(error, EnginesFailed) and not access.engines_failed.done():
                access.engines_failed.set_exception(error)
            if isinstance(error, ConnectionError) or not response.prepared:
                raise
            await response.write_eof(_stream([("error", _error_body(request, _as_refusal(error)))]))
        return response

    def _warn_of(self, fields: list[str]) -> None:
        if new := [name for name in fields if name not in self._overridden]:
            self._overridden.update(new)
            log.warning(
                f"the agent sets {', '.join(new)}, which has no effect: the run's own sampling options and "
                "--apply-chat-template-kwargs apply, since the trainer must know how each token was drawn"
            )


async def _body(request: web.Request) -> object:
    try:
        if (request.content_length or 0) <= MAX_BODY_BYTES:
            return from_json(await request.read())
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None
    except web.RequestPayloadError as error:
        raise ApiError(f"the body cannot be read: {error}") from None
    except web.HTTPRequestEntityTooLarge:
        pass
    raise ApiError(f"the body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB", status=413)


@contextlib.asynccontextmanager
async def _kept_alive(request: web.Request, response: web.StreamResponse) -> AsyncIterator[None]:
    """A reply is sent whole, and a client would give up on a stream that is silent until then."""

    async def comment() -> None:
        with contextlib.suppress(ConnectionError, RuntimeError):  # the agent has gone, or has its reply
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                await response.write(b": generating\n\n")

    await response.prepare(request)
    task = asyncio.create_task(comment())
    try:
        yield
    finally:
        await cancel([task])


def _stream(events: Iterable[Event]) -> bytes:
    lines = []
    for name, data in events:  # in ASCII, since some clients also split lines at Unicode's separators
        text = data if isinstance(data, str) else json.dumps(data)
        lines.append(f"event: {name}\ndata: {text}\n\n" if name else f"data: {text}\n\n")
    return "".join(lines).encode()


def _as_refusal(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if not isinstance(error, EngineRefused | EnginesFailed):
        log.warning(f"an agent's request could not be answered: {error!r:.300}", exc_info=error)
    return ApiError(str(error), status=400 if isinstance(error, EngineRefused) else 500)


def _error_body(request: web.Request, error: ApiError) -> Json:
    anthropic = "/messages" in request.path or "anthropic-version" in request.headers
    return anthropic_error(error) if anthropic else openai_error(error)


def _model(name: str) -> Json:
    """With the fields of both vendors."""
    openai = {"object": "model", "created": 0, "owned_by": "slimerl"}
    return {"id": name, "type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"} | openai


def _models(name: str) -> Json:
    return {"object": "list", "data": [_model(name)], "has_more": False, "first_id": name, "last_id": name}
