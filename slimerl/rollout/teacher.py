"""Asks a teacher's SGLang server for its log-probs of a sample."""

import asyncio
import os

from slimerl.backend import KEY_VARIABLE
from slimerl.data.sample import Sample
from slimerl.errors import SlimerlError
from slimerl.rollout.client import EngineClient, EngineUnavailable

BACK_OFF = (0.5, 1, 2, 4, 8, 16)


class Teacher:
    def __init__(self, url: str, seconds: float) -> None:
        self.client = EngineClient(
            url.rstrip("/").removesuffix("/generate"), os.environ.get(KEY_VARIABLE), seconds
        )

    async def score(self, sample: Sample) -> None:
        if sample.teacher_log_probs is not None or not sample.response_length:
            return
        request = {
            "input_ids": sample.tokens,
            "sampling_params": {"max_new_tokens": 0},
            "return_logprob": True,
            "logprob_start_len": len(sample.tokens) - sample.response_length - 1,
        }
        for pause in BACK_OFF:
            try:
                entries = (await self.client.call("/generate", request))["meta_info"]["input_token_logprobs"]
                sample.teacher_log_probs = [entry[0] for entry in entries[-sample.response_length :]]
                return
            except EngineUnavailable as error:
                failure = error
                await asyncio.sleep(pause)
        raise SlimerlError(f"the teacher at --rm-url does not answer: {failure}")
