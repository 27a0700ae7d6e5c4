import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from slimerl.compat.flags import parse
from slimerl.config.hub import read_architecture
from slimerl.config.model_args import check_model_args, model_args_script
from slimerl.types.errors import UsageError
from slimerl_megatron.models import describe
from testkit import released, tiny

LAUNCHES = Path(__file__).parents[3] / "shared/data/slime-launches.jsonl"
SCRIPTS = Path(__file__).parents[2] / "scripts" / "models"
PARAMETERS = {  # as published, with tied embeddings counted once
    "qwen2.5-0.5B": 494_032_768,
    "qwen2.5-1.5B": 1_543_714_304,
    "qwen2.5-3B": 3_085_938_688,
    "qwen2.5-7B": 7_615_616_512,
    "qwen2.5-14B": 14_770_033_664,
    "qwen2.5-32B": 32_763_876_352,
    "qwen2.5-72B": 72_706_203_648,
    "qwen3-0.6B": 596_049_920,
    "qwen3-1.7B": 1_720_574_976,
    "qwen3-4B": 4_022_468_096,
    "qwen3-8B": 8_190_735_360,
    "qwen3-14B": 14_768_307_200,
    "qwen3-32B": 32_762_123_264,
    "qwen3-30B-A3B": 30_532_122_624,
    "qwen3-235B-A22B": 235_093_634_560,
    "llama3.1-8B-Instruct": 8_030_261_248,
    "llama3.1-70B-Instruct": 70_553_706_496,
    "llama3.1-405B-Instruct": 405_853_388_800,
    "llama3.2-1B-Instruct": 1_235_814_400,
    "llama3.2-3B-Instruct": 3_212_749_824,
    "llama3.3-70B-Instruct": 70_553_706_496,
    "smollm2-135M": 134_515_008,
    "smollm2-360M": 361_821_120,
    "smollm2-1.7B": 1_711_376_384,
    "phi-4": 14_659_507_200,
}
SAME_LANGUAGE_MODEL = {size: size for size in ("4B", "8B", "32B", "30B-A3B", "235B-A22B")} | {"2B": "1.7B"}
PARAMETERS |= {f"qwen3-vl-{size}": PARAMETERS[f"qwen3-{same}"] for size, same in SAME_LANGUAGE_MODEL.items()}
FROM_SLIME = {  # and the launch script of slime's whose config.json gives each
    "qwen3.5-0.8B": "qwen3.5_0.8B",
    "qwen3.5-9B": "qwen3.5-9B",
    "qwen3.5-27B": "qwen3.5-27B",
    "qwen3.5-35B-A3B": "qwen36_35b",
    "mimo-7B": "run-mimo",
    "glm4-9B": "glm4_9B",
    "glm4.5-355B-A32B": "355B",
    "glm4.7-30B-A3B": "run-glm4.7-30B-A3B.sh",
    "moonlight": "moonlight",
    "deepseek-v3": "deepseek-r1",
    "kimi-k2": "kimi-k2-Instruct",
    "qwen3-next-80B-A3B": "qwen3-next",
    "minimax-m2": "minimax-m2",
}
GPT_OSS = {
    "gpt-oss-20B": (24, 32, 20.91e9),
    "gpt-oss-120B": (36, 128, 116.83e9),
}  # layers, experts, parameters
GEMMA = {path.stem for path in SCRIPTS.glob("gemma*")}  # test_gemma.py checks these
NEMOTRON = [name for name in released.MODELS if name.startswith("nemotron")]
SMOLLM2 = {  # from the Instruct checkpoints' config.json
    "135M": {
        "num_hidden_layers": 30,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
    },
    "360M": {
        "num_hidden_layers": 32,
        "hidden_size": 960,
        "intermediate_size": 2560,
        "num_attention_heads": 15,
    },
}


def model_flags(text):
    words = [word for word in shlex.split(text, comments=True) if word not in ("MODEL_ARGS=(", ")")]
    return parse(["--hf-checkpoint", "m", *words]).model_flags


@pytest.fixture
def moe(tmp_path):
    return read_architecture(tiny.config_only(tmp_path, "qwen3_moe", num_hidden_layers=3))


@pytest.mark.parametrize(
    "name",
    sorted(
        {*PARAMETERS, *(path.stem for path in SCRIPTS.iterdir())} - {*FROM_SLIME, *GPT_OSS, *GEMMA, *NEMOTRON}
    ),
)
def test_a_script_gives_the_published_parameter_count(name):
    flags = model_flags((SCRIPTS / f"{name}.sh").read_text())
    size = {key: int(words[0]) for key, words in flags.items() if words and words[0].isdigit()}
    hidden, head = size["hidden-size"], size["kv-channels"]
    queries, keys = head * size["num-attention-heads"], head * size["num-query-groups"]
    layer = 2 * hidden * (queries + keys) + 2 * hidden
    layer += (queries + 2 * keys) * ("add-qkv-bias" in flags) + 2 * head * ("qk-layernorm" in flags)
    if "num-experts" in flags:
        layer += size["num-experts"] * hidden * (3 * size["moe-ffn-hidden-size"] + 1)
    else:
        layer += 3 * hidden * size["ffn-hidden-size"]
    embeddings = size["vocab-size"] * hidden * (1 + ("untie-embeddings-and-output-weights" in flags))
    assert size["num-layers"] * layer + embeddings + hidden == PARAMETERS[name]


