"""Computes advantages and losses, as pure functions on arrays."""
