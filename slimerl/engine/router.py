"""Serves the /generate route at which plug-ins reach the dispatcher over HTTP."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web

from slimerl.engine.dispatcher import Dispatcher, RequestGroup
from slimerl.system.concurrency import on_loop, side_loop, together
from slimerl.types.engine import Json
from slimerl.types.errors import EngineRefused, SlimerlError, UsageError

GENERATE = "/generate"
MAX_REQUEST_BYTES = 64 << 20
MAX_COPIES = 4096
BLOCKED_SECONDS = 120.0
# The dispatcher cannot resume the first; the others would make an engine run code or fetch addresses.
REFUSED_FIELDS = ("stream", "custom_logit_processor", "images", "image_data", "video_data", "audio_data")
BLOCKED = (
    "the rollout manager's event loop is blocked. Does an `async def` plug-in call /generate with a client "
    "that blocks? Await the request, or make the function a plain `def`."
)


def router_url(args: Any) -> str:
    return f"http://{args.sglang_router_ip}:{args.sglang_router_port}/generate"


async def answer(dispatcher: Dispatcher, request: Any, group: RequestGroup | None = None) -> Any:
    """Takes what SGLang takes: ids or text, for one prompt or a list of them."""
    if not isinstance(request, dict) or not (prompt := request.get("input_ids") or request.get("text")):
        raise EngineRefused("/generate takes a JSON object with input_ids or text")
    for name in filter(request.get, REFUSED_FIELDS):
        raise EngineRefused(f"/generate does not support {name} here")
    rest = {name: value for name, value in request.items() if name not in ("input_ids", "text")}
    single = not isinstance(prompt, list) or isinstance(prompt[0], int)
    prompts = [prompt] if single else prompt
    sampling = rest.get("sampling_params") or {}
    samplings = sampling if isinstance(sampling, list) else [sampling] * len(prompts)
    if len(samplings) != len(prompts):
        raise EngineRefused(f"{len(prompts)} prompts came with {len(samplings)} sampling_params")
    requests = []
    for each, own in zip(prompts, samplings, strict=True):
        requests += [rest | copy for copy in _copies(dispatcher, each, own)]
    if single and len(requests) == 1:
        return await dispatcher.generate(requests[0], group)
    return await together(dispatcher.generate(each, group) for each in requests)


def _copies(dispatcher: Dispatcher, prompt: Any, sampling: Any) -> list[Json]:
    plan = dispatcher.pool.plan
    ids = dispatcher.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
    # An id outside the embedding would crash each engine in turn.
    if not isinstance(ids, list) or not all(isinstance(i, int) and 0 <= i < plan.model.vocab for i in ids):
        raise EngineRefused(f"input_ids must be a list of ids below {plan.model.vocab}")
    if not isinstance(sampling, dict) or not isinstance(sampling.get("max_new_tokens"), int | None):
        raise EngineRefused("sampling_params must be an object, and its max_new_tokens a whole number")
    count = sampling.get("n", 1)
    if not isinstance(count, int) or not 1 <= count <= MAX_COPIES:
        raise EngineRefused(f"n must be between 1 and {MAX_COPIES}")
    sampling = sampling | {"n": 1}
    if sampling.get("max_new_tokens", 0) is None:
        sampling["max_new_tokens"] = max(plan.max_context - len(ids), 0)
    samplings = [sampling] * count
    if isinstance(seed := sampling.get("sampling_seed"), int):
        samplings = [sampling | {"sampling_seed": seed + i} for i in range(count)]
    return [{"input_ids": ids, "sampling_params": each} for each in samplings]


@contextlib.asynccontextmanager
async def serve_router(
    dispatcher: Dispatcher, host: str, port: int, frozen: str | None = None
) -> AsyncIterator[int]:
    """Yields the port. It listens on another thread, so a plug-in that blocks this one is told so."""
    home, side = asyncio.get_running_loop(), side_loop("router")

    async def generate(request: web.Request) -> web.Response:
        try:
            body = await request.json()
            await _reach(home)
            return web.json_response(
                await on_loop(home, answer(dispatcher, body, RequestGroup(frozen=frozen) if frozen else None))
            )
        except (ValueError, SlimerlError) as error:
            status = 400 if isinstance(error, ValueError | EngineRefused) else 503
            return web.json_response({"error": {"message": str(error)}}, status=status)

    async def health(request: web.Request) -> web.Response:
        return web.Response()

    async def start() -> web.AppRunner:
        application = web.Application(client_max_size=MAX_REQUEST_BYTES)
        application.add_routes([web.post(GENERATE, generate), web.get("/health", health)])
        runner = web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.TCPSite(runner, host, port, backlog=4096).start()
        except (OSError, OverflowError) as error:
            await runner.cleanup()
            raise UsageError(
                f"cannot listen at --sglang-router-ip {host}, --sglang-router-port {port}: {error}"
            ) from None
        return runner

    runner = await on_loop(side, start())
    try:
        yield runner.addresses[0][1]
    finally:
        await on_loop(side, runner.cleanup())


async def _reach(loop: asyncio.AbstractEventLoop) -> None:
    try:
        await asyncio.wait_for(on_loop(loop, asyncio.sleep(0)), BLOCKED_SECONDS)
    except TimeoutError:
        raise SlimerlError(BLOCKED) from None
