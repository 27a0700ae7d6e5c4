"""Tiny random models and a tokenizer, built on the spot."""

import copy
import json
import random
import re
import string
from pathlib import Path

SPECIAL = ["<pad>", "<bos>", "<eos>", "<user>", "<assistant>", "<system>", "<tool>", "<unk>"]
CHARACTERS = string.digits + string.ascii_letters + string.punctuation + " \n"
VOCAB = len(SPECIAL) + len(CHARACTERS) + 1  # odd, so that TP has to pad it
TEMPLATE = (
    "{{ bos_token }}{% if tools %}<system>{{ tools | tojson }}<eos>{% endif %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
# With 3 experts from 2 groups, Megatron's router would score a group by other experts than transformers does.
SIGMOID_EXPERTS = EXPERTS | {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
SIGMOID_EXPERTS |= {"first_k_dense_replace": 1, "routed_scaling_factor": 1.5, "n_shared_experts": 2}
SIGMOID_EXPERTS |= {"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
LATENT = {"kv_lora_rank": 16, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 10}
LATENT |= {"num_key_value_heads": 4, "rms_norm_eps": 1e-6}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 500.0}
DELTA_NET = {
    "head_dim": 32,
    "full_attention_interval": 2,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
}
MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 6, "ssm_state_size": 10, "n_groups": 4}
# transformers would fetch kernels, hand on a wrong state after a chunk, and raise steps to time_step_min.
MAMBA |= {"use_mamba_kernels": False, "chunk_size": 256, "time_step_min": 1e-9, "time_step_floor": 0.3}
# A fourth layer shows what the third deepstack feature adds.
DEEPSTACK = {"head_dim": 16, "num_hidden_layers": 4}
DEEPSTACK["rope_parameters"] = DELTA_NET["rope_parameters"] | {"mrope_section": [4, 2, 2]}
GEMMA = {"head_dim": 16, "sliding_window": 12, "tie_word_embeddings": True}
GEMMA_3 = GEMMA | {"query_pre_attn_scalar": 10, "sliding_window_pattern": 2}
GEMMA_3["rope_parameters"] = {
    "sliding_attention": PLAIN_ROPE | {"rope_theta": 50.0},
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
}
GEMMA_4 = GEMMA | {"global_head_dim": 32, "num_global_key_value_heads": 2, "attention_k_eq_v": True}
GEMMA_4 |= {"num_attention_heads": 8, "num_key_value_heads": 4}
GEMMA_4 |= {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 2.0}
GEMMA_4 |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "mimo": {"head_dim": 16},
    "qwen3": {"head_dim": 16, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 12},
    "qwen3_moe": {
        "head_dim": 16,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "norm_topk_prob": True,
    },
    "qwen3_vl": DEEPSTACK | {"tie_word_embeddings": True},
    "qwen3_vl_moe": DEEPSTACK | EXPERTS | {"num_experts": 4, "moe_intermediate_size": 24},
    "qwen3_5": DELTA_NET | {"tie_word_embeddings": True},
    "qwen3_5_moe": DELTA_NET | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 24},
    # As transformers saves them, these two lack fields that SGLang reads.
    "qwen3_next": DELTA_NET
    | EXPERTS
    | {"num_experts": 4, "shared_expert_intermediate_size": 24, "rope_parameters": PLAIN_ROPE},
    "minimax_m2": {
        "head_dim": 16,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "rope_parameters": PLAIN_ROPE | {"partial_rotary_factor": 0.5},
    },
    "nemotron_h": EXPERTS
    | MAMBA
    | {"hybrid_override_pattern": "ME*-", "head_dim": 16, "n_routed_experts": 4, "routed_scaling_factor": 1.5}
    | {"moe_shared_expert_intermediate_size": 40, "moe_latent_size": 24},
    "phi3": {"pad_token_id": 0},
    "glm4": {"head_dim": 16, "pad_token_id": 0},
    "glm4_moe": SIGMOID_EXPERTS | {"head_dim": 16, "attention_bias": True, "use_qk_norm": True},
    "glm4_moe_lite": SIGMOID_EXPERTS | LATENT | {"q_lora_rank": 24, "n_group": 1, "topk_group": 1},
    "deepseek_v3": SIGMOID_EXPERTS
    | LATENT
    | {"q_lora_rank": None, "rope_parameters": YARN | {"mscale": 0.8, "mscale_all_dim": 1.0}},
    "gpt_oss": {
        "head_dim": 16,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 12,
        "swiglu_limit": 7.0,
        "rope_parameters": YARN | {"truncate": False},
    },
    "gemma3_text": GEMMA_3,
    "gemma3": GEMMA_3,
    "gemma4": GEMMA_4,
}
WITH_DEEPSTACK = ("qwen3_vl", "qwen3_vl_moe")
WITH_VISION = ("qwen3_5", "qwen3_5_moe", *WITH_DEEPSTACK)
VISION = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2}
VISION |= {"patch_size": 4, "num_position_embeddings": 16, "deepstack_visual_indexes": []}
TOWER = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
UNUSED_TOWERS = {  # of the families that are trained on text alone
    "gemma3": TOWER | {"image_size": 32, "patch_size": 2, "vision_use_head": False},
    "gemma4": TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
}
PROCESSOR = {
    "patch_size": 4,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "processor_class": "Qwen3VLProcessor",
}
PROCESSOR |= {
    "size": {"shortest_edge": 64, "longest_edge": 4096},
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
PROCESSORS = {
    "preprocessor_config.json": {"image_processor_type": "Qwen2VLImageProcessorFast"},
    "video_preprocessor_config.json": {"video_processor_type": "Qwen3VLVideoProcessor"},
}


def settings(family, **overrides):
    """Of config.json."""
    fields = copy.deepcopy(SIZES | FAMILIES[family] | overrides)
    if family in UNUSED_TOWERS:
        return {"text_config": fields, "vision_config": dict(UNUSED_TOWERS[family])}
    if family not in WITH_VISION:
        return fields
    tied = fields.get("tie_word_embeddings", False)
    deepstack = {"depth": 4, "deepstack_visual_indexes": [0, 2, 3]} if family in WITH_DEEPSTACK else {}
    vision = VISION | deepstack | fields.pop("vision", {}) | {"out_hidden_size": fields["hidden_size"]}
    return {"text_config": fields, "vision_config": vision, "tie_word_embeddings": tied}


def model_class(family):
    import transformers

    if family == "mimo":
        return transformers.Qwen2ForCausalLM
    return (
        transformers.AutoModelForImageTextToText
        if family in WITH_VISION
        else transformers.AutoModelForCausalLM
    )


def tokenizer():
    """One token a character. Both it and its chat template add <bos>."""
    from tokenizers import Tokenizer, decoders, models, processors
    from transformers import PreTrainedTokenizerFast

    vocabulary = {token: i for i, token in enumerate([*SPECIAL, *CHARACTERS, "\t"])}
    core = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    core.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 1)])
    core.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<bos>", eos_token="<eos>", pad_token="<pad>", chat_template=TEMPLATE
    )


