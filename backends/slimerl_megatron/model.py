"""Builds Megatron's GPTModel for an architecture, with our modules in its layer spec."""

import math
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import (
    ModuleSpec,
    TransformerConfig,
    TransformerLayer,
    TransformerLayerSubmodules,
)
from megatron.core.transformer.attention import SelfAttentionSubmodules
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

from slimerl.config.architecture import Architecture
from slimerl.config.model_parts import LayerSpec
from slimerl.config.options import Config
from slimerl.plan.plan import TrainerPlan
from slimerl_megatron.device import parameter
from slimerl_megatron.layers.attention import Attention
from slimerl_megatron.layers.delta_net import GatedDeltaNet
from slimerl_megatron.layers.dispatch import dispatcher_for
from slimerl_megatron.layers.experts import (
    ClampedExperts,
    GroupedExperts,
    Router,
    SharedExpert,
    SigmoidRouter,
    UngatedExperts,
    UngatedSharedExpert,
    replay_routes,
)
from slimerl_megatron.layers.joint_norm_attention import JointNormAttention
from slimerl_megatron.layers.latent_attention import LatentAttention
from slimerl_megatron.layers.latent_experts import LatentMoELayer
from slimerl_megatron.layers.linear import (
    NormColumnLinear,
    PostNormMLP,
    RMSNorm,
    RowLinear,
    SwigluMLP,
    tanh_gelu,
    use_fp8,
)
from slimerl_megatron.layers.mamba import MambaMixer
from slimerl_megatron.layers.mtp import MultiTokenPredictor
from slimerl_megatron.layers.normed_branches import NormedBranches
from slimerl_megatron.layers.normed_value_attention import NormedValueAttention
from slimerl_megatron.layers.scales import scale_embedding, scale_layer
from slimerl_megatron.layers.squared_relu import UngatedMLP
from slimerl_megatron.layers.vision import add_deepstack

MIXERS = {"attention": Attention, "latent": LatentAttention, "delta_net": GatedDeltaNet, "mamba": MambaMixer}


def own_layers(settings: TransformerConfig) -> range:
    """Return the indices of the layers in this rank's pipeline stage."""
    first = get_transformer_layer_offset(settings)
    return range(first, first + get_num_layers_to_build(settings))


def build_model(
    model: Architecture, config: Config, plan: TrainerPlan, dtype: torch.dtype, critic: bool = False
) -> GPTModel:
    """Build this rank's part of the model. The weights are left for the caller to load."""
    settings = transformer_config(model, config, plan, dtype)
    specs = [model.layer_specs[index] for index in own_layers(settings)]
    layers = [ModuleSpec(TransformerLayer, submodules=_layer(spec, model, settings)) for spec in specs]
    tp_size = plan.parallel.tensor_model_parallel_size
    network = GPTModel(
        settings,
        TransformerBlockSubmodules(layers, layer_norm=RMSNorm),
        vocab_size=math.ceil(model.vocab / tp_size) * tp_size,
        max_sequence_length=model.max_positions,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=model.tied and not critic,
        position_embedding_type="none",  # our attention rotates
    )
    if critic and network.post_process:
        network.output_layer = torch.nn.Module()
        network.output_layer.value_weight = parameter((model.hidden,), dtype)
    if model.scaled_embedding and network.pre_process:
        scale_embedding(network.embedding, model.hidden)
    for spec, layer in zip(specs, network.decoder.layers, strict=True):
        if spec.mlp == "experts":
            layer.mlp.token_dispatcher = dispatcher_for(layer.mlp)
            if settings.moe_enable_routing_replay:
                replay_routes(layer)
        if layer.layer_number <= model.deepstack_layers:
            add_deepstack(layer)
        if model.scaled_layers:
            scale_layer(layer)
    if plan.fp8:
        use_fp8(network, plan.fp8)
    return network


def add_mtp_layer(network: GPTModel, model: Architecture, plan: TrainerPlan) -> None:
    """Give the last stage the multi-token prediction layer."""
    assert model.mtp
    block = TransformerLayer(
        network.config,
        _layer(model.mtp.spec, model, network.config),
        layer_number=model.layers + 1,
        add_layer_offset=False,
        hidden_dropout=0.0,  # or it would take random numbers from the policy's dropout
    )
    if model.mtp.spec.mlp == "experts":
        block.mlp.token_dispatcher = dispatcher_for(block.mlp)
        block.mlp.router.router_replay = None  # only the policy's routes are recorded
    if plan.fp8:
        use_fp8(block, plan.fp8)
    network.mtp_layer = MultiTokenPredictor(model.mtp, block)


