"""Asks a teacher's SGLang server for its log-probs of a sample."""

import asyncio
import os

from yarl import URL

from slimerl.backend import KEY_VARIABLE
from slimerl.config.options import EngineOptions
from slimerl.data.sample import Sample, Status
from slimerl.errors import SlimerlError
from slimerl.rollout.client import EngineClient, EngineUnavailable
from slimerl.rollout.reply import Json

BACK_OFF = (0, 0.5, 1, 2, 4, 8, 16)  # seconds before each try


class Teacher:
    def __init__(self, url: str, options: EngineOptions) -> None:
        given = URL(url if "://" in url else f"http://{url}")
        address = given.with_path(given.path.rstrip("/").removesuffix("/generate"), keep_query=True)
        seconds = options.sglang_router_request_timeout_secs
        self.client = EngineClient(str(address), os.environ.get(KEY_VARIABLE), seconds)
        self._slots = asyncio.Semaphore(options.sglang_server_concurrency)

    async def score(self, sample: Sample) -> None:
        if (
            sample.teacher_log_probs is not None
            or not sample.response_length
            or sample.status is Status.FAILED
        ):
            return
        for pause in BACK_OFF:
            await asyncio.sleep(pause)
            try:
                async with self._slots:
                    reply = await self.client.call("/generate", teacher_request(sample))
                sample.teacher_log_probs = teacher_log_probs(sample, reply)
                return
            except EngineUnavailable as error:
                failure = error
        raise SlimerlError(f"the teacher at --rm-url does not answer: {failure}")


def teacher_request(sample: Sample) -> Json:
    return {
        "input_ids": sample.tokens,
        "sampling_params": {"max_new_tokens": 0},
        "return_logprob": True,
        "logprob_start_len": len(sample.tokens) - sample.response_length - 1,  # the first entry is empty
    }


def teacher_log_probs(sample: Sample, reply: Json) -> list[float]:
    entries = reply["meta_info"].get("input_token_logprobs") or []
    values = [entry[0] for entry in entries[len(entries) - sample.response_length :]]
    if len(values) != sample.response_length or None in values:
        raise SlimerlError(
            f"the teacher at --rm-url gave no log-prob for some token of sample {sample.index}"
        )
    return values
