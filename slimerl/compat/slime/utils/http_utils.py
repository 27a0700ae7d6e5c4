import asyncio
import json
from typing import Any

import aiohttp

from slimerl.errors import SlimerlError
from slimerl.rollout.manager import running_manager
from slimerl.rollout.router import answer
from slimerl.rollout.threads import on_loop

PAUSE_SECONDS = 1.0
TRY_SECONDS = 14400.0


async def post(url: str, payload: Any, max_retries: int = 60, headers: dict[str, str] | None = None) -> Any:
    """The reply as JSON, or else as text. A connection error or a 5xx status is tried again."""
    manager = running_manager()
    if manager and manager.dispatcher and url == _router_url(manager.args):
        # Not over HTTP, so that the request keeps its group's engine and is aborted with it.
        return await on_loop(manager.loop, answer(manager.dispatcher, payload))
    async with aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(TRY_SECONDS)) as session:
        for tries in range(max(max_retries, 1)):
            await asyncio.sleep(PAUSE_SECONDS if tries else 0)
            try:
                async with session.post(url, json=payload or {}) as reply:
                    text = await reply.text()
            except (aiohttp.ClientError, TimeoutError) as error:
                problem = f"cannot be reached: {error!r}"
                continue
            if reply.ok:
                return _parsed(text)
            problem = f"answered {reply.status}: {text[:500]}"
            if reply.status < 500 and reply.status not in (408, 429):
                break
    raise SlimerlError(f"{url} {problem}")


def _router_url(args: Any) -> str:
    return f"http://{args.sglang_router_ip}:{args.sglang_router_port}/generate"


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
