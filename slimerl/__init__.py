"""Reinforcement learning for language models.

The names here and those in `slimerl.rewards` are the public API. docs/python.md describes them.
"""

import importlib
from typing import TYPE_CHECKING, Any

from slimerl.api import evaluate, export, train
from slimerl.config.typed_options import TrainOptions
from slimerl.types.algorithm import AdvantageEstimator, LossInputs, PolicyLoss, Trajectory
from slimerl.types.callback import Callback, StepReport
from slimerl.types.environment import Environment, Policy
from slimerl.types.errors import InfrastructureError, SlimerlError, UsageError
from slimerl.types.needs import Needs
from slimerl.types.reward import Reward
from slimerl.types.sample import Sample

if TYPE_CHECKING:
    from slimerl.agents.jobs import Task
    from slimerl.agents.shared import SharedWorker
    from slimerl.config.set_files import PromptSet
    from slimerl.rollout.agent_episode import Agent
    from slimerl.rollout.episode import Episode
    from slimerl.sandbox import Limits, Sandbox, SandboxError, SandboxResult

__version__ = "0.1.0"
__all__ = [
    "AdvantageEstimator",
    "Agent",
    "Callback",
    "Environment",
    "Episode",
    "InfrastructureError",
    "Limits",
    "LossInputs",
    "Needs",
    "Policy",
    "PolicyLoss",
    "PromptSet",
    "Reward",
    "Sample",
    "Sandbox",
    "SandboxError",
    "SandboxResult",
    "SharedWorker",
    "SlimerlError",
    "StepReport",
    "Task",
    "TrainOptions",
    "Trajectory",
    "UsageError",
    "evaluate",
    "export",
    "train",
]

# These modules take up to half a second to import, which each process of a job would pay.
_IMPORTED_ON_USE = {
    "Agent": "slimerl.rollout.agent_episode",
    "Episode": "slimerl.rollout.episode",
    "Limits": "slimerl.sandbox",
    "PromptSet": "slimerl.config.set_files",
    "Sandbox": "slimerl.sandbox",
    "SandboxError": "slimerl.sandbox",
    "SandboxResult": "slimerl.sandbox",
    "SharedWorker": "slimerl.agents.shared",
    "Task": "slimerl.agents.jobs",
}

if not TYPE_CHECKING:  # hidden from type checkers, which would otherwise accept any misspelt name

    def __getattr__(name: str) -> Any:
        """Import a public name at its first use."""
        if name not in _IMPORTED_ON_USE:
            raise AttributeError(f"module 'slimerl' has no attribute {name!r}")
        return getattr(importlib.import_module(_IMPORTED_ON_USE[name]), name)

    def __dir__() -> list[str]:
        """List the names that are imported on use too, so that a notebook completes them."""
        return sorted([*globals(), *_IMPORTED_ON_USE])
