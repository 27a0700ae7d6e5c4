"""Makes the request that puts a group's prompt into an engine's cache before the group's own requests."""

import asyncio
from dataclasses import dataclass

from slimerl.config.architecture import Architecture
from slimerl.engine.state import Scheduler
from slimerl.types.engine import EngineClient
from slimerl.types.generation import Request
from slimerl.types.images import span

WORTH_PREFILLING = 16  # prompt tokens; a shorter prompt is not worth a round trip


@dataclass(frozen=True, kw_only=True)
class Prefill:
    """Describes a prefill that has been sent."""

    id: str
    scheduler: Scheduler
    client: EngineClient  # an engine gets a new one when it restarts
    version: int  # of the weights; an update empties the cache
    can_lead: bool  # the engine itself can keep requests waiting for it
    answered: asyncio.Task[None]


def prefill_request(first: Request, model: Architecture) -> Request:
    """Return a request that caches the prompt of `first`, and samples nothing."""
    tokens = first.tokens
    # A request runs its last token itself, and so cannot use a recurrent state from after that token.
    if model.recurrent and not _ends_in_an_image(first):
        tokens = tokens[:-1]
    return Request(tokens=tokens, images=first.images, sampling={"max_new_tokens": 0}, with_log_probs=False)


def _ends_in_an_image(request: Request) -> bool:
    """Tell whether the last token is an image's, or the closing mark by which an engine finds the image."""
    return any(span(image).stop + 1 >= len(request.tokens) for image in request.images)
