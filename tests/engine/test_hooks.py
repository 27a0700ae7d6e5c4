"""Our hooks reach their functions in SGLang, whatever else hooks those."""

import multiprocessing
import os
from array import array
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import pytest

from testkit import tiny

pytestmark = pytest.mark.slow


def greeting():
    return "stock"


def _beside_a_plugin():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from slimerl_sglang.hooks import add_hook

    def ours(text):
        return f"{text}, ours"

    HookRegistry.register(f"{__name__}.greeting", lambda text: f"{text}, a plug-in's", HookType.AFTER)
    HookRegistry.apply_hooks()
    for _ in range(2):
        add_hook(f"{__name__}.greeting", ours, HookType.AFTER)
    with pytest.raises(AttributeError, match="farewell"):
        add_hook(f"{__name__}.farewell", ours, HookType.AFTER)
    return greeting()


def _add_the_hooks_of_a_gpu():
    from sglang.srt.managers.scheduler import Scheduler

    from slimerl_sglang import draft_updates, one_gpu
    from slimerl_sglang.decode import plugin

    os.environ["NCCL_HOSTID"] = "host"
    one_gpu.prepare_rank(0)
    draft_updates.register()
    stock = Scheduler.flush_cache
    plugin.register()
    return Scheduler.flush_cache.__wrapped__ is stock


def _send_gemma_an_image():
    from sglang.srt.managers.io_struct import GenerateReqInput
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

    from slimerl_sglang import gemma_hooks

    gemma_hooks.register_in_launcher("gemma4_mm")
    request = GenerateReqInput(input_ids=[1, 2], image_data="picture.png")
    TokenizerManager._tokenize_one_request(SimpleNamespace(mm_processor=None), request)


def _end_a_request_with_no_vocabulary():
    from sglang.srt.managers.schedule_batch import Req
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.sampling.sampling_params import SamplingParams

    from slimerl_sglang import tokenizer_hooks

    tokenizer = tiny.tokenizer()
    tokenizer.additional_stop_token_ids = None
    eos = tokenizer.eos_token_id
    Scheduler.init_tokenizer = lambda scheduler: setattr(scheduler, "tokenizer", tokenizer)
    tokenizer_hooks.register()
    Scheduler.init_tokenizer(SimpleNamespace())
    tokenizer.convert_tokens_to_ids = None

    sampling = SamplingParams(max_new_tokens=9)
    sampling.normalize(tokenizer)
    request = Req("id", "", array("q", [1]), sampling, vocab_size=len(tokenizer))
    request.tokenizer = tokenizer
    request.output_ids.extend([eos - 1, eos, eos - 1])
    request.update_finish_state(3)
    return request.finished_len


@pytest.fixture(scope="module")
def process():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


def test_a_hook_joins_a_plugins_and_a_missing_function_is_an_error(process):
    assert process.submit(_beside_a_plugin).result() == "stock, a plug-in's, ours"


def test_the_hooks_of_a_gpu_find_their_functions(process):
    assert process.submit(_add_the_hooks_of_a_gpu).result()


def test_an_engine_of_gemma_refuses_an_image(process):
    with pytest.raises(ValueError, match="serves a Gemma for text"):
        process.submit(_send_gemma_an_image).result()


def test_a_request_ends_without_a_search_of_the_vocabulary(process):
    assert process.submit(_end_a_request_with_no_vocabulary).result() == 2