def model(folder, family="qwen3", seed=0, **overrides):
    import torch
    from transformers import AutoConfig

    if family == "mimo":
        return as_mimo(model(folder, "qwen2", seed, **FAMILIES[family] | overrides))
    torch.manual_seed(seed)
    fields = settings(family, **overrides)
    config = AutoConfig.for_model(family, **copy.deepcopy(fields))
    network = model_class(family).from_config(config, dtype=overrides.get("dtype"))
    if "full_attention_interval" in fields.get(
        "text_config", {}
    ):  # the releases have it, and SGLang reads it
        network.config.text_config.full_attention_interval = fields["text_config"]["full_attention_interval"]
    with torch.no_grad():  # norms of all ones and biases of zero would hide a wrong mapping
        for name, tensor in network.state_dict().items():
            if tensor.ndim == 1 or name.endswith("_bias"):
                tensor.add_(0.1 * torch.randn_like(tensor))
            if name.endswith("A_log"):  # or a state would be forgotten at once
                tensor.sub_(4)
            if name.endswith("gate_up_proj_bias"):  # so that some units are clamped
                tensor.mul_(40)
        if family.startswith("gemma"):
            _temper_gemma(network.get_decoder(), family)
    network.save_pretrained(folder)
    if family == "qwen3_vl_moe":
        transpose_experts(Path(folder))
    if family == "nemotron_h":  # as it is released
        rename(Path(folder), "backbone.embedding.weight", "backbone.embeddings.weight")
    tokenizer().save_pretrained(folder)
    for name, kind in PROCESSORS.items() if family in WITH_VISION else ():
        (Path(folder) / name).write_text(json.dumps(PROCESSOR | kind))
    return Path(folder)


def _temper_gemma(decoder, family):
    """Keep a random Gemma from repeating its last token with certainty, and from attending to one key."""
    offset = 0 if family == "gemma4" else 1
    decoder.norm.weight[::2] = -decoder.norm.weight[::2] - 2 * offset  # flips the sign of the norm's factor
    for layer in decoder.layers if family == "gemma4" else ():
        layer.self_attn.k_norm.weight.mul_(layer.self_attn.head_dim**-0.5)


