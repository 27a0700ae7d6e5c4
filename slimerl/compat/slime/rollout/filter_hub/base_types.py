from slimerl.rollout.filters import DynamicFilterOutput

__all__ = ["DynamicFilterOutput"]
