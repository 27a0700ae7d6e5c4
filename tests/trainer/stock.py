"""Megatron's own GPTModel, saver and loader, run inside `ranks.on_ranks`. Only the CPU adapter is ours."""

import json
from dataclasses import replace

import torch

TOKENS = torch.arange(3, 99, 4)[None]
PADDED_VOCAB = 128


def save(hugging_face, folder, per_layer):
    """Saves a random model of that shape, and returns its logits."""
    from megatron.core import dist_checkpointing

    network = _network(hugging_face, PADDED_VOCAB, per_layer)
    with torch.no_grad():
        torch.manual_seed(0)  # what every TP rank holds whole must be the same on all
        for parameter in network.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    folder.mkdir(parents=True, exist_ok=True)
    dist_checkpointing.save({"model": network.sharded_state_dict(), "iteration": 1}, str(folder))
    return _logits(network)


def load(hugging_face, folder):
    """Returns the logits of the checkpoint's model."""
    from megatron.core import dist_checkpointing

    network = _network(hugging_face, PADDED_VOCAB, per_layer=False, as_with_transformer_engine=True)
    wanted = {"model": network.sharded_state_dict()}
    loaded, _, absent = dist_checkpointing.load(wanted, str(folder), strict="return_unexpected")
    assert all("_extra_state" in key for key in absent), absent  # FP8 scales, which we have none of
    network.load_state_dict(loaded["model"])
    return _logits(network)


def _network(folder, vocab, per_layer, as_with_transformer_engine=False):
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    from slimerl_megatron import device

    device.select("cpu")
    ranks = torch.distributed.get_world_size()
    config = json.loads((folder / "config.json").read_text())
    experts = config.get("num_local_experts") or config.get("num_experts")
    sizes = {"expert_model_parallel_size" if experts else "tensor_model_parallel_size": ranks}
    parallel_state.initialize_model_parallel(**sizes)
    torch.manual_seed(0)
    qk_norm = config["model_type"].startswith("qwen3")
    settings = TransformerConfig(
        num_layers=config["num_hidden_layers"],
        hidden_size=config["hidden_size"],
        ffn_hidden_size=config["intermediate_size"],
        num_attention_heads=config["num_attention_heads"],
        num_query_groups=config["num_key_value_heads"],
        kv_channels=config.get("head_dim"),
        normalization="RMSNorm",
        layernorm_epsilon=config["rms_norm_eps"],
        qk_layernorm=qk_norm,
        add_bias_linear=False,
        add_qkv_bias=config["model_type"] == "qwen2",
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        init_method_std=0.1,
        use_cpu_initialization=True,
        transformer_impl="local",
        num_moe_experts=experts,
        moe_ffn_hidden_size=config.get("moe_intermediate_size"),
        moe_token_dispatcher_type="alltoall",
        hetereogenous_dist_checkpoint=per_layer,
        **sizes,
    )
    spec = get_gpt_layer_local_spec(experts, qk_layernorm=qk_norm, normalization="RMSNorm")
    if experts and (per_layer or as_with_transformer_engine):  # its spec, which slime uses, keeps this name
        names = {"input_layernorm.": "self_attention.linear_qkv.layer_norm_"}
        spec.submodules = replace(spec.submodules, sharded_state_dict_keys_map=names)
    return GPTModel(
        settings,
        spec,
        vocab,
        512,
        parallel_output=False,
        share_embeddings_and_output_weights=config["tie_word_embeddings"],
        position_embedding_type="rope",
        rotary_base=config["rope_parameters"]["rope_theta"],
    ).eval()


@torch.no_grad()
def _logits(network):
    length, rope = TOKENS.shape[1], network.rotary_pos_emb
    rope._get_cached_emb = lambda size, offset, *unused: rope._get_emb_and_scale(size, offset)  # CUDA only
    hidden = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    return network(TOKENS, torch.arange(length)[None], hidden)[0].numpy()
