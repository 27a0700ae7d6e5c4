"""/generate for plug-ins, in front of the dispatcher."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web

from slimerl.errors import SlimerlError, UsageError
from slimerl.rollout.client import EngineRefused
from slimerl.rollout.dispatcher import Dispatcher, Json

MAX_REQUEST_BYTES = 64 << 20
# The dispatcher cannot resume the first; the others would make an engine run code or fetch addresses.
REFUSED_FIELDS = ("stream", "custom_logit_processor", "image_data", "video_data", "audio_data")


async def answer(dispatcher: Dispatcher, request: Any) -> Any:
    """Takes what SGLang takes: ids or text, for one prompt or a list of them."""
    if not isinstance(request, dict) or not (prompt := request.get("input_ids") or request.get("text")):
        raise EngineRefused("/generate takes a JSON object with input_ids or text")
    for name in filter(request.get, REFUSED_FIELDS):
        raise EngineRefused(f"/generate does not support {name} here")
    rest = {name: value for name, value in request.items() if name not in ("input_ids", "text")}
    sampling = rest.get("sampling_params") or {}
    single = not isinstance(prompt, list) or isinstance(prompt[0], int)
    prompts = [prompt] if single else prompt
    requests: list[Json] = []
    for each, own in zip(
        prompts, sampling if isinstance(sampling, list) else [sampling] * len(prompts), strict=False
    ):
        ids = dispatcher.tokenizer.encode(each) if isinstance(each, str) else each
        if not isinstance(ids, list) or not isinstance(own, dict):
            raise EngineRefused("input_ids must be a list of ids, and sampling_params an object")
        requests += [rest | {"input_ids": ids, "sampling_params": own | {"n": 1}}] * own.get("n", 1)
    replies = await asyncio.gather(*map(dispatcher.generate, requests))
    return replies[0] if single and len(replies) == 1 else replies


@contextlib.asynccontextmanager
async def serve_router(dispatcher: Dispatcher, host: str, port: int) -> AsyncIterator[int]:
    """Yields the port."""

    async def generate(request: web.Request) -> web.Response:
        try:
            return web.json_response(await answer(dispatcher, await request.json()))
        except (ValueError, SlimerlError) as error:
            status = 400 if isinstance(error, ValueError | EngineRefused) else 503
            return web.json_response({"error": {"message": str(error)}}, status=status)

    async def health(request: web.Request) -> web.Response:
        return web.Response()

    application = web.Application(client_max_size=MAX_REQUEST_BYTES)
    application.add_routes([web.post("/generate", generate), web.get("/health", health)])
    runner = web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=4096).start()
        except OSError as error:
            raise UsageError(
                f"cannot listen at --sglang-router-ip {host}, --sglang-router-port {port}: {error}"
            ) from None
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()
