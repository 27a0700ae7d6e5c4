"""Makes SGLang build all of a model's weights in the engine's `--dtype`.

It builds some weights of Qwen3-Next and gpt-oss in the dtype of config.json, which may be another.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.plugins.hook_registry import HookType

from slimerl_sglang.hooks import add_hook


def register() -> None:
    """Add the hook. The launcher and each scheduler need it, since both read config.json."""
    add_hook("sglang.srt.configs.model_config.ModelConfig.__init__", _read_in_one_dtype, HookType.AROUND)


def _read_in_one_dtype(read: Callable[..., None], config: Any, *args: Any, **kwargs: Any) -> None:
    read(config, *args, **kwargs)
    config.hf_config.dtype = config.dtype
