"""train_async.py does the overlapping, so this is the built-in rollout."""

from .sglang_rollout import generate_rollout as generate_rollout_fully_async

__all__ = ["generate_rollout_fully_async"]
