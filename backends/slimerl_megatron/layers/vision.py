"""Qwen3.5's vision tower, which is transformers' own module, and the place of its features in a tree.

Each TP and CP rank of the first stage holds the whole tower, and encodes each image of a micro-batch once.
"""

import base64
import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from slimerl.batching.tree import Tree
from slimerl.types.batch import MicroBatch
from slimerl.types.images import span


@dataclass(frozen=True)
class TreeImages:
    pngs: list[str]  # the distinct ones
    features: np.ndarray  # [nodes]: a row of their features, or -1 for text
    positions: np.ndarray  # [nodes, 3]: in time, and by row and by column


def place_images(tree: Tree, sequences: MicroBatch) -> TreeImages:
    """An image takes one step of time. Text goes on from the largest of its positions."""
    firsts: dict[str, int] = {}
    features, positions, used = np.full(len(tree.tokens), -1), np.repeat(tree.positions[:, None], 3, 1), 0
    for sequence, path in zip(sequences, tree.paths, strict=True):
        own = np.repeat(np.arange(len(sequence.tokens))[:, None], 3, 1)
        for image in sequence.images if len(path) else ():
            places, shape = span(image), (1, image["rows"], image["columns"])
            count = places.stop - places.start
            own[places] = own[places.start] + np.indices(shape).reshape(3, -1).T
            own[places.stop :] -= count - max(shape)
            if image["png"] not in firsts:
                firsts[image["png"]], used = used, used + count
            features[path[places]] = firsts[image["png"]] + np.arange(len(path[places]))
        positions[path] = own[: len(path)]
    return TreeImages(list(firsts), features, positions)


class VisionTower(torch.nn.Module):
    def __init__(self, folder: Path, config: TransformerConfig, trained: bool) -> None:
        from transformers import AutoConfig, AutoImageProcessor, AutoModel  # slow to import

        super().__init__()
        self.processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        settings = AutoConfig.from_pretrained(folder, trust_remote_code=False).vision_config
        self.visual = AutoModel.from_config(settings, dtype=config.params_dtype).to(
            torch.cuda.current_device()
        )
        for parameter in self.parameters():
            parameter.requires_grad, parameter.sequence_parallel = trained, config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, embedded: Tensor, pngs: list[str], features: Tensor) -> Tensor:
        """`embedded` is [this rank's tokens, 1, hidden], and `features` is for the same tokens."""
        import PIL.Image

        pictures = [PIL.Image.open(io.BytesIO(base64.b64decode(png)), formats=["PNG"]) for png in pngs]
        inputs = self.processor(pictures, do_resize=False, return_tensors="pt").to(embedded.device)
        encoded = self.visual(
            inputs["pixel_values"].to(embedded.dtype), inputs["image_grid_thw"]
        ).pooler_output
        return torch.where((features >= 0)[:, None, None], encoded[features][:, None], embedded)
