"""Writes a checkpoint of random weights, with a tokenizer of its own. transformers names its tensors."""

import copy
import json
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from slimerl.config.hub import ADAPTER_WEIGHTS, SINGLE, model_class
from slimerl.launch.doctor.small_config import SPECIAL_TOKENS, SmallModel
from slimerl.plan.plan import LoraPlan, Plan
from slimerl.system.export_folder import ADAPTER
from slimerl.system.files import writing

PEFT_PREFIX = "base_model.model."
ADAPTER_SHARE = 0.3  # the size of an adapter's factor B, relative to that of the weights


def write_checkpoint(small: SmallModel, plan: Plan, source: Path, folder: Path) -> None:
    """Write the model into `folder`. Of `source`, the job's checkpoint, only a processor's files are read."""
    with writing(folder):
        _write_model(small, plan.dtype, folder)
        _tokenizer(small.architecture.vocab).save_pretrained(folder)
        for path in source.glob("*processor_config.json"):
            shutil.copyfile(path, folder / path.name)
        if plan.trainer and plan.trainer.lora:
            _write_adapter(plan.trainer.lora, folder, untrained=plan.model.untrained)


def _write_model(small: SmallModel, dtype: str, folder: Path) -> None:
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    kind = getattr(transformers, model_class(small.architecture))
    # Under transformers' own name for the family, an engine needs none of the checkpoint's code.
    config = small.config | {"model_type": kind.config_class.model_type, "architectures": [kind.__name__]}
    network = kind(kind.config_class.from_dict(copy.deepcopy(config)))
    with torch.no_grad():
        # The padding token's row starts as zeros, and its norm's gradient would outweigh all other tokens'.
        network.get_input_embeddings().weight.normal_(std=small.architecture.hidden**-0.5)
        for name, tensor in network.state_dict().items():
            if tensor.ndim == 1 or name.endswith("bias"):  # norms of ones and biases of 0 would hide faults
                tensor.add_(0.1 * torch.randn_like(tensor))
            if name.endswith("A_log"):  # or a delta net would forget its state at once
                tensor.sub_(4)
            if name.endswith("k_norm.weight") and small.architecture.attention_scale == 1:
                tensor.mul_(len(tensor) ** -0.5)  # or attention would be so sharp that bf16 decides it
    network.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size="1000GB")
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def _write_adapter(lora: LoraPlan, model: Path, untrained: tuple[str, ...]) -> None:
    """Write a random factor B for each target. With a fresh adapter's zeros, A would have no gradient."""
    factors = {}
    for name, weight in load_file(model / SINGLE).items():
        if name.startswith(untrained):  # a tower's projections may have the language model's names
            continue
        module = name.removesuffix(".weight")
        if module.rpartition(".")[2] in lora.targets and ".experts." not in module:
            size = ADAPTER_SHARE * weight.float().std() * lora.rank / lora.alpha
            factors[f"{PEFT_PREFIX}{module}.lora_B.weight"] = size * torch.randn(len(weight), lora.rank)
    (model / ADAPTER).mkdir()
    save_file(factors, model / ADAPTER / ADAPTER_WEIGHTS)


def _tokenizer(vocab: int) -> transformers.PreTrainedTokenizerFast:
    """Return a tokenizer with a token for each byte, and fillers up to the size of the vocabulary."""
    special = {name.removesuffix("_id"): f"<{name}>" for name in SPECIAL_TOKENS} | {"unk_token": "<unknown>"}
    tokens = [*special.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"[{number}]" for number in range(len(tokens), vocab)]
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)
