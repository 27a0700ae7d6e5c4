"""The built-in generation keeps an aborted request's tokens, which is what slime streams for."""

from .sglang_rollout import generate as generate_streaming

__all__ = ["generate_streaming"]
