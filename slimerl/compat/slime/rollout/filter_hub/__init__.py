"""Stand-ins for slime.rollout.filter_hub."""
