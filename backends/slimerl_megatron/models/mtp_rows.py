"""Derives the table of a multi-token prediction layer's weights from its family's table."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from slimerl.config.model_parts import MtpLayer
from slimerl.types.trainer import MTP_KEYS
from slimerl_megatron.models.family import Sharding, Weight

IN_LAYER = "{layer}."


def mtp_rows(layer: MtpLayer, weights: Iterable[Weight]) -> Iterator[Weight]:
    """Yield the rows of the layer's own tensors, and those of `weights` that its decoder layer may have."""
    own_modules = {
        "embedding_norm": layer.embedding_norm,
        "hidden_norm": layer.hidden_norm,
        "projection": layer.projection,
        "final_norm": layer.final_norm,
    }
    for ours, theirs in own_modules.items():
        yield Weight(f"{MTP_KEYS}{ours}.weight", Sharding.WHOLE, (f"{layer.prefix}{theirs}.weight",))
    for weight in weights:
        if IN_LAYER in weight.megatron:
            names = tuple(layer.prefix + layer.block + _in_layer(name) for name in weight.hugging_face)
            yield replace(
                weight, megatron=f"{MTP_KEYS}block.{_in_layer(weight.megatron)}", hugging_face=names
            )


def _in_layer(name: str) -> str:
    return name.partition(IN_LAYER)[2]
