"""Makes SGLang 0.5.17 serve a Gemma for text, and follow its weight updates."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from sglang.srt.plugins.hook_registry import HookType
from torch import Tensor

from slimerl_sglang.hooks import add_hook

MODEL_FILES = ("gemma3_causal", "gemma3_mm", "gemma4_mm")
SETTINGS = "sglang.srt.server_args.ServerArgs.__post_init__"
TOKENIZE = "sglang.srt.managers.tokenizer_manager.TokenizerManager._tokenize_one_request"
TRITON_BACKEND = "sglang.srt.layers.attention.triton_backend.TritonAttnBackend.__init__"
CHECKED_TENSORS = "sglang.srt.utils.weight_checker.WeightChecker._model_state"
GEMMA_3_LOADER = "sglang.srt.models.gemma3_mm.Gemma3ForConditionalGeneration.load_weights"
GEMMA_4 = "sglang.srt.models.gemma4_mm"
# No update holds the towers, or the constants that SGLang keeps as buffers.
TOWERS = ("vision_tower.", "multi_modal_projector.", "embed_vision.", "audio_tower.", "embed_audio.")
CONSTANTS = (".v_norm.weight", ".router.root_size")


def register_in_launcher(model_file: str) -> None:
    """Register the hooks of the server's first process, before it reads its flags."""
    if model_file in MODEL_FILES:
        add_hook(SETTINGS, _leave_media_off, HookType.BEFORE)
        add_hook(TOKENIZE, _refuse_media, HookType.BEFORE)


def register(model_file: str, decode_kernels: bool) -> None:
    """Register the hooks of a scheduler, before it builds its model."""
    if model_file not in MODEL_FILES:
        return
    if not decode_kernels:  # our back end does this itself
        add_hook(TRITON_BACKEND, _widen_window, HookType.AFTER)
    if model_file == "gemma3_mm":
        add_hook(GEMMA_3_LOADER, _load_tower_as_released, HookType.AROUND)
    if model_file == "gemma4_mm":
        loader = f"{GEMMA_4}.Gemma4ForConditionalGeneration.load_weights"
        add_hook(loader, _fuse_router_scales, HookType.AFTER)
        logging.getLogger(GEMMA_4).setLevel(logging.ERROR)  # or each bucket would list all that it lacks
    add_hook(CHECKED_TENSORS, _only_updated_tensors, HookType.AROUND)


def _leave_media_off(settings: Any) -> None:
    """Do for Gemma 4 what SGLang does for Gemma 3. The engine then needs no processor, and less memory."""
    if settings.enable_multimodal is None:
        settings.enable_multimodal = False


def _refuse_media(manager: Any, obj: Any) -> None:
    """Refuse a request that SGLang would answer as if its images were not there."""
    if manager.mm_processor is None and obj.contains_mm_input():
        raise ValueError("this engine serves a Gemma for text, and takes no images, video or audio")


def _widen_window(result: None, backend: Any, *args: Any, **kwargs: Any) -> None:
    """A model's window counts the earlier keys, but SGLang's back end counts a token's own key too."""
    if backend.sliding_window_size:
        backend.sliding_window_size += 1


def _load_tower_as_released(
    stock: Callable[..., Any], model: Any, weights: Iterable[tuple[str, Tensor]]
) -> Any:
    """Give the tower's tensors their released names. transformers 5 saves them without `vision_model`."""
    short_prefix = re.compile(r"^vision_tower\.(?!vision_model\.)")
    return stock(model, ((short_prefix.sub("vision_tower.vision_model.", name), x) for name, x in weights))


def _fuse_router_scales(loaded: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    """Fold each router's scale into its norm again. That is done in place, so CUDA graphs see it."""
    for layer in model.language_model.layers:
        if router := getattr(layer, "router", None):
            router.fuse_scale()


def _only_updated_tensors(stock: Callable[[Any], Any], checker: Any) -> Iterator[tuple[str, Tensor]]:
    """Keep SGLang's check of an update from scrambling what no update restores."""
    for name, tensor in stock(checker):
        if not name.startswith(TOWERS) and not name.endswith(CONSTANTS):
            yield name, tensor
