"""Scores samples with a built-in reward, the user's own or a server."""

from slimerl.rewards.maths import math_reward

__all__ = ["math_reward"]
