"""Tiny random models and a tokenizer, built on the spot."""

import json
import random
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
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "qwen3": {"head_dim": 16, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 12},
    "qwen3_moe": {
        "head_dim": 16,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "norm_topk_prob": True,
    },
}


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
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    network = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **SIZES | FAMILIES[family] | overrides)
    )
    with torch.no_grad():  # norms of all ones and biases of zero would hide a wrong mapping
        for parameter in network.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    network.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return Path(folder)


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
    config = {"model_type": family} | SIZES | FAMILIES[family] | overrides
    (Path(folder) / "config.json").write_text(json.dumps(config))
    return Path(folder)
