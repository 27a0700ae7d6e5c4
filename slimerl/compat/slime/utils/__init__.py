"""Stand-ins for slime.utils."""
