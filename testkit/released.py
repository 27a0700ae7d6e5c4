"""The sizes of released models, by their names in scripts/models, for random models of those shapes."""

from testkit import tiny


def _sizes(layers, hidden, ffn, heads, kv_heads, head_dim, vocab, tied=False, **more):
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 40960,
        "initializer_range": 0.02,
        "dtype": "bfloat16",
        **({"head_dim": head_dim} if head_dim else {}),
        **more,
    }


def _experts(ffn, per_token, **more):
    return {"moe_intermediate_size": ffn, "num_experts_per_tok": per_token, **more}


def _sigmoid(count, ffn, per_token, shared):
    return _experts(ffn, per_token, n_routed_experts=count, n_shared_experts=shared, n_group=1, topk_group=1)


def _latent(query_rank, plain, value):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": plain, "v_head_dim": value}
    return sizes | {"q_lora_rank": query_rank}


def _delta_net(value_heads):
    rope = tiny.DELTA_NET["rope_parameters"] | {"rope_theta": 1e7, "mrope_section": [11, 11, 10]}
    heads = {"linear_num_key_heads": 16, "linear_num_value_heads": value_heads}
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    return heads | sizes | {"full_attention_interval": 4, "rope_parameters": rope}


def _gemma_3(query_scalar=256, window=1024, factor=8.0):
    rope = {"sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
    rope["full_attention"] = {"rope_type": "linear", "factor": factor, "rope_theta": 1e6}
    return {
        "query_pre_attn_scalar": query_scalar,
        "sliding_window": window,
        "sliding_window_pattern": 6,
        "rope_parameters": rope,
    }


def _gemma_4(full_kv_heads):
    heads = {"global_head_dim": 512, "num_global_key_value_heads": full_kv_heads}
    return heads | {"sliding_window": 1024, "final_logit_softcapping": 30.0}


def _hybrid(pattern, heads, head_dim):
    sizes = {"mamba_num_heads": heads, "mamba_head_dim": head_dim, "ssm_state_size": 128, "n_groups": 8}
    return sizes | {"hybrid_override_pattern": pattern, "chunk_size": 128}


def _ungated(count, ffn, per_token, scale, latent=None):
    widths = {"moe_shared_expert_intermediate_size": 2 * ffn, "moe_latent_size": latent}
    return _sigmoid(count, ffn, per_token, 1) | widths | {"routed_scaling_factor": scale}


YARN = {"rope_parameters": tiny.YARN | {"factor": 10.0, "original_max_position_embeddings": 4096}}
MROPE = {
    "rope_parameters": tiny.DEEPSTACK["rope_parameters"] | {"rope_theta": 5e6, "mrope_section": [24, 20, 20]}
}
MODELS = {
    "qwen2.5-7B": ("qwen2", _sizes(28, 3584, 18944, 28, 4, None, 152064)),
    "mimo-7B": ("mimo", _sizes(36, 4096, 11008, 32, 8, 128, 151680, rms_norm_eps=1e-5)),
    "qwen3-0.6B": ("qwen3", _sizes(28, 1024, 3072, 16, 8, 128, 151936, True)),
    "qwen3-1.7B": ("qwen3", _sizes(28, 2048, 6144, 16, 8, 128, 151936, True)),
    "qwen3-4B": ("qwen3", _sizes(36, 2560, 9728, 32, 8, 128, 151936, True)),
    "qwen3-8B": ("qwen3", _sizes(36, 4096, 12288, 32, 8, 128, 151936)),
    "qwen3-30B-A3B": (
        "qwen3_moe",
        _sizes(48, 2048, 6144, 32, 4, 128, 151936) | _experts(768, 8, num_experts=128),
    ),
    "qwen3-235B-A22B": (
        "qwen3_moe",
        _sizes(94, 4096, 12288, 64, 4, 128, 151936) | _experts(1536, 8, num_experts=128),
    ),
    "qwen3-vl-2B": ("qwen3_vl", _sizes(28, 2048, 6144, 16, 8, 128, 151936, True, **MROPE)),
    "qwen3-vl-30B-A3B": (
        "qwen3_vl_moe",
        _sizes(48, 2048, 6144, 32, 4, 128, 151936, **MROPE) | _experts(768, 8, num_experts=128),
    ),
    "qwen3.5-0.8B": ("qwen3_5", _sizes(24, 1024, 3584, 8, 2, 256, 248320, True) | _delta_net(16)),
    "qwen3.5-35B-A3B": (
        "qwen3_5_moe",
        _sizes(40, 2048, 512, 16, 2, 256, 248320, shared_expert_intermediate_size=512)
        | _delta_net(32)
        | _experts(512, 8, num_experts=256),
    ),
    "qwen3-next-80B-A3B": (
        "qwen3_next",
        _sizes(48, 2048, 5120, 16, 2, 256, 151936, shared_expert_intermediate_size=512)
        | _delta_net(32)
        | _experts(512, 10, num_experts=512)
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e7}},
    ),
    "minimax-m2": (
        "minimax_m2",
        _sizes(62, 3072, 1536, 48, 8, 128, 200064, num_local_experts=256, num_experts_per_tok=8)
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "partial_rotary_factor": 0.5}}
        | {"attn_type_list": [1] * 62},
    ),
    "nemotron-h-8B": (
        "nemotron_h",
        _sizes(52, 4096, 21504, 32, 8, 128, 131072)
        | _hybrid("M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-", 128, 64),
    ),
    "nemotron-nano-9B-v2": (
        "nemotron_h",
        _sizes(56, 4480, 15680, 40, 8, 128, 131072)
        | _hybrid("M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-", 128, 80),
    ),
    "nemotron3-nano-30B-A3B": (
        "nemotron_h",
        _sizes(52, 2688, 1856, 32, 2, 128, 131072)
        | _hybrid("MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME", 64, 64)
        | _ungated(128, 1856, 6, scale=2.5),
    ),
    "nemotron3-super-120B-A12B": (
        "nemotron_h",
        _sizes(88, 4096, 2688, 32, 2, 128, 131072)
        | _hybrid("MEMEMEM*E" * 3 + "MEMEMEMEM*E" * 4 + "MEMEMEM*E" + "MEMEMEME", 128, 64)
        | _ungated(512, 2688, 22, scale=5.0, latent=1024),
    ),
    "phi-4": ("phi3", _sizes(40, 5120, 17920, 40, 10, None, 100352)),
    "glm4-9B": ("glm4", _sizes(40, 4096, 13696, 32, 2, 128, 151552)),
    "glm4.5-355B-A32B": ("glm4_moe", _sizes(92, 5120, 12288, 96, 8, 128, 151552) | _sigmoid(160, 1536, 8, 1)),
    "glm4.7-30B-A3B": (
        "glm4_moe_lite",
        _sizes(47, 2048, 10240, 20, 20, None, 154880) | _latent(768, 192, 256) | _sigmoid(64, 1536, 4, 1),
    ),
    "moonlight": (
        "deepseek_v3",
        _sizes(27, 2048, 11264, 16, 16, None, 163840, **YARN)
        | _latent(None, 128, 128)
        | _sigmoid(64, 1408, 6, 2),
    ),
    "gpt-oss-20B": (
        "gpt_oss",
        _sizes(24, 2880, 2880, 64, 8, 64, 201088, sliding_window=128, **YARN)
        | {"num_local_experts": 32, "num_experts_per_tok": 4},
    ),
    "gemma3-1B": (
        "gemma3_text",
        _sizes(26, 1152, 6912, 4, 1, 256, 262144, True) | _gemma_3(window=512, factor=1.0),
    ),
    "gemma3-4B": ("gemma3", _sizes(34, 2560, 10240, 8, 4, 256, 262208, True) | _gemma_3()),
    "gemma3-12B": ("gemma3", _sizes(48, 3840, 15360, 16, 8, 256, 262208, True) | _gemma_3()),
    "gemma3-27B": ("gemma3", _sizes(62, 5376, 21504, 32, 16, 128, 262208, True) | _gemma_3(query_scalar=168)),
    "gemma4-31B": (
        "gemma4",
        _sizes(60, 5376, 21504, 32, 16, 256, 262144, True, enable_moe_block=False) | _gemma_4(4),
    ),
    "gemma4-26B-A4B": (
        "gemma4",
        _sizes(30, 2816, 2112, 16, 8, 256, 262144, True, moe_intermediate_size=704)
        | _gemma_4(2)
        | {"num_experts": 128, "top_k_experts": 8},
    ),
}


def model(folder, name, **overrides):
    family, fields = MODELS[name]
    return tiny.model(folder, family, **fields | overrides)


def config_only(folder, name, **overrides):
    family, fields = MODELS[name]
    return tiny.config_only(folder, family, **fields | overrides)
