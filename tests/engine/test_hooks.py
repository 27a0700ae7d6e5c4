"""Our hooks reach their functions in SGLang, whatever else hooks those."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import pytest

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
