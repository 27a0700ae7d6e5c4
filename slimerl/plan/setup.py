"""All that a trainer rank is told when it starts."""

from dataclasses import dataclass
from pathlib import Path

from slimerl.config.options import Config
from slimerl.plan.plan import Plan
from slimerl.types.hooks import RankHooks
from slimerl.types.trainer import Role


@dataclass(frozen=True)
class TrainerSetup:
    config: Config
    plan: Plan
    hooks: RankHooks
    run_dir: Path
    hf_folder: Path
    weights: dict[Role, Path]  # a Hugging Face folder or a Megatron checkpoint for each model
    resumed: frozenset[Role]  # those whose folder is our own checkpoint, with their optimizer's state
    total_steps: int
    end_token: int | None = None  # that SFT ends each turn with, and at which an export must stop
