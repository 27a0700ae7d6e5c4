"""Stand-ins for slime.backends.megatron_utils."""