def as_mimo(folder):
    """Turn a Qwen2 into a MiMo. As a release's does, its config names code that is never run."""
    from testkit import mtp

    code = {"AutoConfig": "configuration_mimo.MiMoConfig"}
    edit_config(
        folder,
        model_type="mimo",
        architectures=["MiMoForCausalLM"],
        auto_map=code,
        num_nextn_predict_layers=1,
    )
    return mtp.add_layer(folder)


def transpose_experts(folder):
    """Turn Qwen3-VL's experts from how transformers saves them to how they are released, or back."""
    from safetensors.torch import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    for name in tensors:
        if ".mlp.experts." in name:
            tensors[name] = tensors[name].mT.contiguous()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def rename(folder, old, new):
    from safetensors.torch import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    tensors[new] = tensors.pop(old)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def taught(folder, example):
    """A model that has seen enough texts of `example(rng)`, all of one length, to write some of its own."""
    import torch
    from transformers import AutoModelForCausalLM

    network, encode = AutoModelForCausalLM.from_pretrained(model(folder)), tokenizer().encode
    optimizer, rng = torch.optim.Adam(network.parameters(), 1e-2), random.Random(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    for _ in range(200):
        batch = torch.tensor([encode(example(rng), add_special_tokens=False) for _ in range(4)])
        network(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.set_num_threads(threads)
    network.save_pretrained(folder)
    return folder


def config_only(folder, family="qwen3", **overrides):
    """Enough for a Plan, with no torch."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    config = {"model_type": family} | settings(family, **overrides)
    (Path(folder) / "config.json").write_text(json.dumps(config))
    return Path(folder)


def edit_config(folder, **fields):
    path = Path(folder) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def quantise(folder, block=(10, 12)):
    """Stores its projections in FP8, and returns the tensors that the folder then stands for."""
    import torch
    from safetensors.torch import load_file, save_file

    meant = load_file(folder / "model.safetensors")
    stored = dict(meant)
    for name in (name for name in meant if re.search(r"((?<!eh)_proj(_with_mqa)?|\.w[123])\.weight$", name)):
        rows, columns = meant[name].shape
        scales = (1 + torch.rand(-(-rows // block[0]), -(-columns // block[1]))) / 256
        each = torch.kron(scales, torch.ones(block))[:rows, :columns]
        stored |= {name: (meant[name] / each).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        meant[name] = stored[name].float() * each
    save_file(stored, folder / "model.safetensors")
    edit_config(
        folder,
        quantization_config={
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": block,
        },
    )
    return meant


def int4_config(**weights):
    """The quantization_config of Kimi-K2-Thinking, with other settings for the weights."""
    usual = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": usual | weights}},
    }


def pack_int4(folder, names=r"\.experts\.", **weights):
    """Has compressed-tensors pack those projections. Returns the tensors that it reads back."""
    import torch
    from compressed_tensors.compressors import PackedQuantizationCompressor as Packer
    from compressed_tensors.quantization import QuantizationScheme
    from safetensors.torch import load_file, save_file

    config = int4_config(**weights)
    scheme = QuantizationScheme(**config["config_groups"]["group_0"])
    meant = load_file(folder / "model.safetensors")
    stored = dict(meant)
    for name in (name for name in meant if re.search(names, name) and name.endswith("_proj.weight")):
        weight = stored.pop(name)
        groups = weight.unflatten(1, (-1, scheme.weights.group_size or weight.shape[1]))
        scales = groups.abs().amax(-1) / torch.tensor(7.5, dtype=weight.dtype)
        packed = Packer.compress({"weight": weight, "weight_scale": scales}, scheme)
        stored |= {name.removesuffix("weight") + part: tensor for part, tensor in packed.items()}
        meant[name] = Packer.decompress(packed, scheme)["weight"]
    save_file(stored, folder / "model.safetensors")
    edit_config(folder, quantization_config=config)
    return meant


def give_mxfp4_experts(folder, exponents=(118, 126)):
    """Random ones in place of gpt-oss's. Returns the tensors that the folder then stands for."""
    import torch
    from safetensors.torch import load_file, save_file
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    meant = load_file(folder / "model.safetensors")
    stored = dict(meant)
    for name in (name for name in meant if name.endswith(("gate_up_proj", "down_proj"))):
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(*exponents, blocks.shape[:3], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        meant[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(stored, folder / "model.safetensors")
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    return meant
