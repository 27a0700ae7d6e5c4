"""Small jobs for one card, so that pytest-xdist can run many together."""

import pytest

from testkit import tiny
from tests.e2e.harness import GAP

MARKS = [pytest.mark.gpu, pytest.mark.e2e, pytest.mark.timeout(900)]
LARGEST_GAP = 0.05  # in bf16
LARGEST_FP8_GAP = 0.2
SHAPE = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "head_dim": 128,
    "vocab_size": 128,
    "initializer_range": 0.04,
    "max_position_embeddings": 1024,
}
FAMILIES = {
    "qwen3": {},
    "mistral": {"sliding_window": 200},
    "qwen3_moe": {"moe_intermediate_size": 128},
    "deepseek_v3": {
        "head_dim": 64,  # transformers takes this for the rotary part
        "kv_lora_rank": 64,
        "qk_nope_head_dim": 64,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 2,  # no routes, which bf16 would choose otherwise
    },
    "qwen3_5_moe": {
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
}
ENGINE = (  # few graphs to capture, a small cache, and no core that spins while other tests need it
    "--sglang-sampling-backend pytorch --sglang-grammar-backend none --sglang-sleep-on-idle "
    "--sglang-disable-prefill-cuda-graph --sglang-cuda-graph-bs-decode 64 --sglang-max-total-tokens 20000"
)
TRITON = "--sglang-attention-backend triton"
VISION = f"{TRITON} --sglang-mm-attention-backend triton_attn"
MAMBA = "--sglang-max-mamba-cache-size 128"
DELTA_NET = f"{VISION} {MAMBA}"
EAGLE = (
    "--sglang-speculative-algorithm EAGLE --sglang-speculative-num-steps 3 --sglang-speculative-eagle-topk 1 "
    "--sglang-speculative-num-draft-tokens 4 --sglang-attention-backend triton "
    "--sglang-cuda-graph-bs-decode 16"
)
DRAFT_EXPERTS = {"moe_intermediate_size": 128, "n_routed_experts": 16, "n_shared_experts": 1, "n_group": 1}
DRAFT_EXPERTS |= {"topk_group": 1, "num_experts_per_tok": 4}
DRAFT_LATENT = {"hidden_size": 512}  # the least that SGLang takes for such a draft
DRAFT_LATENT |= {"q_lora_rank": 128, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
DRAFT_LATENT |= {"v_head_dim": 128, "head_dim": 64, "num_attention_heads": 16, "num_key_value_heads": 16}
LORA = "--lora-rank 16 --lora-alpha 64 --lr 1e-3 --use-kl-loss --kl-loss-type k2 --kl-loss-coef 0.01"


def model(folder, family="qwen3"):
    return tiny.model(folder / "model", family, **SHAPE | FAMILIES[family])


def assert_the_base_would_not_pass(run):
    """For the flags of `LORA`. k2 is half the mean square of the distance to the base model's log-probs."""
    distance = (2 * run.series("train/kl_loss")[-1]) ** 0.5
    print(f"gaps {run.series(GAP)}, at a distance of {distance:.3f} from the base")
    assert distance > 5 * max(run.series(GAP))
