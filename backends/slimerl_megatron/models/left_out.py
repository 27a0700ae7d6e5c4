"""Refuses, each with its reason, well-known models that have no family here."""

from slimerl.types.errors import UsageError
from slimerl_megatron.models.family import ConfigJson

SPARSE_ATTENTION = (
    "it has sparse attention: an indexer picks each query's keys, and the trainer has no kernel for that"
)
BY_MODEL_TYPE = {
    "glm_moe_dsa": SPARSE_ATTENTION,
    "deepseek_v32": SPARSE_ATTENTION,
    "olmo3": "transformers applies its YaRN to all layers and SGLang only to the full ones, so they differ",
    "smollm3": "SGLang has no model of its own for it",
}
# These mark a variant of a model_type that may itself be supported.
BY_FIELD = {
    "index_topk": SPARSE_ATTENTION,
    "hidden_size_per_layer_input": "each layer has embeddings of its own, which would cross pipeline stages",
    "num_kv_shared_layers": "layers share their keys and values, which would cross pipeline stages",
}


def refuse_left_out(config: ConfigJson) -> None:
    """Raise an error that says why, if this config.json is of a model that is left out."""
    model_type = str(config.get("model_type"))
    if reason := BY_MODEL_TYPE.get(model_type):
        raise UsageError(f"config.json: model_type {model_type!r} is not supported, because {reason}")
    text = config.get("text_config")
    fields = config | text if isinstance(text, dict) else config
    for name, reason in BY_FIELD.items():
        if fields.get(name):
            raise UsageError(
                f"config.json: {model_type} with {name}={fields[name]!r} is not supported, because {reason}"
            )
