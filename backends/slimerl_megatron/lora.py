"""Freezes a model and gives it adapters, and names their tensors for PEFT and for an engine."""

import contextlib
import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from megatron.core.tensor_parallel.layers import set_tensor_model_parallel_attributes

from slimerl.plan.plan import LoraPlan
from slimerl_megatron.layers.adapter import Adapter
from slimerl_megatron.models.family import Sharding
from slimerl_megatron.shards import Shard

PREFIX = "base_model.model."  # of PEFT's names
# SGLang wants a delta net's queries, keys and values apart, and cannot adapt its two small projections.
ENGINE_PARTS = ("in_proj_q", "in_proj_k", "in_proj_v", "in_proj_z", "", "")


def attach(network: Any, shards: list[Shard], plan: LoraPlan) -> None:
    network.requires_grad_(False)
    if network.pre_process:  # or no backward pass would reach the first layers
        network.embedding.register_forward_hook(lambda _, __, x: x.requires_grad_(torch.is_grad_enabled()))
    layers = {
        layer.weight: layer for layer in network.modules() if getattr(layer, "weight", None) is not None
    }
    for shard in shards:
        if not (targets := _targets(shard, plan)):
            continue
        scales = shard.data.new_zeros(len(shard.data), len(targets), dtype=torch.float32)
        for module, rows in zip(_modules(shard), shard.parts(scales), strict=True):
            if module in targets:
                rows[..., targets.index(module)] = plan.alpha / plan.rank
        layers[shard.parameter].adapter = adapter = Adapter(shard.data, scales, plan.rank)
        if shard.weight.sharding is Sharding.WHOLE:
            adapter.a.sequence_parallel = adapter.b.sequence_parallel = network.config.sequence_parallel
        else:
            by_columns = shard.weight.sharding is Sharding.COLUMNS
            split, whole = (adapter.a, adapter.b) if by_columns else (adapter.b, adapter.a)
            set_tensor_model_parallel_attributes(split, True, int(by_columns), 1)
            whole.sum_gradients_across_tp_domain = True


def adapter_shards(shards: list[Shard], plan: LoraPlan, for_engine: bool = False) -> list[Shard]:
    """An engine must get every module of a layer that it has fused, so there the others are zeros."""
    found = []
    for shard in shards:
        if not (adapter := shard.adapter):
            continue
        modules, targets = _modules(shard), _targets(shard, plan)
        names = (
            _engine_names(modules) if for_engine else [each if each in targets else "" for each in modules]
        )
        by_columns = shard.weight.sharding is Sharding.COLUMNS
        blocks = dict(zip(targets, adapter.a.data.split(plan.rank), strict=True))
        for name, module in dict(zip(names, modules, strict=True)).items():
            if name:
                data = blocks.get(module, torch.zeros_like(blocks[targets[0]]))
                a = _factor(shard, f"lora_a.{name.rpartition('.')[2]}", [name], "A", split=by_columns)
                found.append(replace(a, parameter=adapter.a, data=data))
        b = _factor(shard, "lora_b", names, "B", split=not by_columns)
        found.append(replace(b, parameter=adapter.b, data=adapter.b.data))
    return found


def initialise(adapter_shards: list[Shard], seed: int) -> None:
    """As PEFT does: B is zero, and A uniform. Each A is drawn whole, so that no layout changes it."""
    for piece in (piece for shard in adapter_shards for piece in shard.hugging_face()):
        if ".lora_A." in piece.name:
            generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {piece.name}".encode()))
            whole = (2 * torch.rand(piece.shape, generator=generator) - 1) * piece.shape[1] ** -0.5
            piece.data.copy_(whole[piece.region])


@contextlib.contextmanager
def disabled(shards: list[Shard]) -> Iterator[None]:
    """Without its adapters, the policy is the reference."""
    adapters = [shard.adapter for shard in shards if shard.adapter]
    for adapter in adapters:
        adapter.enabled = False
    try:
        yield
    finally:
        for adapter in adapters:
            adapter.enabled = True


def _modules(shard: Shard) -> list[str]:
    return [name.removesuffix(".weight") for name in shard.weight.hugging_face]


def _targets(shard: Shard, plan: LoraPlan) -> list[str]:
    modules = dict.fromkeys(_modules(shard)) if shard.expert is None else {}
    return [module for module in modules if module.rpartition(".")[2] in plan.targets]


def _engine_names(modules: list[str]) -> list[str]:
    owner, _, first = modules[0].rpartition(".")
    return [part and f"{owner}.{part}" for part in ENGINE_PARTS] if first == "in_proj_qkv" else modules


def _factor(shard: Shard, key: str, modules: list[str], letter: str, split: bool) -> Shard:
    weight = replace(
        shard.weight,
        megatron=shard.weight.megatron.removesuffix("weight") + key,
        sharding=shard.weight.sharding if split else Sharding.WHOLE,
        hugging_face=tuple(module and f"{PREFIX}{module}.lora_{letter}.weight" for module in modules),
        sizes=shard.weight.sizes if letter == "B" else None,
    )
    return replace(
        shard, weight=weight, adapter=None, copy=weight.sharding is Sharding.WHOLE and shard.rank > 0
    )
