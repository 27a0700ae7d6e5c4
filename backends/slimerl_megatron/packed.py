"""Packs one micro-batch into a prefix tree, and puts this rank's part of it on the device."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from slimerl.batching.context_ranks import deal_for_runs, deal_in_turn
from slimerl.batching.routes import routes_of_nodes
from slimerl.batching.tree import build_tree
from slimerl.config.architecture import Architecture
from slimerl.plan.plan import TrainerPlan
from slimerl.types.batch import MicroBatch, SamplingMasks
from slimerl.types.errors import UsageError
from slimerl.types.objective import LossColumns
from slimerl_megatron.device import upload
from slimerl_megatron.layers.context_split import ContextSplit
from slimerl_megatron.layers.delta_net import recurrence_over
from slimerl_megatron.layers.rope import Rope
from slimerl_megatron.layers.tree_attention import FLEX_BLOCK, TreeParams, attention_over
from slimerl_megatron.layers.vision import StageInput, place_images

# The columns that a loss gets if every sequence of the micro-batch has them.
OPTIONAL_COLUMNS = ("advantages", "returns", "values", "log_probs", "ref_log_probs")


class PackedBatch:
    """One micro-batch, as this rank runs it. Under CP, blocks of its nodes are dealt to the ranks."""

    def __init__(
        self, sequences: MicroBatch, model: Architecture, plan: TrainerPlan, rope: Rope, device: torch.device
    ) -> None:
        self.sequences = sequences
        self.device = device
        self.parallel = plan.parallel
        self._cudnn = plan.cudnn_attention
        self._rope = rope
        self.window = model.sliding_window
        block = FLEX_BLOCK if device.type == "cuda" else plan.parallel.tensor_model_parallel_size
        ranks = plan.parallel.context_parallel_size

        self.tree = build_tree(
            [sequence.inputs(plan.packing.whole_samples) for sequence in sequences],
            share=plan.packing.share_prefixes,
            size=2 * block * ranks,  # one block alone would be a special case for the compiler
            multiple=block * ranks,
            routes=[sequence.routes for sequence in sequences],
        )
        deal = deal_for_runs if plan.cudnn_attention else deal_in_turn
        dealt = deal(self.tree, ranks, block)
        self.split = ContextSplit(dealt, parallel_state.get_context_parallel_rank(), device)
        self.images = None
        if any(sequence.images for sequence in sequences):
            self.images = place_images(self.tree, sequences)
        if self.images and not plan.vision_tower:
            raise UsageError("the samples have images, which need --multimodal-keys")
        self.tokens = upload(self.split.mine(self.tree.tokens.clip(0)), device)[None]
        self.params = self._tree_params(model, plan, rope)

        # For each loss token of the micro-batch: the node that predicts it, and its id.
        self.lengths = [len(sequence.targets) for sequence in sequences]
        last_nodes = np.array([placement.last_node for placement in self.tree.placements], np.int64)
        targets = _join([sequence.targets for sequence in sequences], np.int64)
        self.nodes = self.tree.ancestors_at(np.repeat(last_nodes, self.lengths), depths=targets - 1)
        self.all_labels = _join([sequence.labels for sequence in sequences], np.int64)

        # For each loss token of this CP rank: its index among all loss tokens, its hidden row, and its id.
        holders, rows = self.split.locate(self.nodes)
        self._my_places = np.flatnonzero(holders == self.split.rank)
        self.mine = upload(self._my_places, device)
        self.rows = upload(rows[self._my_places], device)
        self.labels = upload(self.all_labels[self._my_places], device)

    def loss_columns(self) -> LossColumns:
        """Return what the driver fixed for the loss tokens of the whole micro-batch."""
        sequences = self.sequences
        weights = np.array([sequence.weight for sequence in sequences], np.float32)
        # A sample without the engine's log-probs gets zeros, so the others keep their importance weights.
        sampled = [
            sequence.columns.get("rollout_log_probs", np.zeros(len(sequence.targets)))
            for sequence in sequences
        ]
        columns = {
            "weights": np.repeat(weights, self.lengths),
            "sequence": np.repeat(np.arange(len(sequences)), self.lengths),
            "rollout_log_probs": _join(sampled, np.float32),
        }
        for name in OPTIONAL_COLUMNS:
            if all(name in sequence.columns for sequence in sequences):
                columns[name] = _join([sequence.columns[name] for sequence in sequences], np.float32)
        return LossColumns(**{name: upload(column, self.device) for name, column in columns.items()})

    def temperatures(self, usual: float) -> Tensor | float:
        """Return the temperature of each of this rank's loss tokens, or `usual` if all were sampled at it."""
        by_sequence = np.array([sequence.temperature or usual for sequence in self.sequences])
        if (by_sequence == usual).all():
            return usual
        by_token = np.repeat(by_sequence.astype(np.float32), self.lengths)
        return upload(by_token, self.device)[self.mine]

    def sampling_masks(self) -> SamplingMasks | None:
        """Return the masks of this rank's loss tokens, or None if no sequence has any."""
        if not any(sequence.masks for sequence in self.sequences):
            return None
        parts = []
        for sequence in self.sequences:
            if sequence.masks:
                parts.append(sequence.masks.take(sequence.response_targets))
            else:
                parts.append(SamplingMasks(ids=np.empty(0), sizes=np.zeros(len(sequence.targets))))
        whole = SamplingMasks(
            ids=_join([part.ids for part in parts], np.int64),
            sizes=_join([part.sizes for part in parts], np.int64),
        )
        return whole.take(self._my_places)

    def of_all_ranks(self, local: Tensor) -> Tensor:
        """Join the CP ranks' per-token values into one value for each loss token of the micro-batch."""
        if self.split.ranks == 1:
            return local
        mine = local.new_zeros(len(self.nodes)).index_copy(0, self.mine, local)
        whole = mine.detach().clone()
        dist.all_reduce(whole, group=parallel_state.get_context_parallel_group())
        return whole + (mine - mine.detach())  # the gradient reaches only what this rank computed

    def engine_routes(self, model: Architecture, layers: range) -> dict[int, Tensor]:
        """Return, for each of these layers, the experts that the engine chose for this rank's nodes."""
        routes = routes_of_nodes(
            self.tree,
            [sequence.routes for sequence in self.sequences],
            model,
            nodes=self._between_layers(np.arange(len(self.tree.tokens))),
            layers=layers,
        )
        return dict(zip(layers, upload(routes, self.device).unbind(1), strict=True))

    def encode_images(self, network: Any) -> StageInput:
        """Run the vision tower, if this stage has it and the micro-batch has images."""
        if not (self.images and self.images.pngs and network.pre_process):
            return StageInput()
        features = self._between_layers(self.images.features)
        rows = np.flatnonzero(features >= 0)
        self.params.image_rows = upload(rows, self.device)
        return network.tower(
            network.embedding(self.tokens, None),
            self.images.pngs,
            rows=self.params.image_rows,
            features=upload(features[rows], self.device),
        )

    def params_without_roots(self) -> TreeParams:
        """Return the tree as a layer of full attention sees it, if each sample begins at its second token."""
        tree = self.tree.without_roots()
        return TreeParams(
            attend={None: attention_over(tree, self.split, None, self._cudnn, self.device)},
            split=self.split,
            rope=self._rope(upload(self.split.mine(tree.positions), self.device)),
        )

    def counts(self) -> dict[str, int]:
        """Count the work that is really done, without the padding."""
        used = self.tree.used
        keys = self.tree.positions[:used] + 1
        counts = {"tokens": used, "attended": int(keys.sum()), "loss_tokens": len(self.nodes)}
        if self.window:
            counts["past_window"] = int((keys - self.window).clip(0).sum())
        return counts

    def _tree_params(self, model: Architecture, plan: TrainerPlan, rope: Rope) -> TreeParams:
        """Return what the layers must know of the tree."""
        attend = {}
        for window in {spec.window for spec in model.layer_specs}:
            attend[window] = attention_over(self.tree, self.split, window, plan.cudnn_attention, self.device)
        positions = self.images.positions if self.images else self.tree.positions
        my_positions = upload(self.split.mine(positions), self.device)
        return TreeParams(
            attend=attend,
            split=self.split,
            rope=rope(my_positions),
            windowed_rope=rope.windowed(my_positions) if rope.windowed else None,
            recurrence=recurrence_over(self.tree, model.recurrent, self.device) if model.recurrent else None,
            routes={},
        )

    def _between_layers(self, by_node: np.ndarray) -> np.ndarray:
        """Return the entries of the nodes that this rank holds between the layers."""
        local = self.split.mine(by_node)
        if not self.parallel.sequence_parallel:
            return local
        group = parallel_state.get_tensor_model_parallel_group()
        return np.split(local, group.size())[group.rank()]


def _join(arrays: list[np.ndarray], dtype: type) -> np.ndarray:
    """Concatenate any number of arrays, even none."""
    return np.concatenate([np.empty(0, dtype), *arrays]).astype(dtype)
