"""Divides a rollout into steps, ranks, micro-batches and prefix trees, as pure functions."""
