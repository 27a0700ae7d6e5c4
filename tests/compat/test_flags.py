import re
import shlex
from pathlib import Path

import pytest

from scripts import generate_docs
from slimerl.compat.flags import SLIME_FLAGS, TOPICS, parse
from slimerl.compat.rules import Ours
from slimerl.config import parser
from slimerl.config.model_args import MODEL_FLAGS, check_model_args
from slimerl.config.options import OPTIONS
from slimerl.types.errors import UsageError
from slimerl_megatron.models import describe

INTERFACE = Path(__file__).parents[3] / "shared" / "slime-interface.md"
OURS = {name.replace("_", "-") for name in OPTIONS}
DEFAULT_ROLLOUT = "slime.rollout.sglang_rollout.generate_rollout"
TEACHER = "slime.rollout.on_policy_distillation"

LAUNCH = """
--actor-num-nodes 1 --actor-num-gpus-per-node 8 --colocate
--ref-load /models/torch_dist --load /out --save /out --save-interval 20
--prompt-data dapo.jsonl --input-key prompt --label-key label --apply-chat-template --rollout-shuffle
--rm-type deepscaler --num-rollout 3000 --rollout-batch-size 32 --n-samples-per-prompt 8
--rollout-max-response-len 8192 --rollout-temperature 1 --global-batch-size 256 --balance-data
--eval-interval 20 --eval-prompt-data aime aime.jsonl --n-samples-per-eval-prompt 16
--eval-max-response-len 16384 --eval-top-p 1
--tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 1 --context-parallel-size 1
--expert-model-parallel-size 1 --expert-tensor-parallel-size 1
--recompute-granularity full --recompute-method uniform --recompute-num-layers 1
--use-dynamic-batch-size --max-tokens-per-gpu 9216
--advantage-estimator grpo --use-kl-loss --kl-loss-coef 0.00 --kl-loss-type low_var_kl --entropy-coef 0.00
--eps-clip 0.2 --eps-clip-high 0.28
--optimizer adam --lr 1e-6 --lr-decay-style constant --weight-decay 0.1 --adam-beta1 0.9 --adam-beta2 0.98
--rollout-num-gpus-per-engine 2 --sglang-mem-fraction-static 0.7 --use-fault-tolerance --bf16
--attention-dropout 0.0 --hidden-dropout 0.0 --accumulate-allreduce-grads-in-fp32 --attention-softmax-in-fp32
--attention-backend flash --deterministic-mode --no-check-for-nan-in-loss-and-grad
--swiglu --disable-bias-linear --normalization "RMSNorm" --norm-epsilon 1e-6 --rotary-base 1000000
--group-query-attention --num-attention-heads 32 --kv-channels 128 --qk-layernorm --vocab-size 151936
"""
DENSE = """
--num-layers 36 --hidden-size 2560 --ffn-hidden-size 9728 --num-query-groups 8
--use-rotary-position-embeddings
"""
MOE = """
--num-layers 48 --hidden-size 2048 --ffn-hidden-size 6144 --num-query-groups 4 --position-embedding-type rope
--rotary-percent 1.0 --untie-embeddings-and-output-weights --num-experts 128 --moe-ffn-hidden-size 768
--moe-router-score-function softmax --moe-token-dispatcher-type flex --moe-router-topk 8
--moe-layer-freq "([1]*48)" --moe-grouped-gemm --moe-token-drop-policy probs --moe-router-dtype fp32
--moe-permute-fusion --moe-aux-loss-coeff 0 --moe-enable-deepep --expert-model-parallel-size 8
--optimizer-cpu-offload --overlap-cpu-optimizer-d2h-h2d --use-precision-aware-optimizer
--sglang-cuda-graph-bs 1 2 4 8 --model-name qwen3moe
"""
QWEN3 = {"num_attention_heads": 32, "head_dim": 128, "vocab_size": 151936, "rope_theta": 1e6}
QWEN3 |= {"max_position_embeddings": 40960}


