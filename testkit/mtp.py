"""Multi-token prediction layers under their released names, and a plain reference for their training.

The reference is transformers' decoder layer and four more tensors, run on one sample at a time.
"""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy

from testkit import oracle, tiny


@dataclass(frozen=True)
class Names:
    """Where a family's releases store the layer. `own` has two norms, the projection and a last norm."""

    prefix: str
    block: str
    own: tuple[str, str, str, str]


def names(family, layers):
    if family == "mimo":
        own = ("token_layernorm", "hidden_layernorm", "input_proj", "final_layernorm")
        return Names("model.mtp_layers.0.", "", own)
    if family.startswith("qwen3"):
        return Names("mtp.", "layers.0.", ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"))
    return Names(f"model.layers.{layers}.", "", ("enorm", "hnorm", "eh_proj", "shared_head.norm"))


def _describe(folder):
    """Return the family, the names of its layer, and the prefix of the last decoder layer's tensors."""
    config = json.loads((Path(folder) / "config.json").read_text())
    family = config["model_type"]
    layers = config.get("text_config", config)["num_hidden_layers"]
    trunk = "model.language_model" if family in tiny.WITH_VISION else "model"
    return family, names(family, layers), f"{trunk}.layers.{layers - 1}."


def add_layer(folder):
    """Give a checkpoint a random layer, shaped like its last decoder layer, and return the folder."""
    _, layer, last = _describe(folder)
    tensors = load_file(folder / "model.safetensors")
    generator = torch.Generator().manual_seed(7)

    def shuffled(tensor):
        order = torch.randperm(len(tensor), generator=generator, device="cpu")
        return tensor[order].flip(-1).contiguous()

    added = {
        layer.block + name.removeprefix(last): shuffled(tensor)
        for name, tensor in tensors.items()
        if name.startswith(last)
    }
    norm = tensors[f"{last}input_layernorm.weight"]
    first_norm, second_norm, projection, final_norm = layer.own
    added |= {f"{name}.weight": shuffled(norm) for name in (first_norm, second_norm, final_norm)}
    matrix = torch.randn(len(norm), 2 * len(norm), generator=generator, device="cpu") / len(norm) ** 0.5
    added[f"{projection}.weight"] = matrix.to(norm.dtype)
    if projection == "eh_proj":
        added["embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        added["shared_head.head.weight"] = tensors["lm_head.weight"].clone()
        tiny.edit_config(folder, num_nextn_predict_layers=1)
    tensors |= {layer.prefix + name: tensor for name, tensor in added.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _trunk(model):
    return getattr(model.model, "language_model", model.model)


class Layer(torch.nn.Module):
    """The layer of the checkpoint in `folder`."""

    def __init__(self, folder):
        super().__init__()
        self.family, layer, last = _describe(folder)
        tensors = oracle.tensors(folder)
        own = [tensors.pop(f"{layer.prefix}{name}.weight").float() for name in layer.own]
        # transformers reads the decoder layer in place of the model's last, and so joins its experts.
        block = layer.prefix + layer.block
        swapped = {name: x for name, x in tensors.items() if not name.startswith((last, layer.prefix))}
        for name, tensor in tensors.items():
            if name.startswith(block) and not name.endswith(("embed_tokens.weight", "head.weight")):
                swapped[last + name.removeprefix(block)] = tensor
        with tempfile.TemporaryDirectory() as other:
            save_file(swapped, f"{other}/model.safetensors", {"format": "pt"})
            (Path(other) / "config.json").write_text((folder / "config.json").read_text())
            trunk = _trunk(oracle.load(other))
        self.block = trunk.layers[-1]
        self.rotary = trunk.rotary_emb
        self.norms = torch.nn.ModuleList(
            type(trunk.norm)(len(own[0]), trunk.config.rms_norm_eps) for _ in "abc"
        )
        self.projection = torch.nn.Parameter(own.pop(2))
        for norm, weight in zip(self.norms, own, strict=True):
            norm.weight.data = weight

    def logits(self, policy, tokens):
        """Return the logits for `tokens[2:]`. Nothing of the policy gets a gradient."""
        with torch.no_grad():
            states = _trunk(policy)(tokens[None, :-2]).last_hidden_state
            embedded = policy.get_input_embeddings()(tokens[None, 1:-1])
        if self.family == "mimo":
            embedded[:, 0] = 0
        parts = [self.norms[0](embedded), self.norms[1](states)]
        joined = torch.cat(parts[::-1] if self.family == "mimo" else parts, -1) @ self.projection.T
        length = joined.shape[1]
        output = self.block(
            joined,
            attention_mask=torch.full((length, length), -torch.inf).triu(1)[None, None],
            position_embeddings=self.rotary(joined, torch.arange(length)[None]),
        )
        return self.norms[2](output)[0] @ policy.lm_head.weight.detach().T

    def loss(self, policy, sample):
        """Return the cross-entropy of the sample's loss tokens, over their number."""
        tokens = torch.tensor(sample.tokens)
        if len(tokens) < 3:
            return torch.zeros(())
        mask = torch.tensor([0] * (len(tokens) - sample.response_length) + sample.loss_mask)
        each = cross_entropy(self.logits(policy, tokens), tokens[2:], reduction="none")
        return (each * mask[2:]).sum() / mask.sum()


@dataclass(frozen=True)
class Trained:
    """The result of `train`. The lists have an entry for each step."""

    policy: torch.nn.Module
    layer: Layer
    policy_norms: list[float]
    losses: list[float]
    norms: list[float]


def train(folder, rollouts, scale=0.2, first=0):
    """Train the policy by GRPO as if it had no layer, and the layer by itself from rollout `first` on."""
    layer = Layer(folder)
    optimizer = oracle.adamw(layer)
    losses = []
    norms = []
    for done in range(first, len(rollouts)):
        policy, _ = oracle.grpo(folder, rollouts[:done])
        loss = sum(layer.loss(policy, sample) for sample in rollouts[done]) / len(rollouts[done])
        losses.append(float(loss.detach()))
        norms.append(oracle.step(layer, optimizer, scale * loss))
    policy, policy_norms = oracle.grpo(folder, rollouts)
    return Trained(policy, layer, policy_norms, losses, norms)


def weight_error(layer, exported):
    ours = Layer(exported).state_dict()
    return max(float((ours[name] - tensor).abs().max()) for name, tensor in layer.state_dict().items())


def reciting_model(folder, family, **sizes):
    """Return a model that recites the characters in their order, and whose random layer cannot yet do so."""
    tiny.model(folder, family, **sizes)
    if family != "mimo":
        add_layer(folder)
    tensors = load_file(folder / "model.safetensors")
    (name,) = (name for name in tensors if name.endswith("model.embed_tokens.weight"))
    embedding = 8 * torch.randn_like(tensors[name])  # far larger than what the layers add
    characters = torch.arange(len(tiny.SPECIAL), tiny.VOCAB)
    head = torch.zeros_like(embedding)
    head[characters] = embedding[characters.roll(1)]
    head[characters[0]] += embedding[tiny.SPECIAL.index("<assistant>")]
    head *= 14 / embedding[0].norm() / embedding.shape[1] ** 0.5  # the next character's logit is about 14
    tensors |= {name: embedding, "lm_head.weight": head}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def reciting_job(model, folder):
    """Return the flags of a job in which no reply is right, so that only the layer has a gradient."""
    prompts = folder / "prompts.jsonl"
    prompts.write_text("".join(json.dumps({"input": f"Go {i}", "label": "-1"}) + "\n" for i in range(32)))
    return (
        f"--hf-checkpoint {model} --prompt-data {prompts} --label-key label --apply-chat-template "
        "--rm-type math --num-rollout 6 --rollout-batch-size 4 --n-samples-per-prompt 4 "
        "--rollout-max-response-len 48 --lr 2e-3 --lr-decay-style constant --enable-mtp-training"
    )
