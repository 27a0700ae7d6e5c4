"""Stand-ins for slime.rollout."""
