"""Lets SGLang read MiMo's config.json without running the checkpoint's own code."""

from transformers import AutoConfig, Qwen2Config


class MiMoConfig(Qwen2Config):
    """Qwen2's settings under MiMo's name. The number of prediction layers is kept as any unknown field is."""

    model_type = "mimo"


def register() -> None:
    """Register the class, in each process that reads the config."""
    AutoConfig.register(MiMoConfig.model_type, MiMoConfig, exist_ok=True)
