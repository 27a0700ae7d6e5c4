"""Runs a vision tower, which is transformers' own module, and places its features in a tree.

Each TP and CP rank of the first stage holds the whole tower, and encodes each image of a micro-batch once.
"""

import base64
import io
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from slimerl.batching.tree import Tree
from slimerl.types.batch import MicroBatch
from slimerl.types.images import span


@dataclass(frozen=True)
class TreeImages:
    pngs: list[str]  # each distinct image once
    features: np.ndarray  # [nodes]: the node's row in the images' features, or -1 for text
    positions: np.ndarray  # [nodes, 3]: in time, and by row and by column


@dataclass(frozen=True)
class StageInput:
    """What a micro-batch's images give to the first pipeline stage. Without images, that is nothing."""

    embedded: Tensor | None = None  # [this rank's tokens, 1, hidden]: the first layer's input
    deepstack: Tensor | None = None  # [deepstack layers, this rank's image tokens, 1, hidden]


def place_images(tree: Tree, sequences: MicroBatch) -> TreeImages:
    """Find each node's image feature and its three positions.

    An image takes one step of time. The text after it goes on from the largest of its positions.
    """
    first_features: dict[str, int] = {}  # by PNG
    feature_count = 0
    features = np.full(len(tree.tokens), -1)
    positions = np.repeat(tree.positions[:, None], 3, 1)
    for sequence, path in zip(sequences, tree.paths, strict=True):
        if len(path) == 0:
            continue
        own_positions = np.repeat(np.arange(len(sequence.tokens))[:, None], 3, 1)
        for image in sequence.images:
            places = span(image)
            count = places.stop - places.start
            grid = (1, image["rows"], image["columns"])
            own_positions[places] = own_positions[places.start] + np.indices(grid).reshape(3, -1).T
            own_positions[places.stop :] -= count - max(grid)
            if image["png"] not in first_features:
                first_features[image["png"]] = feature_count
                feature_count += count
            nodes = path[places]
            features[nodes] = first_features[image["png"]] + np.arange(len(nodes))
        positions[path] = own_positions[: len(path)]
    return TreeImages(list(first_features), features, positions)


class VisionTower(torch.nn.Module):
    def __init__(self, folder: Path, config: TransformerConfig, trained: bool) -> None:
        from transformers import AutoConfig, AutoImageProcessor, AutoModel  # slow to import

        super().__init__()
        self.processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        settings = AutoConfig.from_pretrained(folder, trust_remote_code=False).vision_config
        visual = AutoModel.from_config(settings, dtype=config.params_dtype)
        self.visual = visual.to(torch.cuda.current_device())
        for parameter in self.parameters():
            parameter.requires_grad = trained
            parameter.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
        if trained:  # or the blocks would keep several times as much for an image token as all layers do
            for block in visual.blocks:
                block.forward = partial(
                    checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False
                )

    def forward(self, embedded: Tensor, pngs: list[str], rows: Tensor, features: Tensor) -> StageInput:
        """Put the images' features in place of their tokens, and return those for later layers too.

        `embedded` is [this rank's tokens, 1, hidden]. `rows` lists the image tokens among them, and
        `features` is TreeImages.features for those.
        """
        import PIL.Image

        pictures = [PIL.Image.open(io.BytesIO(base64.b64decode(png)), formats=["PNG"]) for png in pngs]
        inputs = self.processor(pictures, do_resize=False, return_tensors="pt").to(embedded.device)
        pixels = inputs["pixel_values"].to(embedded.dtype)
        encoded = self.visual(pixels, inputs["image_grid_thw"])
        embedded = embedded.index_copy(0, rows, encoded.pooler_output[features][:, None])
        if not (deepstack := encoded.get("deepstack_features")):
            return StageInput(embedded)
        return StageInput(embedded, torch.stack(deepstack)[:, features, None])


def add_deepstack(layer: Any) -> None:
    """Make one of the first layers add its deepstack features to its output, at the image tokens.

    The features arrive as `context`, Megatron's input for cross-attention, since recompute passes a gradient
    only to a layer's tensor arguments.
    """
    index = layer.layer_number - 1

    def after(module: Any, args: Any, kwargs: dict[str, Any], output: Any) -> tuple[Tensor, Tensor | None]:
        hidden, deepstack = output
        if deepstack is not None:
            hidden = hidden.index_add(0, kwargs["packed_seq_params"].image_rows, deepstack[index])
        return hidden, deepstack

    layer.register_forward_hook(after, with_kwargs=True)
