"""Serves the route of batch_format.py in SGLang 0.5.17's HTTP process.

SGLang spends more on an HTTP call than on the request in it. So the requests of a rollout would reach its
scheduler in a trickle, and be prefilled in many small passes. SGLang's own batches are no remedy: they either
answer only when all requests have ended, or stream every token, and one bad request fails the others.

Here each request still runs through `TokenizerManager.generate_request` by itself, under its own id. Only
its last step is ours: the requests that are ready together go to the scheduler in one message.
"""

import asyncio
import logging
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import numpy as np
import orjson
from sglang.srt.entrypoints.http_server import get_global_state
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.plugins.hook_registry import HookType
from sglang.srt.utils.json_response import dumps_json
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from slimerl.types.delta import DELTA_FORMAT
from slimerl.types.engine import Json
from slimerl.types.routes import from_base64
from slimerl_sglang import update_format
from slimerl_sglang.batch_format import AFTER, ANNOUNCEMENT, NO_EXPERTS, ROUTE, frame
from slimerl_sglang.hooks import add_hook

MANAGER = "sglang.srt.managers.tokenizer_manager.TokenizerManager"
REPLY_HEADERS = [
    (b"content-type", b"application/octet-stream"),
    (b"x-accel-buffering", b"no"),  # or a proxy may hold a finished request back
]

logger = logging.getLogger(__name__)


def register(app: Any) -> None:
    """Add the route to SGLang's application, whose middleware then checks the API key for this route too."""
    outbox = Outbox()
    add_hook(f"{MANAGER}._send_one_request", outbox.take, HookType.AROUND)
    add_hook(f"{MANAGER}.resolved_config_dict", _announce, HookType.AFTER)
    app.router.routes.insert(0, Route(ROUTE, BatchRoute(outbox), methods=["POST"]))  # they are tried in order


def _announce(settings: Json, *args: Any) -> Json:
    return settings | {ANNOUNCEMENT: ROUTE, update_format.ANNOUNCEMENT: True, DELTA_FORMAT: True}


class Outbox:
    """Holds the route's requests between their checks and their message to the scheduler."""

    def __init__(self) -> None:
        self._leaders: dict[str, str | None] = {}  # each open request's leader, which must end first
        self._followers: dict[str, list[Any]] = {}  # the waiting requests, by leader
        self._ready: list[Any] = []

    def open(self, rid: str, leader: str | None) -> None:
        self._leaders[rid] = leader

    def close(self, rid: str) -> None:
        """Note that a request has ended in any way, and release its followers."""
        self._leaders.pop(rid, None)
        for request in self._followers.pop(rid, ()):
            self._send_soon(request)

    def take(self, send_one: Callable[[Any, Any], None], manager: Any, request: Any) -> None:
        """Stand in for `_send_one_request`. The requests of other routes pass straight through."""
        if request.rid not in self._leaders:
            send_one(manager, request)
            return
        leader = self._leaders[request.rid]
        if leader is not None and leader in self._leaders:
            self._followers.setdefault(leader, []).append(request)
        else:
            self._send_soon(request)

    def flush(self) -> None:
        """Send the scheduler all requests that are ready."""
        ready = self._ready
        self._ready = []
        if not ready:
            return
        manager = get_global_state().tokenizer_manager
        manager._send_batch_request(ready)  # under DP attention, the controller routes each by itself
        for request in ready:
            state = manager.rid_to_state.get(request.rid)
            if state and state.abort_requested:  # the scheduler got that abort before it knew the request
                manager.abort_request(request.rid)

    def _send_soon(self, request: Any) -> None:
        if not self._ready:
            asyncio.get_running_loop().call_soon(self.flush)
        self._ready.append(request)


class BatchRoute:
    """The route's ASGI application."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        content = await Request(scope, receive).body()
        await send({"type": "http.response.start", "status": HTTPStatus.OK, "headers": REPLY_HEADERS})

        async def write(part: bytes, is_last: bool = False) -> None:
            await send({"type": "http.response.body", "body": part, "more_body": not is_last})

        bodies = {}  # by their place
        for place, (ids, line) in enumerate(_requests(content)):
            try:
                bodies[place] = orjson.loads(line) | {"input_ids": ids}
            except orjson.JSONDecodeError as error:  # as for an infinite logit bias
                await write(frame(place, HTTPStatus.BAD_REQUEST, _error_body(error)))

        async def answer(place: int) -> None:
            await write(await self._generate(place, bodies[place]))

        # The tasks start at once, so the scheduler runs the prefills while their followers are being checked.
        leaders = [place for place, body in bodies.items() if AFTER not in body]
        followers = [place for place, body in bodies.items() if AFTER in body]
        loop = asyncio.get_running_loop()
        tasks = []
        for places in (leaders, followers):
            tasks += [asyncio.Task(answer(place), loop=loop, eager_start=True) for place in places]
            self._outbox.flush()

        watching = asyncio.create_task(_abort_on_disconnect(receive, list(bodies.values())))
        try:
            await asyncio.gather(*tasks)
        finally:
            watching.cancel()
        await write(b"", is_last=True)

    async def _generate(self, place: int, body: Json) -> bytes:
        """Run the request as /generate would, and return its frame."""
        manager = get_global_state().tokenizer_manager
        self._outbox.open(body["rid"], leader=body.pop(AFTER, None))
        try:
            replies = [reply async for reply in manager.generate_request(GenerateReqInput(**body))]
            experts = await _take_experts(replies[-1])
            return frame(place, HTTPStatus.OK, dumps_json(replies[-1]), experts)
        except HTTPException as error:
            return frame(place, error.status_code, _error_body(error.detail))
        except ValueError as error:
            return frame(place, getattr(error, "status_code", HTTPStatus.BAD_REQUEST), _error_body(error))
        except Exception as error:
            logger.exception("a request failed")
            return frame(place, HTTPStatus.INTERNAL_SERVER_ERROR, _error_body(error))
        finally:
            self._outbox.close(body["rid"])


async def _take_experts(reply: Json) -> np.ndarray:
    """Take the routed experts out of the reply. As small integers, they need a fifth of the bytes."""
    text = reply["meta_info"].pop("routed_experts", None)
    return await asyncio.to_thread(from_base64, text) if text else NO_EXPERTS


def _requests(content: bytes) -> list[tuple[list[int], bytes]]:
    """Return the ids and the line of each request."""
    requests = []
    ids: list[int] = []
    for line in content.splitlines():
        if line.startswith(b"["):
            ids = orjson.loads(line)
        else:
            requests.append((ids, line))
    return requests


def _error_body(error: object) -> bytes:
    return dumps_json({"error": {"message": str(error)}})


async def _abort_on_disconnect(receive: Receive, bodies: list[Json]) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    for body in bodies:
        get_global_state().tokenizer_manager.abort_request(body["rid"])  # no effect if it has ended