def config(line):
    return parse(["--hf-checkpoint", "m", *shlex.split(line)])


def test_a_dense_launch_script():
    parsed = config(LAUNCH + DENSE)
    sizes = {
        "num_hidden_layers": 36,
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_key_value_heads": 8,
    }
    check_model_args(parsed.model_flags, describe(QWEN3 | sizes | {"model_type": "qwen3"}))
    assert (parsed.parallel.tensor_model_parallel_size, parsed.algorithm.eps_clip_high) == (2, 0.28)
    assert parsed.server_flags == {"mem-fraction-static": ("0.7",)}
    assert len(parsed.notes) == 10
    assert parsed.notes[0].startswith("--balance-data is not needed: ")


def test_an_moe_launch_script():
    parsed = config(LAUNCH + MOE)
    sizes = {
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_key_value_heads": 4,
    }
    experts = {
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    }
    check_model_args(parsed.model_flags, describe(QWEN3 | sizes | experts | {"model_type": "qwen3_moe"}))
    assert (parsed.parallel.expert_model_parallel_size, parsed.optimizer.optimizer_cpu_offload) == (8, True)


def interface_flags():
    text = INTERFACE.read_text()
    names = set(re.findall(r"(?<![\w-])--([a-z][a-z0-9-]*[a-z0-9])\b(?!-)", text[text.index("## (a)") :]))
    names |= {prefix + "anything" for prefix in re.findall(r"--([a-z-]+-)\*", text)} | {"router-policy"}
    for listing in re.findall(r"^\*\*scripts/.*?:\*\* (.*?)(?:\. †.*)?$", text, re.MULTILINE):
        for before, choices, after in re.findall(r"([a-z][a-z0-9-]*|(?=\{))(?:\{(.*?)\}([a-z-]*))?", listing):
            names |= {before + choice.strip() + after for choice in choices.split(",")}
    return names - {"", "eval-anything"}  # the text abbreviates the evaluation's flags as --eval-*


@pytest.mark.skipif(not INTERFACE.exists(), reason="needs the description of slime's interface")
def test_every_flag_of_slime_is_accounted_for():
    names = interface_flags()
    assert len(names) > 300
    assert {"moe-router-topk", "expert-model-parallel-size", "seq-length", "critic-anything"} <= names
    prefixes = tuple(name[:-1] for name in SLIME_FLAGS if name.endswith("*"))
    assert not {name for name in names - {*OURS, *MODEL_FLAGS, *SLIME_FLAGS} if not name.startswith(prefixes)}


def test_a_flag_has_one_meaning():
    assert sum(len(names) for rows in TOPICS.values() for names in rows) == len(SLIME_FLAGS)
    assert {name for name, rule in SLIME_FLAGS.items() if isinstance(rule, Ours)} == OURS & set(SLIME_FLAGS)
    untouched = dict.fromkeys([*OURS, *MODEL_FLAGS], ("7",))
    assert parser.translate(untouched, SLIME_FLAGS) == (untouched, [])


def test_the_parser_knows_slimes_flags_only_from_the_table():
    assert parser.parse(["--hf-checkpoint", "m", "--lr", "0.1"]).optimizer.lr == 0.1
    with pytest.raises(UsageError, match="unknown flag --balance-data"):
        parser.parse(["--hf-checkpoint", "m", "--balance-data"])


def test_advice_names_flags_that_exist():
    advice = " ".join(generate_docs.describe(rule)[1] for rule in SLIME_FLAGS.values())
    assert set(re.findall(r"--([\w-]+)", advice)) <= {*OURS, "sglang-ep-size", "sglang-moe-a2a-backend"}