def from_slime(name):
    job = next(
        job for job in map(json.loads, LAUNCHES.read_text().splitlines()) if FROM_SLIME[name] in job["script"]
    )
    config = job["files"]["model/config.json"]
    return describe(json.loads(config) if isinstance(config, str) else config)


def gpt_oss(name):
    sizes = {
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_attention_heads": 64,
        "num_experts_per_tok": 4,
    }
    sizes |= {"model_type": "gpt_oss", "vocab_size": 201088, "max_position_embeddings": 131072}
    return describe(sizes | {"num_hidden_layers": GPT_OSS[name][0], "num_local_experts": GPT_OSS[name][1]})


@pytest.mark.skipif(not LAUNCHES.exists(), reason="slime's launches are absent")
@pytest.mark.parametrize("name", FROM_SLIME)
def test_a_script_describes_the_model_of_slimes_launch(name):
    assert (SCRIPTS / f"{name}.sh").read_text() == model_args_script(from_slime(name))


@pytest.mark.parametrize("name", NEMOTRON)
def test_a_nemotron_script_describes_the_released_model(tmp_path, name):
    model = read_architecture(released.config_only(tmp_path, name))
    assert (SCRIPTS / f"{name}.sh").read_text() == model_args_script(model)


@pytest.mark.parametrize("name", GPT_OSS)
def test_gpt_oss_has_the_published_size(name):
    assert (SCRIPTS / f"{name}.sh").read_text() == model_args_script(gpt_oss(name))
    assert gpt_oss(name).parameters == pytest.approx(GPT_OSS[name][2], rel=1e-3)


@pytest.mark.parametrize("size", SMOLLM2)
def test_smollm2_scripts_are_what_their_config_gives(size):
    shared = {"model_type": "llama", "vocab_size": 49152, "rms_norm_eps": 1e-5, "rope_theta": 100000}
    shared |= {"max_position_embeddings": 8192, "tie_word_embeddings": True}
    model = describe(shared | SMOLLM2[size] | {"num_key_value_heads": {"135M": 3, "360M": 5}[size]})
    assert model_args_script(model) == (SCRIPTS / f"smollm2-{size}.sh").read_text()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_written_script_passes_its_own_check(tmp_path, family):
    model = read_architecture(tiny.config_only(tmp_path, family))
    flags = model_flags(model_args_script(model))
    check_model_args(flags, model)
    assert flags["num-query-groups"] == (str((tiny.SIZES | tiny.FAMILIES[family])["num_key_value_heads"]),)
    assert ("add-qkv-bias" in flags) == (family in ("qwen2", "mimo", "glm4", "glm4_moe", "gpt_oss"))
    assert ("num-experts" in flags) == bool(
        {"num_experts_per_tok", "top_k_experts"} & tiny.FAMILIES[family].keys()
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("--num-layers 4", "--num-layers 4, but config.json has 3 (num_hidden_layers)"),
        ("--vocab-size 128", f"--vocab-size 128, but config.json has {tiny.VOCAB} "),
        ("--norm-epsilon 1e-5", "1e-5, but config.json has 1e-06 "),
        ("--hidden-size wide", "wide, but config.json has 32 "),
        ("--normalization LayerNorm", "LayerNorm, but config.json has RMSNorm "),
        ("--add-qkv-bias", "--add-qkv-bias, but config.json does not have that"),
        ("--moe-router-pre-softmax", "(norm_topk_prob)"),
        ("--rope-scaling-factor 8", "8, but config.json has none"),
        ("--swiglu yes", "takes no value"),
        ("--num-layers", "takes a value"),
        ("--num-layers 4 --num-experts 8", "--num-experts 8, but config.json has 4 "),
    ],
)
def test_a_difference_shows_both_values(moe, given, message):
    with pytest.raises(UsageError) as error:
        check_model_args(model_flags(given), moe)
    assert message in str(error.value)


@pytest.mark.parametrize("pattern", ["1", "[1,1,1]", "[1, 1, 1]", "([1]*3)", "[0]*0+[1]*2+[1]"])
def test_layer_patterns_with_experts_everywhere(moe, pattern):
    check_model_args({"moe-layer-freq": (pattern,)}, moe)


@pytest.mark.parametrize(
    "pattern", ["2", "[1,1]", "[0]+[1]*2", "[1,0,1,1]", "[1]*10**9", "list((1,1,1))", ""]
)
def test_other_layer_patterns(moe, pattern):
    with pytest.raises(UsageError, match="experts in all 3 layers"):
        check_model_args({"moe-layer-freq": (pattern,)}, moe)


def test_llama_3_scaling_in_both_spellings(moe):
    model = replace(moe, rope_scaling={"rope_type": "llama3", "factor": 32.0})
    check_model_args(
        model_flags("--use-rope-scaling --rotary-scaling-factor 32.0 --rope-scaling-factor 32"), model
    )