def transformer_config(
    model: Architecture, config: Config, plan: TrainerPlan, dtype: torch.dtype
) -> TransformerConfig:
    """Return Megatron's settings for the model in this layout."""
    parallel = plan.parallel
    optional: dict[str, Any] = {}
    if parallel.recompute_granularity == "full":
        optional |= parallel.model_dump(
            include={"recompute_granularity", "recompute_method", "recompute_num_layers"}
        )
    if plan.fp8 and plan.transformer_engine:
        optional |= {"fp8": plan.fp8, "fp8_recipe": config.model.fp8_recipe}
    if model.experts:
        optional |= {
            "num_moe_experts": model.experts,
            "moe_router_topk": model.experts_per_token,
            "moe_ffn_hidden_size": model.expert_ffn,
            "moe_router_pre_softmax": not model.normalize_top_k,
            "moe_router_load_balancing_type": "none",
            "moe_router_dtype": "fp32",
            "moe_shared_expert_intermediate_size": model.shared_ffn or None,
            "moe_shared_expert_gate": model.shared_gate,
            "moe_enable_routing_replay": config.algorithm.use_routing_replay
            or config.algorithm.use_rollout_routing_replay,
        }
    return TransformerConfig(
        num_layers=model.layers,
        hidden_size=model.hidden,
        ffn_hidden_size=model.ffn,
        num_attention_heads=model.heads,
        num_query_groups=model.kv_heads,
        kv_channels=model.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=model.norm_eps,
        qk_layernorm=model.qk_norm,
        layernorm_zero_centered_gamma=model.zero_centred_norms,
        attention_output_gate=model.output_gate,
        add_bias_linear=model.linear_bias,
        add_qkv_bias=model.qkv_bias,
        gated_linear_unit=not model.ungated_mlps,
        activation_func=tanh_gelu if model.gelu else torch.nn.functional.silu,
        hidden_dropout=config.model.hidden_dropout,
        attention_dropout=0.0,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        perform_initialization=False,
        transformer_impl="transformer_engine" if plan.transformer_engine else "local",
        gradient_accumulation_fusion=False,
        bias_activation_fusion=plan.transformer_engine,
        tensor_model_parallel_size=parallel.tensor_model_parallel_size,
        sequence_parallel=parallel.sequence_parallel,
        pipeline_model_parallel_size=parallel.pipeline_model_parallel_size,
        num_layers_in_first_pipeline_stage=parallel.decoder_first_pipeline_num_layers,
        num_layers_in_last_pipeline_stage=parallel.decoder_last_pipeline_num_layers,
        context_parallel_size=parallel.context_parallel_size,
        expert_model_parallel_size=parallel.expert_model_parallel_size,
        expert_tensor_parallel_size=parallel.expert_tensor_parallel_size,
        moe_token_dispatcher_type="alltoall",
        variable_seq_lengths=True,
        # The loss weights are already final, so gradients are summed over all ranks and never rescaled.
        calculate_per_token_loss=True,
        **optional,
    )


def _layer(spec: LayerSpec, model: Architecture, settings: TransformerConfig) -> TransformerLayerSubmodules:
    """Return the modules of one decoder layer."""
    column: Any = NormColumnLinear
    row: Any = RowLinear
    dense: Any = PostNormMLP if model.post_norms else SwigluMLP
    if model.ungated_mlps:
        dense = UngatedMLP
    if settings.transformer_impl == "transformer_engine":
        from megatron.core.extensions import transformer_engine as te

        column = te.TELayerNormColumnParallelLinear
        row = te.TERowParallelLinear
        dense = MLP
    head_norm = RMSNorm if model.qk_norm else None
    attention = SelfAttentionSubmodules(column, IdentityOp, row, q_layernorm=head_norm, k_layernorm=head_norm)
    mixer: Any = IdentityOp
    if spec.mixer:
        kind = JointNormAttention if model.joint_qk_norm else MIXERS[spec.mixer]
        if model.value_norm:
            kind = NormedValueAttention
        mixer = ModuleSpec(kind, {"model": model.in_layer(spec), "spec": spec}, attention)
    mlp: Any = IdentityOp
    if model.normed_branches:
        mlp = NormedBranches
    elif spec.mlp == "experts":
        layer = partial(LatentMoELayer, model.expert_latent) if model.expert_latent else MoELayer
        mlp = partial(layer, submodules=_experts(model))
    elif spec.mlp:
        mlp = partial(dense.as_mlp_submodule, submodules=MLPSubmodules(column, row))
    # Only latent attention and experts need a norm before them. Elsewhere the first linear layer norms.
    return TransformerLayerSubmodules(
        input_layernorm=RMSNorm if spec.mixer == "latent" else IdentityOp,
        self_attention=mixer,
        self_attn_bda=get_bias_dropout_add if spec.mixer else IdentityFuncOp,
        pre_mlp_layernorm=RMSNorm if spec.mlp == "experts" and not model.normed_branches else IdentityOp,
        mlp=mlp,
        mlp_bda=get_bias_dropout_add if spec.mlp else IdentityFuncOp,
    )


def _experts(model: Architecture) -> MoESubmodules:
    routed: Any = partial(ClampedExperts, limit=model.swiglu_limit) if model.swiglu_limit else GroupedExperts
    shared: Any = SharedExpert
    if model.ungated_mlps:
        routed = partial(UngatedExperts, hidden=model.expert_hidden)
        shared = UngatedSharedExpert
    if model.sigmoid_routing:
        return MoESubmodules(routed, shared, router=partial(SigmoidRouter, model.sigmoid_routing))
    return MoESubmodules(routed, shared, router=Router)
