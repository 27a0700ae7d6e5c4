"""Built-in rewards, and the process pool that runs them."""

from slimerl.rewards.maths import math_reward

__all__ = ["math_reward"]
