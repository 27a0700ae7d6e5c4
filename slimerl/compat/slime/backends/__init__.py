"""Stand-ins for slime.backends."""
