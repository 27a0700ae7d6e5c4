"""Flags that the scripts of slime's users add to a usual job, as dry runs on released models' configs."""

import json
import shlex

import pytest

import slimerl
from slimerl.compat.flags import parse
from slimerl.config.hub import read_architecture
from slimerl.config.model_args import check_model_args
from slimerl.config.options.training import ParallelOptions
from slimerl.launch import preview
from slimerl.plan.model_split import shorter_or_longer_ends, stage_layers
from testkit import released

NODE = "--actor-num-gpus-per-node 8 --rollout-batch-size 32"
RL = f"{NODE} --colocate --label-key label --rm-type math --num-rollout 100 --n-samples-per-prompt 8"
SFT = f"""{NODE} --rollout-function-path slime.rollout.sft_rollout.generate_rollout --num-epoch 3
--loss-type sft_loss --calculate-per-token-loss --disable-compute-advantages-and-returns --debug-train-only"""
IMAGES = """--multimodal-keys '{"image": "images"}' --load model --megatron-to-hf-mode bridge"""
ICEPOP = "--custom-tis-function-path slime.backends.megatron_utils.loss.icepop_function"
GPT_OSS = """--spec slime_plugins.models.gpt_oss get_gpt_oss_spec --quick-geglu --glu-linear-offset 1.0
--activation-func-clamp-value 7.0 --softmax-type learnable --window-size 128,0 --window-attn-skip-freq 2
--use-rope-scaling --rope-scaling-factor 10 --tokenizer-type HuggingFaceTokenizer --use-mcore-models
--no-bias-gelu-fusion --no-bias-dropout-fusion"""
GEMMA_4 = """--spec slime_plugins.models.gemma4 get_gemma4_spec --ffn-hidden-size 2112 --num-query-groups 8
--kv-channels 256 --rotary-base 10000 --rotary-percent 1.0 --qk-layernorm --moe-router-score-function softmax
--moe-router-load-balancing-type none --loss-mask-type gemma4 --rollout-num-gpus-per-engine 8"""
NEMOTRON = """--spec slime_plugins.models.nemotron_h get_nemotron_h_spec --is-hybrid-model --squared-relu
--position-embedding-type none --mamba-num-heads 128 --moe-latent-size 1024 --ffn-hidden-size 2688
--moe-router-enable-expert-bias --init-method-std 0.014 --use-fused-weighted-squared-relu"""
TP_PP_EP = "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --expert-model-parallel-size 2"

# For each kind of script: its model, its flags, and words of the Plan that it must get.
JOBS = {
    "uneven stages": ("glm4.7-30B-A3B", f"{RL} --pipeline-model-parallel-size 4", "12 + 12 + 12 + 11 layers"),
    "gpt-oss": ("gpt-oss-20B", f"{RL} {GPT_OSS} --pipeline-model-parallel-size 2 --seq-length 1536", "PP 2"),
    "Gemma 4": ("gemma4-26B-A4B", f"{RL} {GEMMA_4} {TP_PP_EP}", "TP 2, PP 2, CP 1, EP 2"),
    "Nemotron 3": ("nemotron3-super-120B-A12B", f"{SFT} {NEMOTRON} {TP_PP_EP}", "TP 2, PP 2, CP 1, EP 2"),
    "a length of its own": ("qwen3-4B", f"{RL} --seq-length 32768 --max-position-embeddings 32768", "DP 8"),
    "RL on images": ("qwen3-vl-2B", f"{RL} {IMAGES} --tensor-model-parallel-size 4", "TP 4"),
    "SFT on images": ("qwen3-vl-2B", f"{SFT} {IMAGES} --rotary-base 10 --rotary-base 5000000", "DP 8"),
    "older SGLang": (
        "qwen3-30B-A3B",
        f"{RL} --rollout-num-gpus-per-engine 4 --sglang-enable-ep-moe --sglang-router-policy round_robin",
        "taken as --sglang-ep-size 4",
    ),
    "tuned kernels": (
        "qwen3-30B-A3B",
        f"""{RL} --moe-router-fusion --cross-entropy-loss-fusion --cross-entropy-fusion-impl te --manual-gc
        --manual-gc-interval 10 --optimizer-cpu-offload --no-pin-cpu-grads --no-pin-cpu-params
        --log-throughput --log-progress --tensorboard-dir tb --wandb-exp-name run --trust-remote-code""",
        "optimizer on the host",
    ),
    "a second stage of training": (
        "qwen3-4B",
        f"""{RL} --load model --save out --save-interval 20 --save-retain-interval 40 --finetune
        --start-rollout-id 0 --no-load-optim --no-load-rng --override-opt-param-scheduler
        --skip-eval-before-train True""",
        "DP 8",
    ),
    "PPO with the critic's own flags": (
        "qwen3-4B",
        f"""{RL} --advantage-estimator ppo --critic-lr 4e-6 --critic-num-nodes 1 --critic-num-gpus-per-node 8
        --save out --critic-save out/critic""",
        "critic",
    ),
    "metrics of the mismatch": (
        "qwen3-4B",
        f"{RL} --use-rollout-logprobs --get-mismatch-metrics {ICEPOP}",
        "DP 8",
    ),
    "a varying number of samples": (
        "qwen3-4B",
        f"{RL} --global-batch-size 100 --use-dynamic-global-batch-size",
        "a rollout of any size is one step",
    ),
}


@pytest.mark.parametrize("kind", JOBS)
def test_it_passes_a_dry_run(tmp_path, monkeypatch, capsys, caplog, kind):
    name, flags, words = JOBS[kind]
    released.config_only(tmp_path / "model", name)
    turns = [{"role": "user", "content": "1 + 1?"}, {"role": "assistant", "content": "2"}]
    row = {"input": turns if "sft_loss" in flags else turns[:1], "label": "2", "images": []}
    (tmp_path / "rows.jsonl").write_text(f"{json.dumps(row)}\n" * 64)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(preview, "check_server_flags", lambda flags, unset: None)  # it takes seconds
    job = f"--hf-checkpoint model --prompt-data rows.jsonl --apply-chat-template --dry-run --gpu h200 {flags}"
    slimerl.train(shlex.split(job), asynchronous="sft_loss" in flags)
    assert words in "".join(capsys.readouterr()) + caplog.text


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("gpt-oss-20B", "--window-size 64,0"),
        ("gpt-oss-20B", "--window-attn-skip-freq 3"),
        ("gpt-oss-20B", "--rope-scaling-factor 8"),
        ("gpt-oss-20B", "--max-position-embeddings 8192"),
        ("qwen3-4B", "--window-size 128,0"),
        ("qwen3-4B", "--quick-geglu"),
        ("qwen3-4B", "--softmax-type learnable"),
        ("qwen3-4B", "--rope-type yarn"),
    ],
)
def test_a_flag_of_another_model_is_still_refused(tmp_path, name, flags):
    model = read_architecture(released.config_only(tmp_path, name))
    with pytest.raises(slimerl.UsageError, match=f"{flags}, but config.json"):
        check_model_args(parse(["--hf-checkpoint", "m", *flags.split()]).model_flags, model)


def test_any_number_of_stages_up_to_the_layers_gets_a_split():
    for layers in range(2, 100):
        for stages in range(2, min(layers, 32) + 1):
            ends = shorter_or_longer_ends(stages, layers)
            counts = stage_layers(ParallelOptions(pipeline_model_parallel_size=stages, **ends), layers)
            assert (len(counts), sum(counts)) == (stages, layers)
            assert counts[0] - counts[-1] in (0, 1)
            assert bool(ends) == bool(layers % stages)