@pytest.mark.parametrize(
    ("line", "option", "value"),
    [
        ("--ci-train-rollout-logprob-abs-diff-threshold 0.1", "max_logprob_gap", 0.1),
        ("--dump-details out", "save_debug_rollout_data", "out/rollout_data/{rollout_id}.pt"),
        ("--profile-target train_overall train_actor", "profile", True),
        ("--ref-ckpt-step 19 --ref-load sft/", "ref_load", "sft/iter_0000019"),
        ("--opd-teacher-load t --opd-teacher-ckpt-step 0", "opd_teacher_load", "t/iter_0000000"),
        ("--use-dynamic-global-batch-size --global-batch-size 8", "global_batch_size", None),
        ("--recompute-activations", "recompute_granularity", "selective"),
        ("--log-probs-chunk-size -1", "log_probs_chunk_size", OPTIONS["log_probs_chunk_size"].field.default),
        (f"--rollout-function-path {DEFAULT_ROLLOUT}", "rollout_function_path", None),
        (f"--eval-function-path {DEFAULT_ROLLOUT}", "eval_function_path", None),
        (f"--use-opd --custom-rm-path {TEACHER}.reward_func", "custom_rm_path", None),
        (
            "--loss-type sft_loss --rollout-function-path slime.rollout.sft_rollout.generate_rollout",
            "rollout_function_path",
            None,
        ),
    ],
)
def test_a_mapped_flag_sets_our_option_and_says_so(line, option, value):
    parsed = config(line)
    assert (parsed.flat()[option], len(parsed.notes)) == (value, 1)


def test_the_default_evaluation_stays_beside_another_rollout_function():
    parsed = config(f"--rollout-function-path mine.rollout --eval-function-path {DEFAULT_ROLLOUT}")
    assert parsed.plugins.eval_function_path == DEFAULT_ROLLOUT
    built_in = "slime.rollout.fully_async_rollout.generate_rollout_fully_async"
    parsed = config(f"--rollout-function-path {built_in} --eval-function-path {DEFAULT_ROLLOUT}")
    assert (parsed.plugins.rollout_function_path, parsed.plugins.eval_function_path) == (None, None)
    assert "--max-weight-staleness" in parsed.notes[0]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--moe-aux-loss-coeff 0.001", "0.001 is not supported, only 0: .* how a batch is split"),
        ("--attention-dropout 0.1", "only 0"),
        ("--optimizer muon", "only adam"),
        ("--update-weights-interval 2", "--max-weight-staleness"),
        ("--critic-load other", "--critic-lr"),
        ("--ref-ckpt-step 7", "needs --ref-load"),
        ("--ref-load a --ref-ckpt-step last", "takes a whole number"),
        ("--sglang-enable-ep-moe", "needs --rollout-num-gpus-per-engine"),
        ("--optimizer-offload-fraction 0.5", "only 1"),
        ("--spec my.layers get_spec", "families"),
        ("--slime-router-middleware-paths a.b", "--custom-generate-function-path"),
        ("--prefill-num-servers 1", "both prefill and decode"),
        ("--spec slime_plugins.models.glm5.glm5 get_glm5_spec", "sparse attention"),
        ("--rollout-function-path slime.rollout.sft_rollout.generate_rollout", "needs --loss-type sft_loss"),
        (f"--custom-rm-path {TEACHER}.reward_func", "needs --use-opd"),
        ("--dump-details a --save-debug-rollout-data b", "keep one of them"),
        ("--dump-details", "takes one value"),
        ("--balance-dta", "did you mean --balance-data"),
    ],
)
def test_a_flag_that_would_change_the_result_is_refused(line, message):
    with pytest.raises(UsageError, match=message):
        config(line)


def test_slimes_teacher_reward_stays_for_a_users_own_post_processing():
    parsed = config(f"--use-opd --custom-rm-path {TEACHER}.reward_func --custom-reward-post-process-path a.b")
    assert parsed.reward.custom_rm_path and not parsed.algorithm.pure_distillation


def test_a_mask_type_is_not_said_to_change_nothing():
    (note,) = config("--loss-mask-type qwen3").notes
    assert "may differ from slime's" in note and "not needed" not in note
