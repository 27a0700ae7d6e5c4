"""Makes SGLang 0.5.17 record MiniMax-M2's routed experts under their layer.

Its routers are not told their layer, so recording a route would crash, or overwrite those of all layers.
"""

from typing import Any

from sglang.srt.plugins.hook_registry import HookType

from slimerl_sglang.hooks import add_hook

# The blocks with such a router, by SGLang's file for the model. Their families declare the quirk
# engine_misplaces_routes, so that the Plan can warn of engines that lack this hook.
BLOCKS = {"minimax_m2": "MiniMaxM2MoE"}


def register(model_file: str) -> None:
    """Register the hook, before the engine builds its model."""
    if block := BLOCKS.get(model_file):
        add_hook(f"sglang.srt.models.{model_file}.{block}.__init__", _name_layer, HookType.AFTER)


def _name_layer(result: None, block: Any, *args: Any, **kwargs: Any) -> None:
    block.topk.layer_id = block.layer_id
