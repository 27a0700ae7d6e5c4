"""Builds one of a rank's models, and gives it its weights, its adapters and its optimizer."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from slimerl.config.architecture import Architecture
from slimerl.config.hub import read_architecture
from slimerl.plan.plan import LoraPlan, TrainerSetup
from slimerl.types.errors import UsageError, log
from slimerl.types.trainer import Role
from slimerl_megatron import checkpoint, hugging_face, lora
from slimerl_megatron.layers.deep_ep_dispatch import use_deep_ep
from slimerl_megatron.layers.rope import Rope
from slimerl_megatron.layers.vision import VisionTower
from slimerl_megatron.model import add_mtp_layer, build_model
from slimerl_megatron.optimizer import Learner, distribute
from slimerl_megatron.shards import TOWER, Shard, shards


@dataclass
class Model:
    """A rank's part of the policy, the critic, the reference or the teacher."""

    architecture: Architecture
    network: Any
    rope: Rope
    shards: list[Shard]
    adapters: list[Shard] | None = None  # under LoRA; a stage may have none
    learner: Learner | None = None

    @property
    def saved(self) -> list[Shard]:
        """The shards that a checkpoint holds: under LoRA, only the adapters."""
        return self.shards if self.adapters is None else self.adapters


def load_model(setup: TrainerSetup, role: Role, device: torch.device, host_group: dist.ProcessGroup) -> Model:
    """Build the model of that role, and read its weights and, on a resume, its optimizer's state.

    The ranks wait for a slow disk in `host_group`, since Megatron's own groups have a far shorter deadline.
    """
    plan = setup.plan.trainer
    assert plan
    folder = setup.weights[role]
    resumed = role in setup.resumed
    adapter = plan.lora if role == "policy" else None
    architecture = setup.plan.model
    if role == "policy" and architecture.vision and not plan.vision_tower:
        _refuse_trained_tower(folder)
    if role == "policy" and resumed and not plan.mtp:
        _refuse_trained_mtp_layer(folder)
    if role == "teacher" and (folder / "config.json").exists():
        architecture = read_architecture(folder, weights_only=True)

    dtype = getattr(torch, setup.plan.dtype)
    network = build_model(architecture, setup.config, plan, dtype, critic=role == "critic")
    if plan.mtp and role == "policy" and network.post_process:
        add_mtp_layer(network, architecture, plan)
    if plan.deep_ep and architecture == setup.plan.model:  # DeepEP's one buffer is sized for the policy
        use_deep_ep(network)
    if plan.vision_tower and network.pre_process and role != "teacher":
        network.tower = VisionTower(setup.hf_folder, network.config, plan.trains_vision_tower)
    if adapter:
        lora.attach(network, shards(network, architecture), adapter)
    ddp = distribute(network) if setup.trains and role in ("policy", "critic") else None
    for parameter in network.parameters():
        parameter.data.zero_()  # the vocabulary's padding is in no checkpoint

    model = Model(architecture, network, Rope(architecture, device), shards(network, architecture))
    if adapter and resumed:  # the checkpoint holds only the adapter
        _read_weights(model.shards, setup.base or setup.hf_folder, setup)
    else:
        _read_weights(model.shards, folder, setup)
    if adapter:
        model.adapters = _load_adapters(model.shards, adapter, setup, host_group)
    dist.barrier(host_group)

    if ddp:
        options = setup.config.optimizer
        lr = options.critic_lr if role == "critic" and options.critic_lr is not None else options.lr
        model.learner = Learner(
            ddp,
            options,
            lr=lr,
            steps=setup.total_steps,
            on_host=plan.optimizer_on_host,
            mtp=plan.mtp and role == "policy",
        )
        if resumed and not setup.fresh_optimizer:
            checkpoint.load_optimizer(model.saved, model.learner, folder)
            dist.barrier(host_group)
    return model


def _refuse_trained_tower(folder: Path) -> None:
    """Refuse a checkpoint whose trained vision tower a run without images would lose."""
    if (folder / ".metadata").exists() and checkpoint.has_trained_tower(folder):
        raise UsageError(
            f"{folder} holds a trained vision tower, which only a run with --multimodal-keys keeps"
        )


def _refuse_trained_mtp_layer(folder: Path) -> None:
    """Refuse to resume from a checkpoint whose trained prediction layer the run would lose."""
    if checkpoint.has_mtp_layer(folder):
        raise UsageError(
            f"{folder} holds a trained multi-token prediction layer, which only a run with "
            "--enable-mtp-training keeps. To go on without it, give the checkpoint as --ref-load"
        )


def _load_adapters(
    policy: list[Shard], plan: LoraPlan, setup: TrainerSetup, host_group: dist.ProcessGroup
) -> list[Shard]:
    """Return the shards of the policy's adapters: resumed, fresh, or read from PEFT's files."""
    adapters = lora.adapter_shards(policy, plan)
    if "policy" in setup.resumed:
        checkpoint.load_weights(adapters, setup.weights["policy"])
    else:
        lora.initialise(adapters, setup.config.model.seed)
    if setup.initial_adapter:
        hugging_face.load_adapter(adapters, setup.initial_adapter, host_group)
    return adapters


def _read_weights(shards: list[Shard], folder: Path, setup: TrainerSetup) -> None:
    """Read a whole model. If it was trained on text alone, it may have no vision tower of its own."""
    mtp_layer = [shard for shard in shards if shard.of_mtp_layer]
    if mtp_layer:
        _read_mtp_layer(mtp_layer, folder, setup)
    shards = [shard for shard in shards if not shard.of_mtp_layer]
    tower = [shard for shard in shards if shard.weight.megatron.startswith(TOWER)]
    language_model = [shard for shard in shards if not shard.weight.megatron.startswith(TOWER)]
    if (folder / "config.json").exists():
        hugging_face.load(language_model, folder)
        if tower:
            hugging_face.load(tower, setup.hf_folder if hugging_face.is_text_only(folder) else folder)
    else:
        if tower:
            hugging_face.load(tower, _first_folder(tower, setup))
        checkpoint.load_weights(shards, folder)


def _read_mtp_layer(layer: list[Shard], folder: Path, setup: TrainerSetup) -> None:
    """Read the multi-token prediction layer. transformers and runs that do not train it save none."""
    is_hugging_face = (folder / "config.json").exists()
    if is_hugging_face and hugging_face.holds_any(layer, folder):
        hugging_face.load(layer, folder)
    elif not is_hugging_face and checkpoint.has_mtp_layer(folder):
        checkpoint.load_weights(layer, folder)
    else:
        first = _first_folder(layer, setup)
        hugging_face.load(layer, first)
        if dist.get_rank() == dist.get_world_size() - 1:
            log.info(f"{folder} has no multi-token prediction layer to load, so that of {first} is trained")


def _first_folder(part: list[Shard], setup: TrainerSetup) -> Path:
    """Return the folder of the model that the weights began with, for a part that a checkpoint lacks."""
    if setup.origin and hugging_face.holds_any(part, setup.origin):
        return setup.origin
    return setup.hf_folder
