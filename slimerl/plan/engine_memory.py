"""Estimates what one rank of an engine needs in memory: its weights, its cache and its CUDA graphs."""

from slimerl.config.architecture import Architecture
from slimerl.plan.engine_split import EngineSplit
from slimerl.plan.hardware import GIB
from slimerl.plan.memory import BF16, CPU_CACHE_TOKENS, FP8, FP32, PROCESS, VALUE_BYTES
from slimerl.plan.plan import Device, Memory

MIB = 2**20
GRAPHS_OF_ANY_SIZE = 3 * GIB // 2  # the prefill graphs, and what the CUDA driver keeps for each graph
# These are SGLang's own allowances, from `reserve_for_graph_mb` and `reserve_for_deepep_a2a_mb`.
DP_GRAPH_BYTES = 3 * MIB  # for each request of the largest graph, on each DP rank
LARGE_DP_GRAPH = 300  # requests; a larger graph takes half as much again
ALL_TO_ALL_BUFFERS = 3 * GIB


def engine_memory(
    model: Architecture,
    device: Device,
    *,
    split: EngineSplit,
    context: int,
    fp8: bool,
    fp8_cache: bool,
    adapter: int,
    graphs: int,
) -> Memory:
    """Estimate the memory of one of an engine's ranks.

    On a GPU, `working` is the smallest usable cache, which holds one longest request. The engine
    takes whatever else is free.
    """
    width = VALUE_BYTES[device]
    cached_tokens = context if device == "cuda" else max(context, CPU_CACHE_TOKENS)
    cache = cached_tokens * cached_values(model, split) * (FP8 if fp8_cache else width)
    weights = engine_weights(model, split, fp8=fp8, width=width)
    if model.vision:  # an engine holds the tower even if it gets no image
        weights += width * model.vision.parameters // split.attention_tensor
    # An adapter is held twice: as it arrived, and in SGLang's pool.
    unreleased = graphs + 2 * adapter * width
    return Memory(
        resident=weights + unreleased, working=cache, host=2 * PROCESS[device], unreleased=unreleased
    )


def engine_weights(model: Architecture, split: EngineSplit, *, fp8: bool, width: int = BF16) -> int:
    """Return the bytes of the weights on one rank. In FP8, the embeddings keep their `width`."""
    return _projections(model, split) * (FP8 if fp8 else width) + _embeddings(model, split) * width


def weights_of_every_token(model: Architecture, split: EngineSplit, fp8: bool) -> int:
    """Return the bytes that one rank reads in every step: all but the routed experts and the embedding."""
    experts = model.expert_parameters // split.ranks * (FP8 if fp8 else BF16)
    embedding = 0 if model.tied else model.vocab * model.hidden // split.attention_tensor * BF16
    return engine_weights(model, split, fp8=fp8) - experts - embedding


def cached_values(model: Architecture, split: EngineSplit) -> int:
    """Count the values that one rank caches for a token. Only the ranks of the token's DP rank cache it."""
    if model.latent:
        return model.attention_layers * (model.latent.kv_rank + model.rotary_dim)
    return sum(count * 2 * _kv_heads(kind, split) * kind.head_dim for kind, count in model.attention_kinds)


def graph_memory(model: Architecture, split: EngineSplit, requests: int) -> int:
    """Return the bytes of an engine's CUDA graphs on one GPU. They stay when the engine is offloaded.

    `requests` is the size of the largest graph, which under DP attention is that of one DP rank's step.
    """
    logits = (FP32 + BF16 + BF16) * model.vocab  # a buffer, the product, and the product gathered over TP
    cache_slots = 8 * model.longest_context  # the place of every key that a request may have
    total = GRAPHS_OF_ANY_SIZE + requests * (logits + cache_slots)
    if split.data > 1:  # each rank gathers the tokens of all DP ranks
        gathered = requests * split.data * DP_GRAPH_BYTES
        total += gathered * 3 // 2 if requests > LARGE_DP_GRAPH else gathered
    if split.all_to_all:
        total += ALL_TO_ALL_BUFFERS
    return total


def _kv_heads(model: Architecture, split: EngineSplit) -> int:
    return max(model.kv_heads // split.attention_tensor, 1)


def _projections(model: Architecture, split: EngineSplit) -> int:
    """Count the parameters of the decoder layers that one rank holds."""
    dense_mlps = model.dense_layers * model.mlp_matrices * model.hidden * model.ffn
    shared_experts = model.expert_layers * model.mlp_matrices * model.hidden * model.shared_ffn
    routers = model.expert_layers * model.hidden * model.experts
    latents = 2 * model.expert_layers * model.hidden * model.expert_latent
    mlps = dense_mlps + shared_experts + routers + latents + model.expert_parameters
    return (
        _mixers(model, split, whole=model.parameters - model.embeddings - mlps)
        + dense_mlps // split.dense_tensor
        + shared_experts // split.shared_expert_tensor
        + routers
        + latents
        + model.expert_parameters // split.ranks
    )


def _mixers(model: Architecture, split: EngineSplit, whole: int) -> int:
    """Count one rank's part of the `whole` parameters of attention, delta nets and Mamba-2."""
    if model.latent:  # every rank has the projections into the latents
        rank = (model.latent.query_rank or 0) + model.latent.kv_rank
        rows = model.attention_layers * (rank + model.rotary_dim)
        held_rows = rows
    else:  # every rank has at least one head of keys and values
        rows = 0
        for kind, count in model.attention_kinds:
            projections = 1 if kind.keys_are_values else 2
            rows += count * projections * kind.kv_heads * kind.head_dim
        held_rows = cached_values(model, split)
    return (whole - rows * model.hidden) // split.attention_tensor + held_rows * model.hidden


def _embeddings(model: Architecture, split: EngineSplit) -> int:
    """Count the parameters of the embedding and the output layer that one rank holds."""
    table = model.vocab * model.hidden
    embedding = table if model.quirks.engine_copies_embedding else table // split.attention_tensor
    if model.tied:
        return embedding
    return embedding + table // (split.attention_tensor if split.dp_output_layer else split.ranks)
